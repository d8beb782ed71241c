"""A lowered program, which is written as MLIR text and never read."""

from __future__ import annotations

from dataclasses import dataclass

from graphwright_protos.v1.report_pb2 import Diff
from graphwright_protos.v1.rewriter_pb2 import Form
from graphwright_rewriters.corert.printer import print_program
from graphwright_rewriters.corert.program import Program
from graphwright_rewriters.formats.files.encoding import pack
from graphwright_rewriters.formats.files.folder import Files
from graphwright_rewriters.formats.model import Artifact, Model


@dataclass(frozen=True)
class LoweredModel(Artifact):
    program: Program
    source: Model

    @property
    def lowered_from(self) -> Model:
        return self.source

    def save(self, form: Form.ValueType) -> Files:
        return {"program.mlir": pack([print_program(self.program)], form)}

    def diff_from(self, before: Model, sizes: tuple[int, int]) -> Diff:
        return self.source.diff_from(before, sizes)
