"""The log of a pass: its counts of changes, its reasons for declining, and its notes."""

from __future__ import annotations

from collections import Counter
from typing import Any

from graphwright_protos.v1.report_pb2 import Count, Declined, PassReport
from graphwright_rewriters.support.limits import MAX_LISTED
from graphwright_rewriters.support.toposort import Labelled

_MAX_DECLINED_NAMES = 20


class Log:
    """Collects what one pass changed, declined and found."""

    def __init__(self) -> None:
        self.product: object = None
        """What a pass that ends the pipeline has made of the program."""
        self.refusals: list[tuple[Labelled, str]] = []
        """Everything that was declined, and why."""
        self._changes: Counter[str] = Counter()
        self._declined: dict[str, Declined] = {}
        self._notes: list[str] = []

    def changed(self, what: str, count: int = 1) -> None:
        """Count changes of one kind. `what` is a plural and a participle: "constants cloned"."""
        if count:
            self._changes[what] += count

    @property
    def has_changes(self) -> bool:
        return bool(self._changes)

    def measured(self, what: str, count: int) -> None:
        """Give a figure that is worth showing even if it is 0."""
        self._changes[what] = count

    def declined(self, candidate: Labelled, reason: str) -> None:
        """Say why a candidate was left alone. Candidates with equal reasons are grouped."""
        self.refusals.append((candidate, reason))
        if reason not in self._declined:
            self._declined[reason] = Declined(reason=reason)
        group = self._declined[reason]
        group.count += 1
        if len(group.nodes) < _MAX_DECLINED_NAMES:
            group.nodes.append(candidate.label)

    def note(self, text: str) -> None:
        self._notes.append(text)

    def to_report(self, **fields: Any) -> PassReport:
        return PassReport(
            changes=[Count(name=what, count=count) for what, count in self._changes.items()],
            declined=self._declined.values(),
            notes=self._notes[:MAX_LISTED],
            note_count=len(self._notes),
            **fields,
        )
