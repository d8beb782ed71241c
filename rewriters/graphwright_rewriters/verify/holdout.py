"""A holdout: the samples, split into those to calibrate on and those that only measure."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from graphwright_protos.v1.rewriter_pb2 import Sample
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.inputs import supplied
from graphwright_rewriters.inputs.samples import label_of
from graphwright_rewriters.inputs.supplied import Feed
from graphwright_rewriters.isolation import sandbox
from graphwright_rewriters.options import Options
from graphwright_rewriters.support.sample_messages import write_npz
from graphwright_rewriters.verify import budget_for
from graphwright_rewriters.verify.sample_runs import SampleRuns, rows_of, sample_runs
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
    parts = {False: list[Sample](), True: list[Sample]()}
    try:
        with paired_with_itself(model, options, seconds) as reference:
            for runs in sample_runs(reference, options.check):
                for feed, is_held in _assign(runs):
                    parts[is_held].append(_as_sample(feed, runs.maker.inputs))
    except (UnverifiableError, DifferentError):
        return Holdout(options.check.samples)
    return Holdout(parts[False], parts[True])


def _assign(runs: SampleRuns) -> Iterator[tuple[Feed, bool]]:
    """Each run or part of one, and whether it is held back. A few runs are split by their rows."""
    is_few, whole = sum(not feed.sample.made_up for feed in runs.feeds) < _ONE_IN, []
    for feed in runs.feeds:
        if feed.sample.made_up:
            yield feed, False
        elif is_few and (count := runs.rows(feed)):
            yield rows_of(feed, ~_held_back(count), "the rows for calibration"), False
            yield rows_of(feed, _held_back(count), "the rows held back"), True
        else:
            whole.append(feed)
    yield from zip(whole, _held_back(len(whole)).tolist(), strict=True)


def _held_back(count: int) -> Array:
    """A mask. Data are often sorted, so it is spread over them all."""
    mask: Array = np.arange(count) % _ONE_IN == min(count, _ONE_IN) - 1
    return mask & (count > 1)


def _as_sample(feed: Feed, inputs: supplied.Inputs) -> Sample:
    return Sample(
        name=feed.label.removeprefix(label_of(Sample())),
        npz=write_npz({inputs[name].key: value for name, value in feed.values.items()}),
        signature=feed.sample.signature,
        made_up=feed.sample.made_up,
        is_spare=feed.sample.is_spare,
    )
