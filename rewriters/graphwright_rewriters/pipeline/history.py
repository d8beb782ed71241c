"""Provenance, for `explain`: what each pass is seen to do to the nodes that a request names."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from graphwright_protos.v1.report_pb2 import Event, Report
from graphwright_rewriters.graph import Graph, Node, Scope
from graphwright_rewriters.graph.ir import Derivation
from graphwright_rewriters.hlo import Instruction, Module
from graphwright_rewriters.rewriting import Log, Pass
from graphwright_rewriters.support.limits import MAX_EXPLAINED
from graphwright_rewriters.support.name_patterns import matcher
from graphwright_rewriters.support.phrases import did_you_mean, some

_Item = Node | Instruction
_MAX_SUCCESSORS = 20
_NAMES_SHOWN = 4
_SUCCESSIONS = {
    "merged": "it was merged with {}, which does the same",
    "bypassed": "its readers now read {}",
    "copied": "{} took its place",
    "absorbed": "it was folded into {}",
}
"""Where several apply, the first says the most."""


class _State(NamedTuple):
    label: str
    op: str
    inputs: Sequence[Hashable]
    controls: frozenset[_Item]
    device: str
    attrs: Mapping[str, int]


@dataclass
class _NodeHistory:
    rank: int
    """The number of the first pattern that asks for it."""
    first: _State
    latest: _State
    events: list[Event] = field(default_factory=list)


class History:
    """The events of each watched node, found by comparing its state after each pass."""

    def __init__(self, program: Graph | Module, patterns: Sequence[str]) -> None:
        self._program, self._patterns = program, patterns
        self._matchers = list(map(matcher, patterns))
        self._histories: dict[_Item, _NodeHistory] = {}
        self._counts: Counter[int] = Counter()
        self._scopes: dict[Scope, list[Node]] = {}
        """The watched nodes of each scope that has been seen."""
        self._declined: defaultdict[Pass, dict[_Item, Event]] = defaultdict(dict)
        self._known = dict.fromkeys(self._changed())
        for item in self._known:
            self._watch(item, self._rank(item))
        if isinstance(program, Graph):
            program.lineage = []

    def record(self, step: Pass, log: Log) -> None:
        """Add what a run of a pass has just done."""
        changed = dict.fromkeys(self._changed())
        derivations = self._take_lineage()
        for item in [item for item in changed if item not in self._known and _is_live(item)]:
            self._known[item] = None
            self._watch(item, self._rank(item), step)
        for item in [item for item in (changed | derivations) if item in self._histories]:
            self._follow(item, step, derivations.get(item, []))
        self._record_refusals(step, log)

    def add_to(self, report: Report) -> None:
        histories = sorted(self._histories.values(), key=lambda history: history.rank)
        report.explanation_count = self._counts.total()
        for history in histories[:MAX_EXPLAINED]:
            report.explanations.add(
                node=history.first.label, op=history.first.op, events=history.events
            )
        for pattern, matches in zip(self._patterns, self._matchers, strict=True):
            if not any(matches(history.first.label) for history in histories):
                hint = did_you_mean(pattern, (item.label for item in self._known))
                report.warnings.append(f"No node to explain is named {pattern!r}.{hint}")

    def _changed(self) -> Iterator[_Item]:
        """All that may have changed since the last call, whole functions included."""
        program = self._program
        if isinstance(program, Module):
            yield from program.instructions()
            return
        yield from program.edited_since("history")
        present = dict.fromkeys(program.all_scopes())
        for scope in [scope for scope in self._scopes if scope not in present]:
            yield from self._scopes.pop(scope)
        for scope in [scope for scope in present if scope not in self._scopes]:
            self._scopes[scope] = []
            yield from (node for node in scope.nodes() if node.op != "_Retval")

    def _take_lineage(self) -> dict[Any, list[Derivation]]:
        """For each node, those that came of it. One that has gone since gives way to its own."""
        if not isinstance(self._program, Graph):
            return {}
        lineage, self._program.lineage = self._program.lineage or [], []
        derivations: dict[Node, list[Derivation]] = {}
        for old, how, new in reversed(lineage):
            found = [new] if new.is_live else [d.new for d in derivations.get(new, ())[:1]]
            for successor in found:
                derivations.setdefault(old, []).append(Derivation(old, how, successor))
        return derivations

    def _rank(self, item: _Item) -> int | None:
        label = item.label
        return next((n for n, matches in enumerate(self._matchers) if matches(label)), None)

    def _watch(self, item: _Item, rank: int | None, maker: Pass | None = None) -> None:
        if rank is None or item.name == "(results)":
            return
        if history := self._histories.get(item):
            history.rank = min(history.rank, rank)
            return
        self._counts[rank] += 1
        if self._counts[rank] > MAX_EXPLAINED:
            return
        state = _state_of(item)
        history = self._histories[item] = _NodeHistory(rank, state, state)
        if isinstance(item, Node):
            self._scopes[item.scope].append(item)
        if maker:
            reads = f"it reads {_sources(item)}" if state.inputs else ""
            history.events.append(Event(pass_name=maker.name, kind=Event.KIND_ADDED, detail=reads))

    def _follow(self, item: _Item, step: Pass, own: list[Derivation]) -> None:
        history = self._histories[item]
        if history.events and history.events[-1].kind == Event.KIND_REMOVED:
            return

        def add(kind: Event.Kind.ValueType, detail: str, successors: Sequence[Node] = ()) -> None:
            labels = [node.label for node in successors[:_MAX_SUCCESSORS]]
            history.events.append(
                Event(pass_name=step.name, kind=kind, detail=detail, successors=labels)
            )

        copies = _successors(own, "copied")
        for copy in copies:
            self._watch(copy, history.rank, step)
        if _is_live(item):
            earlier, history.latest = history.latest, _state_of(item)
            if changes := "; ".join(_changes(earlier, history.latest, item)):
                add(Event.KIND_CHANGED, changes)
            if copies:
                add(Event.KIND_COPIED, f"its work is also done by {_described(copies)}", copies)
            return
        for how, sentence in _SUCCESSIONS.items():
            if found := _successors(own, how):
                add(Event.KIND_REMOVED, sentence.format(_described(found)), found)
                return
        is_in_use = isinstance(item, Instruction) or item.scope in self._scopes
        add(Event.KIND_REMOVED, "nothing needs it" if is_in_use else "nothing calls its function")

    def _record_refusals(self, step: Pass, log: Log) -> None:
        """A pass repeats each refusal that still holds, so its earlier ones go."""
        current = self._declined[step]
        refused: dict[Any, str] = dict(log.refusals)
        for item, event in list(current.items()):
            if _is_live(item) and refused.get(item) != event.detail:
                self._histories[item].events.remove(current.pop(item))
        for item, reason in refused.items():
            if item in self._histories and item not in current:
                current[item] = Event(pass_name=step.name, kind=Event.KIND_DECLINED, detail=reason)
                self._histories[item].events.append(current[item])


def _is_live(item: _Item) -> bool:
    return item.is_live if isinstance(item, Node) else item in item.computation


def _state_of(item: _Item) -> _State:
    controls = frozenset[_Item](item.controls)
    if isinstance(item, Instruction):
        config = {"backend_config": hash(item.proto.backend_config)}
        return _State(item.label, item.opcode, tuple(item.operands), controls, "", config)
    stored = item.proto.attr
    attrs = {name: hash(stored[name].SerializeToString(deterministic=True)) for name in stored}
    return _State(item.label, item.op, tuple(item.inputs), controls, item.device, attrs)


def _changes(old: _State, new: _State, item: _Item) -> Iterator[str]:
    if old.label != new.label:
        yield f"it is now named {new.label}"
    if old.op != new.op:
        yield f"its op is now {new.op}"
    if old.inputs != new.inputs and new.inputs:
        yield f"it now reads {_sources(item)}"
    had, has = (old.attrs, new.attrs) if old.op == new.op else ({}, {})
    for phrase, names in {
        "has another": [name for name in had if has.get(name, had[name]) != had[name]],
        "now has": has.keys() - had.keys(),
        "no longer has": had.keys() - has.keys(),
        "now waits for": [node.name for node in new.controls - old.controls],
        "no longer waits for": [node.name for node in old.controls - new.controls],
    }.items():
        if names:
            yield f"it {phrase} {some(sorted(names), len(names), _NAMES_SHOWN)}"
    if old.device != new.device:
        yield f"it is now on {new.device or 'any device'}"


def _sources(item: _Item) -> str:
    names = [source.name for source in (item.inputs if isinstance(item, Node) else item.operands)]
    return some(names, len(names), _NAMES_SHOWN)


def _successors(derivations: list[Derivation], how: str) -> list[Node]:
    return list(dict.fromkeys(d.new for d in reversed(derivations) if d.how == how))


def _described(nodes: Sequence[Node]) -> str:
    return some([f"{n.label} ({n.op})" for n in nodes[:_NAMES_SHOWN]], len(nodes), _NAMES_SHOWN)
