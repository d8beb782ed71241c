"""An editable HloModuleProto: XLA's own messages, with an index of edges on top."""

from graphwright_rewriters.hlo.computation import Computation, Instruction
from graphwright_rewriters.hlo.module import Module

__all__ = ["Computation", "Instruction", "Module"]
