"""A TFLite file, which can be inspected, verified and timed, and is never rewritten."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.report_pb2 import Count, Inspection, Need, Report, TensorInfo, Totals
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Form
from graphwright_rewriters.formats.files.encoding import Source
from graphwright_rewriters.formats.files.folder import Files
from graphwright_rewriters.formats.interface.keys import DEFAULT_SIGNATURE
from graphwright_rewriters.formats.model import IRKind, Model, Purpose
from graphwright_rewriters.graph.tensors import format_shape
from graphwright_rewriters.graph.weights import Weight, join
from graphwright_rewriters.lite.outline import Outline, Port, read_outline
from graphwright_rewriters.options import Options
from graphwright_rewriters.support.limits import MAX_LISTED

FILE_NAME = "model.tflite"


@dataclass(frozen=True)
class LiteModel(Model):
    ir_kind = IRKind.LITE
    default_pipeline = ""
    precedence = 0

    file: Weight
    outline: Outline
    name: str

    @classmethod
    def read(cls, source: Source, others: Files, options: Options) -> Model | None:
        if others or bytes(source.content[4:8]) != b"TFL3":
            return None
        try:
            return cls(source.file, read_outline(source.content), source.name)
        except ValueError:
            problem = "a TFLite file that is cut short or damaged. Convert or copy it again."
            raise source.malformed(problem) from None

    @property
    def description(self) -> str:
        return "TFLite file"

    def signature_for(self, key: str) -> str | None:
        """The one that stands for a signature of the original, or for a graph that has none."""
        keys = self.outline.signatures
        if key in keys:
            return key
        is_main = key in ("", DEFAULT_SIGNATURE)
        if "" in keys or (is_main and len(keys) == 1):
            return next(iter(keys))
        return DEFAULT_SIGNATURE if is_main and DEFAULT_SIGNATURE in keys else None

    def check(self, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> None:
        """Its names are matched with the original's as the two are run."""

    def inspect(self, size: int) -> Inspection:
        outline = self.outline
        main = outline.signatures[self.signature_for("") or next(iter(outline.signatures))]
        totals = Totals(
            nodes=outline.ops.total(),
            functions=max(outline.functions, 0),
            parameters=outline.parameters,
            bytes=size,
            ops=[Count(name=op, count=count) for op, count in outline.ops.most_common()],
        )
        return Inspection(
            format=self.description,
            totals=totals,
            inputs=_described(main.inputs),
            input_count=len(main.inputs),
            likely_outputs=_described(main.outputs),
            likely_output_count=len(main.outputs),
            needs=[
                Need(what="LiteRT"),
                *[Need(what=f"more than its built-in ops, since {outline.obstacle}")]
                * bool(outline.obstacle),
            ],
            signatures=sorted(filter(None, outline.signatures)),
        )

    def save(self, form: Form.ValueType) -> Files:
        return {FILE_NAME: join([self.file])}

    def resolve(self, options: Options, *, ends_training: bool) -> NoReturn:
        self._refuse("Rewrite")

    def draft(self, purpose: Purpose, report: Report) -> NoReturn:
        self._refuse("Rewrite")

    def diff_from(self, before: Model, sizes: tuple[int, int]) -> NoReturn:
        self._refuse("Compare")

    def _refuse(self, action: str) -> NoReturn:
        raise InvalidInputError(
            ErrorReason.UNSUPPORTED_FORMAT,
            f"{self.name} is a TensorFlow Lite model. {action} the model that it was converted "
            "from.",
        )


def _described(ports: Mapping[str, Port]) -> list[TensorInfo]:
    return [
        TensorInfo(
            name=port.tensor,
            dtype=port.dtype,
            shape=format_shape(port.shape),
            key=key if key != port.tensor else "",
        )
        for key, port in list(ports.items())[:MAX_LISTED]
    ]
