"""An editable HloModuleProto: XLA's own messages, with an index of edges on top."""

from graphwright_rewriters.hlo.module import Computation, Instruction, Module

__all__ = ["Computation", "Instruction", "Module"]
