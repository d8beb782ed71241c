"""A model's description in the terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from graphwright._display.text import plain, table
from graphwright_protos.v1.report_pb2 import Count, Inspection, TensorInfo
from graphwright_rewriters.support.phrases import counted, some

_ROWS_SHOWN = 40


def show_inspection(inspection: Inspection) -> Iterator[RenderableType]:
    totals = inspection.totals
    yield plain(
        f"{inspection.format}: {counted(totals.nodes, 'node')}, "
        f"{counted(totals.functions, 'function')}, {counted(totals.parameters, 'parameter')}, "
        f"{counted(totals.bytes, 'byte')}",
        "bold",
    )
    if names := inspection.signatures:
        yield plain(f"Signatures: {some(names, len(names), _ROWS_SHOWN)}")
    yield from _needs(inspection)
    weights = inspection.largest_weights
    yield from _tensors("Inputs", inspection.inputs, inspection.input_count)
    yield from _tensors("Likely outputs", inspection.likely_outputs, inspection.likely_output_count)
    yield from _tensors("Largest weights", weights, len(weights))
    yield from _counts("Ops", totals.ops, len(totals.ops))
    yield from _counts("Functions, by nodes", inspection.functions, totals.functions)
    yield from _counts("Devices, by nodes", inspection.devices, len(inspection.devices))
    if unknown := inspection.unknown_ops:
        yield ""
        yield plain(f"Unknown ops: {some(unknown, len(unknown), _ROWS_SHOWN)}", "yellow")


def _needs(inspection: Inspection) -> Iterator[RenderableType]:
    if made_for := inspection.recorded_target:
        yield plain(f"Made for the target {made_for}.")
    if least := inspection.least_target:
        rest = ", and it needs:" if inspection.needs else ", and needs nothing more of its host."
        yield plain(f"It fits the target {least}{rest}")
    for need in inspection.needs[:_ROWS_SHOWN]:
        users = f", for {counted(need.count, 'node')} such as {need.nodes[0]}" if need.count else ""
        yield plain(f"  {need.what}{users}" if least else f"It needs {need.what}.")


def _tensors(title: str, tensors: Sequence[TensorInfo], total: int) -> Iterator[RenderableType]:
    if not tensors:
        return
    has_keys = any(tensor.key for tensor in tensors)
    rows = table(title, *["Key"] * has_keys, "Op", "Type", "Shape")
    for tensor in tensors[:_ROWS_SHOWN]:
        cells = tensor.op, tensor.dtype or "?", tensor.shape or "?"
        rows.add_row(*map(plain, (tensor.name, *[tensor.key] * has_keys, *cells)))
    if total > _ROWS_SHOWN:
        rows.add_row(f"... and {total - _ROWS_SHOWN:,} more")
    yield ""
    yield rows


def _counts(title: str, counts: Sequence[Count], total: int) -> Iterator[RenderableType]:
    if counts:
        entries = [f"{entry.name} ({entry.count:,})" for entry in counts]
        yield ""
        yield plain(title, "bold")
        yield plain(some(entries, total, shown=_ROWS_SHOWN))
