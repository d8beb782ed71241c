"""The runs that the samples fill in each entry of one model, and parts of those runs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.inputs import supplied
from graphwright_rewriters.inputs.layout_search import PROBE_RESTRICTIONS, likely_layout
from graphwright_rewriters.inputs.rows import count_rows, take_rows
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
        pair, count = self.pair, count_rows(feed.values, self.maker.inputs)
        if count < 2 or self.maker.composites:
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
    return Feed(f"{feed.label} ({title})", take_rows(feed.values, chosen), feed.sample)
