"""A diff in the terminal."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from graphwright._display.text import plain, table
from graphwright_protos.v1.report_pb2 import Diff, FieldChange, ScopeDiff
from graphwright_rewriters.support.phrases import counted, some

_OPS_SHOWN = 12
_NODES_SHOWN = 50
_SCOPE_STATUS = {
    ScopeDiff.STATUS_ADDED: "added",
    ScopeDiff.STATUS_REMOVED: "removed",
    ScopeDiff.STATUS_CHANGED: "changed",
}


def op_counts(diff: Diff) -> list[tuple[str, int, int]]:
    """Each op with its counts before and after, the largest change first."""
    old, new = ({op.name: op.count for op in totals.ops} for totals in (diff.before, diff.after))
    counts = [(op, old.get(op, 0), new.get(op, 0)) for op in old | new]
    return sorted(counts, key=lambda c: -abs(c[1] - c[2]))


def before_and_after(diff: Diff, *, verbose: bool) -> Table:
    """The totals, and the ops whose counts changed most."""
    result = table("", "Before", "After", "Change", numeric=("Before", "After", "Change"))

    def add_row(label: str, before: int, after: int) -> None:
        change = f"{after - before:+,}" if after != before else ""
        result.add_row(plain(label), f"{before:,}", f"{after:,}", change)

    for total in ("bytes", "parameters", "functions", "nodes"):  # The ops come under the nodes.
        add_row(total.capitalize(), getattr(diff.before, total), getattr(diff.after, total))
    ops = [(op, old, new) for op, old, new in op_counts(diff) if old != new]
    shown = len(ops) if verbose else _OPS_SHOWN
    for op, old, new in ops[:shown]:
        add_row(f"  {op}", old, new)
    if rest := ops[shown:]:
        label = f"  {counted(len(rest), 'other op')}"
        add_row(label, sum(old for _, old, _ in rest), sum(new for _, _, new in rest))
    return result


def summary(diff: Diff) -> str:
    if diff.identical:
        return "identical in structure."
    added = counted(diff.added_count, "node")
    return f"{added} added, {diff.removed_count:,} removed, {diff.changed_count:,} changed."


def show_diff(diff: Diff, *, verbose: bool) -> Iterator[RenderableType]:
    """The summary and the table, then the changes node by node."""
    yield from (plain(f"Diff: {summary(diff)}"), "", before_and_after(diff, verbose=verbose))
    removed = []
    for scope in diff.scopes:
        if scope.status == ScopeDiff.STATUS_REMOVED and not verbose:
            removed.append(scope.name)
            continue
        title = f"Function {scope.name} ({_SCOPE_STATUS[scope.status]})"
        yield ""
        yield plain(title if scope.name else "Top level", "bold")
        if scope.status == ScopeDiff.STATUS_CHANGED:
            yield from _scope_lines(scope)
    if removed:
        names = some(removed, len(removed), shown=2)
        yield ""
        yield plain(f"{counted(len(removed), 'function')} removed: {names}. --verbose lists them.")
    if hidden := diff.scope_count - len(diff.scopes):
        yield plain(f"... and {counted(hidden, 'more function')}")


def _scope_lines(scope: ScopeDiff) -> Iterator[Text]:
    for change in scope.fields:
        yield plain(f"~ {_field_text(change)}", "yellow")
    for sign, style, nodes, total in (
        ("-", "red", scope.removed[:_NODES_SHOWN], scope.removed_count),
        ("+", "green", scope.added[:_NODES_SHOWN], scope.added_count),
    ):
        for node in nodes:
            yield plain(f"{sign} {node.name} = {node.op}({', '.join(node.inputs)})", style)
        if total > len(nodes):
            yield plain(f"{sign} ... and {total - len(nodes):,} more", style)
    changed = scope.changed[:_NODES_SHOWN]
    for edited in changed:
        yield plain(f"~ {edited.name} ({edited.op})", "yellow")
        yield from (plain(f"    {_field_text(change)}") for change in edited.fields)
    if scope.changed_count > len(changed):
        yield plain(f"~ ... and {scope.changed_count - len(changed):,} more", "yellow")


def _field_text(change: FieldChange) -> str:
    return f"{change.field}: {change.before or '(none)'} -> {change.after or '(none)'}"
