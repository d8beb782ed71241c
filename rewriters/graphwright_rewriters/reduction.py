"""What `reduce` is asked and what it answers. It is local only, so these are in no contract."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from graphwright_protos.v1.rewriter_pb2 import Form
from graphwright_rewriters.options import Options
from graphwright_rewriters.support.plugins import Plugin


class Order(NamedTuple):
    options: Options
    form: Form.ValueType
    """That of the small graph."""
    anonymize: bool
    seconds: float
    plugins: list[Plugin]


@dataclass(frozen=True)
class Reduction:
    """What `reduce` returns."""

    model: bytes = field(repr=False)
    """The file of the small GraphDef."""
    sample: bytes | None = field(repr=False)
    """An `.npz` file with the input that shows the problem, if it takes one."""
    problem: str
    """The error that the pipeline gives on it."""
    nodes_before: int
    nodes_after: int
    warnings: tuple[str, ...]
    pipeline: str | None
    """The one that shows the problem on it. If it is anonymized, so is the text in the options."""
