"""The inputs on which precisions are tried: batches that are small enough to run many times."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from graphwright_protos.errors import InvalidInputError
from graphwright_rewriters.inputs.trials import Trial
from graphwright_rewriters.options import Check
from graphwright_rewriters.runtimes.base import Request
from graphwright_rewriters.verify.interface.plan import Group
from graphwright_rewriters.verify.pair import Pair
from graphwright_rewriters.verify.sample_runs import SampleRuns, rows_of, sample_runs
from graphwright_rewriters.verify.workloads import ReferenceModel, graph_workload

_BATCH_SECONDS, _BATCH_ROWS = 0.15, 256

_Item = TypeVar("_Item")


class Batch(NamedTuple):
    pair: Pair
    request: Request
    is_real: bool
    seconds: float
    """A guess at the time that it takes."""
    first_row: Request
    rows: int = 1
    """1 also stands for a request that cannot be cut, and is then its own first row."""


def batches_for(model: ReferenceModel, check: Check, seconds: float) -> list[Batch]:
    """Those of the samples, or else made-up ones. The model runs on the first of each entry."""
    if batches := [batch for runs in sample_runs(model, check) for batch in _of_samples(runs)]:
        return batches
    for number, own in enumerate(model.router.checks(check)):
        pair = model.pair_for(number)
        with contextlib.suppress(InvalidInputError):  # The other entries may still run.
            workload = graph_workload(pair, model.values, own, seconds)
            trial = Trial(workload.title, {name.tensor: v for name, v in workload.inputs.items()})
            request = pair.request(_outputs(pair), trial)
            batches.append(Batch(pair, request, False, _seconds_of(pair, trial), request))
    return batches


def within(seconds: float, batches: Sequence[Batch]) -> list[Batch]:
    """About as many as run in that time, and some of each entry."""
    share = min(seconds / sum(batch.seconds for batch in batches), 1)
    entries = [[b for b in batches if b.pair is pair] for pair in {b.pair: 0 for b in batches}]
    return [batch for own in entries for batch in _spread(own, int(share * len(own)) or 1)]


def _spread(items: Sequence[_Item], count: int) -> list[_Item]:
    """Data are often sorted."""
    return [items[place] for place in np.linspace(0, len(items) - 1, count).round().astype(int)]


def _of_samples(runs: SampleRuns) -> Iterator[Batch]:
    pair, costs = runs.pair, dict[object, tuple[int, float]]()
    for feed in runs.feeds:
        shapes = tuple(value.shape for value in feed.values.values())
        if shapes not in costs:
            count = runs.rows(feed)
            first = rows_of(feed, slice(1), "row 1") if count else feed
            costs[shapes] = count, _seconds_of(pair, runs.trial(first))
        count, seconds = costs[shapes]
        size = int(np.clip(_BATCH_SECONDS / seconds, 1, min(count or 1, _BATCH_ROWS)))
        for start in range(0, count or 1, size) if np.isfinite(seconds) else ():
            parts = (slice(start, start + rows) for rows in (size, 1))
            feeds = (rows_of(feed, part, "some rows") if count else feed for part in parts)
            whole, row = (pair.request(_outputs(pair), runs.trial(part)) for part in feeds)
            yield Batch(pair, whole, not feed.sample.made_up, size * seconds, row, size)


def _seconds_of(pair: Pair, trial: Trial) -> float:
    """Infinite if the model fails. The first run also sets it up."""
    for _ in range(2):
        start = time.perf_counter()
        if pair.probe(_outputs(pair), trial) is None:
            return np.inf
    return time.perf_counter() - start


def _outputs(pair: Pair) -> Group:
    groups = [group for group in pair.plan.groups if group.required] or pair.plan.groups
    return Group([name for group in groups for name in group.outputs], required=True)
