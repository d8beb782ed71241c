"""Accesses to one variable that a graph leaves unordered, so that it has no one right answer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from graphwright_rewriters.analysis.effects import Resource
from graphwright_rewriters.analysis.frames import BranchDepths
from graphwright_rewriters.analysis.happens_before import HappensBefore
from graphwright_rewriters.graph import Node
from graphwright_rewriters.graph.attrs import REF_OFFSET
from graphwright_rewriters.verify.state.side import Side

_COMMUTING_OPS = ("AssignAdd", "AssignSub", "ScatterAdd", "ScatterSub", "ResourceScatterAdd")


class Race(NamedTuple):
    writer: Node
    other: Node


def find_races(side: Side, outputs: Sequence[str]) -> list[Race]:
    needed = side.needed(outputs)
    writers = [node for node in side.loaded.writers if node in needed]
    if not writers:
        return []
    accesses: defaultdict[Resource, dict[Node, None]] = defaultdict(dict)
    for node in needed:
        effects = side.loaded.effects.of(node)
        for resource in effects.reads | effects.writes:
            if not _only_takes_buffer(node):
                accesses[resource][node] = None
    order = HappensBefore(side.graph.main, (node for nodes in accesses.values() for node in nodes))
    # Two nodes in branches may never both run, and back edges order more than is seen here.
    conditional = BranchDepths.inside(side.graph.main)
    return [
        Race(writer, other)
        for writer in writers
        for resource in side.loaded.effects.of(writer).writes
        for other in accesses[resource]
        if not order.is_ordered(writer, other)
        and not (writer in conditional and other in conditional)
        and not (writer.op.startswith(_COMMUTING_OPS) and other.op.startswith(_COMMUTING_OPS))
    ]


def _only_takes_buffer(node: Node) -> bool:
    """An `Identity` of a reference variable copies nothing, so its users do the reading."""
    return node.op == "Identity" and bool(node.uses) and (node.inputs[0].dtype or 0) > REF_OFFSET


def lost_order(first: Side, second: Side, outputs: Sequence[str]) -> list[str]:
    """A run may be right by luck, if only the first graph orders a write."""
    races = find_races(second, outputs)
    if not races:
        return []
    present = {node.name: node for node in first.needed(outputs)}
    earlier = find_races(first, outputs)
    racing = {race.writer.name for race in earlier}
    names = (node.name for race in races for node in race)
    order = HappensBefore(first.graph.main, (present[name] for name in names if name in present))

    def was_ordered(writer: str, other: str) -> bool:
        if writer not in present:
            return other in present and not earlier
        if other not in present:
            # A reader that has been renamed counts only if the write raced with nothing.
            return writer not in racing
        return order.is_ordered(present[writer], present[other])

    return [
        f"Only the first model orders {other.name!r} against the write {writer.name!r}, so the "
        "second may give other answers on another run. Restore the control edge."
        for writer, other in races
        if was_ordered(writer.name, other.name)
    ][:1]
