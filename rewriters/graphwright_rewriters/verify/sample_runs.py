"""The runs that the samples fill in each entry of one model, and parts of those runs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.inputs import supplied
from graphwright_rewriters.inputs.layout_search import PROBE_RESTRICTIONS, likely_layout
from graphwright_rewriters.inputs.supplied import Feed
from graphwright_rewriters.inputs.trials import Trial, TrialMaker
from graphwright_rewriters.options import Check
from graphwright_rewriters.verify.pair import Pair
from graphwright_rewriters.verify.workloads import ReferenceModel


class SampleRuns(NamedTuple):
    pair: Pair
    maker: TrialMaker
    feeds: list[Feed]

    def trial(self, feed: Feed) -> Trial:
        layout = likely_layout(self.maker, feed.values)
        return self.maker.completed(feed.label, feed.values, layout, PROBE_RESTRICTIONS[0])

    def rows(self, feed: Feed) -> int:
        """0 unless the model answers for each row, since a first axis may also be a clip's time."""
        pair, inputs = self.pair, self.maker.inputs
        count, batched = _batched(feed)
        is_fixed = any((inputs[name].shape or [None])[0] is not None for name in batched)
        if count < 2 or is_fixed or self.maker.composites:
            return 0
        trial = self.trial(rows_of(feed, slice(2), "two rows"))
        answers = (pair.probe(group, trial) for group in pair.plan.groups if group.required)
        outputs = (value for answer in answers for value in (answer or {}).values())
        return count if any(value.shape[:1] == (2,) for value in outputs) else 0


def sample_runs(model: ReferenceModel, check: Check) -> Iterator[SampleRuns]:
    """Each sample goes to the first entry that takes it."""
    seen = set[str]()
    for number, own in enumerate(model.router.checks(check)):
        if fresh := [sample for sample in own.samples if sample.name not in seen]:
            seen.update(sample.name for sample in fresh)
            pair = model.pair_for(number)
            maker = TrialMaker(pair.plan.inputs, own, model.values, pair.entry.composites)
            feeds = [feed for s in fresh for feed in supplied.read_sample(maker.inputs, s)]
            yield SampleRuns(pair, maker, feeds)


def rows_of(feed: Feed, chosen: Array | slice, title: str) -> Feed:
    rows = {name: feed.values[name][chosen] for name in _batched(feed)[1]}
    return Feed(f"{feed.label} ({title})", feed.values | rows, feed.sample)


def _batched(feed: Feed) -> tuple[int, list[str]]:
    """The number of rows, and the inputs that have so many."""
    count = max((len(value) for value in feed.values.values() if value.ndim), default=0)
    return count, [name for name, value in feed.values.items() if value.shape[:1] == (count,)]
