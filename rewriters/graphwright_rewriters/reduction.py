"""The result of `reduce`. That is local only, so this is in no contract."""

from __future__ import annotations

from dataclasses import dataclass, field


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
