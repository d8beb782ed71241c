"""Fixed-point iteration: passes that take turns until none of them changes anything."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

from graphwright_rewriters.rewriting import Pass

REPEAT = "repeat"


class Repeat(NamedTuple):
    steps: list[Step]


Step: TypeAlias = Pass | Repeat


def passes_in(steps: Iterable[Step]) -> Iterator[Pass]:
    for step in steps:
        yield from passes_in(step.steps) if isinstance(step, Repeat) else [step]


def ends_training(steps: Iterable[Step]) -> bool:
    return any(step.ends_training for step in passes_in(steps))


def lowers(steps: Iterable[Step]) -> bool:
    return any(step.ends_pipeline for step in passes_in(steps))


def map_passes(steps: Iterable[Step], change: Callable[[Pass], Pass]) -> list[Step]:
    return [
        Repeat(map_passes(step.steps, change)) if isinstance(step, Repeat) else change(step)
        for step in steps
    ]


def filter_passes(steps: Iterable[Step], keeps: Callable[[Pass], bool]) -> list[Step]:
    return [
        Repeat(filter_passes(step.steps, keeps)) if isinstance(step, Repeat) else step
        for step in steps
        if isinstance(step, Repeat) or keeps(step)
    ]
