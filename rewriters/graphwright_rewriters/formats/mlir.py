"""A lowered program, which is written as MLIR text and never read."""

from __future__ import annotations

from dataclasses import dataclass

from graphwright_protos.v1.rewriter_pb2 import Form
from graphwright_rewriters.corert.printer import print_program
from graphwright_rewriters.corert.program import Program
from graphwright_rewriters.formats.encoding import pack
from graphwright_rewriters.formats.graphdef import GraphModel


@dataclass(frozen=True)
class LoweredModel:
    program: Program
    source: GraphModel
    """The graph as it stood when it was lowered."""

    def save(self, form: Form.ValueType) -> dict[str, bytes]:
        return {"program.mlir": pack(print_program(self.program), form)}
