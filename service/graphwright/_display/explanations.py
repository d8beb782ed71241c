"""What happened to the nodes that a user asked about."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.text import Text

from graphwright._display.text import plain
from graphwright_protos.v1.report_pb2 import Event, Explanation, Report
from graphwright_rewriters.support.name_patterns import matcher
from graphwright_rewriters.support.phrases import counted

_NODES_SHOWN = 50
_VERBS = {
    Event.KIND_ADDED: "added it",
    Event.KIND_REMOVED: "removed it",
    Event.KIND_DECLINED: "left it",
    Event.KIND_COPIED: "copied it",
}


def describe_events(explanation: Explanation) -> Iterator[str]:
    for event in explanation.events:
        action = f"{event.pass_name} {_VERBS.get(event.kind, 'changed it')}"
        yield f"{action}: {event.detail}" if event.detail else action
    if not explanation.events:
        yield "No pass changed it, and none declined it."


def show_explanations(report: Report, patterns: Sequence[str]) -> Iterator[Text]:
    """Those of the nodes that the patterns name, and of the copies that were made of them."""
    matchers, copies, chosen = list(map(matcher, patterns)), set[str](), []
    for explanation in report.explanations if patterns else ():
        events = explanation.events
        is_added = any(event.kind == Event.KIND_ADDED for event in events)
        is_copy = is_added and explanation.node in copies
        if is_copy or any(matches(explanation.node) for matches in matchers):
            chosen.append(explanation)
            copies.update(name for event in events for name in event.successors)
    for explanation in chosen[:_NODES_SHOWN]:
        yield plain(f"{explanation.node} ({explanation.op})", "bold")
        yield from (plain(f"  {line}") for line in describe_events(explanation))
    if len(chosen) > _NODES_SHOWN:
        rest = counted(len(chosen) - _NODES_SHOWN, "more node")
        yield plain(f"... and {rest}, which --report lists.")
