"""Topological order, for graphs and HLO alike. It does not recurse, so any depth works."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason

_CYCLE_NAMES_SHOWN = 8


class Labelled(Protocol):
    @property
    def label(self) -> str:
        """The name to show a user."""


_Item = TypeVar("_Item", bound=Labelled)


def post_order(
    items: Iterable[_Item], predecessors: Callable[[_Item], Iterable[_Item]], advice: str
) -> list[_Item]:
    """Every item after its predecessors, and otherwise as given. A cycle is an error."""
    order: list[_Item] = []
    finished: dict[_Item, bool] = {}
    for root in items:
        if root in finished:
            continue
        finished[root] = False
        path = [(root, iter(predecessors(root)))]
        while path:
            item, sources = path[-1]
            for source in sources:
                state = finished.get(source)
                if state is None:
                    finished[source] = False
                    path.append((source, iter(predecessors(source))))
                    break
                if not state:
                    steps = [step for step, _ in path]
                    raise _cycle_error(
                        [step.label for step in steps[steps.index(source) :]], advice
                    )
            else:
                finished[item] = True
                order.append(item)
                path.pop()
    return order


def _cycle_error(cycle: list[str], advice: str) -> InvalidInputError:
    names = [repr(label) for label in cycle[:_CYCLE_NAMES_SHOWN]]
    if len(cycle) > _CYCLE_NAMES_SHOWN:
        names.append(f"{len(cycle) - _CYCLE_NAMES_SHOWN} more")
    return InvalidInputError(
        ErrorReason.ILLEGAL_CYCLE,
        f"There is a cycle: {' needs '.join([*names, names[0]])}. {advice}",
    )
