"""A holdout: the samples, split into those to calibrate on and those that only measure."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from graphwright_protos.v1.rewriter_pb2 import Sample
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.inputs import supplied
from graphwright_rewriters.inputs.layout_search import PROBE_RESTRICTIONS, likely_layout
from graphwright_rewriters.inputs.samples import label_of
from graphwright_rewriters.inputs.supplied import Feed
from graphwright_rewriters.inputs.trials import TrialMaker
from graphwright_rewriters.isolation import sandbox
from graphwright_rewriters.options import Options
from graphwright_rewriters.support.sample_messages import write_npz
from graphwright_rewriters.verify import budget_for
from graphwright_rewriters.verify.pair import Pair
from graphwright_rewriters.verify.verdicts import DifferentError, UnverifiableError
from graphwright_rewriters.verify.workloads import paired_with_itself

_ONE_IN = 4


class Holdout(NamedTuple):
    """Each sample fills one run, and names its inputs as callers do."""

    calibration: Sequence[Sample] = ()
    held_back: Sequence[Sample] = ()


def split_samples(model: GraphModel, options: Options, size: int) -> Holdout:
    """Hold back about a quarter of what each signature is given, evenly spread.

    `size` is the model's in bytes. Nothing is held back of a single row, or of made-up samples.
    """
    if not options.check.samples:
        return Holdout()
    budget = budget_for(options.check, size)
    try:
        return sandbox.CheckerCall(budget, _split, model, options, budget.seconds).result()
    except sandbox.StoppedError:  # The measurement will say what is wrong.
        return Holdout(options.check.samples)


def _split(model: GraphModel, options: Options, seconds: float) -> Holdout:
    parts, seen = {False: list[Sample](), True: list[Sample]()}, set[str]()
    try:
        with paired_with_itself(model, options, seconds) as (_, pair_for, values, router):
            for number, check in enumerate(router.checks(options.check)):
                if not (fresh := [sample for sample in check.samples if sample.name not in seen]):
                    continue
                seen.update(sample.name for sample in fresh)
                pair = pair_for(number)
                maker = TrialMaker(pair.plan.inputs, check, values, pair.entry.composites)
                feeds = [feed for s in fresh for feed in supplied.read_sample(maker.inputs, s)]
                for feed, is_held in _assign(feeds, pair, maker):
                    parts[is_held].append(_as_sample(feed, maker.inputs))
    except (UnverifiableError, DifferentError):
        return Holdout(options.check.samples)
    return Holdout(parts[False], parts[True])


def _assign(feeds: Sequence[Feed], pair: Pair, maker: TrialMaker) -> Iterator[tuple[Feed, bool]]:
    """Each run or part of one, and whether it is held back. A few runs are split by their rows."""
    is_few, whole = sum(not feed.sample.made_up for feed in feeds) < _ONE_IN, []
    for feed in feeds:
        if feed.sample.made_up:
            yield feed, False
        elif is_few and (halves := _split_rows(feed, pair, maker)):
            yield from zip(halves, (False, True), strict=True)
        else:
            whole.append(feed)
    yield from zip(whole, _held_back(len(whole)).tolist(), strict=True)


def _held_back(count: int) -> Array:
    """A mask. Data are often sorted, so it is spread over them all."""
    mask: Array = np.arange(count) % _ONE_IN == min(count, _ONE_IN) - 1
    return mask & (count > 1)


def _split_rows(feed: Feed, pair: Pair, maker: TrialMaker) -> tuple[Feed, Feed] | None:
    """None unless the model answers for each row, since a first axis may also be a clip's time."""
    count = max((len(value) for value in feed.values.values() if value.ndim), default=0)
    batched = {name for name, value in feed.values.items() if value.shape[:1] == (count,)}
    is_fixed = any((maker.inputs[name].shape or [None])[0] is not None for name in batched)
    if count < 2 or is_fixed or maker.composites:
        return None

    def part(title: str, mask: Array) -> Feed:
        rows = {name: feed.values[name][mask] for name in batched}
        return Feed(f"{feed.label} ({title})", feed.values | rows, feed.sample)

    mask = _held_back(count)
    held = part("the rows held back", mask)
    layout = likely_layout(maker, held.values)
    trial = maker.completed(held.label, held.values, layout, PROBE_RESTRICTIONS[0])
    answers = (pair.probe(group, trial) for group in pair.plan.groups if group.required)
    outputs = (value for answer in answers for value in (answer or {}).values())
    if not any(value.shape[:1] == (mask.sum(),) for value in outputs):
        return None
    return part("the rows for calibration", ~mask), held


def _as_sample(feed: Feed, inputs: supplied.Inputs) -> Sample:
    return Sample(
        name=feed.label.removeprefix(label_of(Sample())),
        npz=write_npz({inputs[name].key: value for name, value in feed.values.items()}),
        signature=feed.sample.signature,
        made_up=feed.sample.made_up,
        is_spare=feed.sample.is_spare,
    )
