"""Trials with one NaN among ordinary values, as a missing feature gives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.verify.inputs.trials import Trial
from graphwright_rewriters.verify.inputs.values import Input
from graphwright_rewriters.verify.policy import is_float


def with_nan(
    trials: Sequence[Trial], inputs: Sequence[Input], most: int, *, may_add_rows: bool
) -> Iterator[list[Trial]]:
    """For each float input, the trials to choose from, the best first.

    One input's NaN would hide that another's is lost, so they share a trial only past `most`.
    """
    ordinary = [trial for trial in trials if trial.is_ordinary]
    if not ordinary:
        return
    batched = [target.name for target in inputs if target.shape and target.shape[0] is None]

    def lone_rows(trial: Trial) -> list[str]:
        return [n for n in batched if n in trial.inputs and trial.inputs[n].shape[:1] == (1,)]

    best = min(ordinary, key=lambda trial: (bool(lone_rows(trial)), trial.is_sample))
    bases = [best.inputs]
    # A second row shows whether the NaN spreads to other requests of a batch.
    if may_add_rows and (lone := lone_rows(best)):
        bases.insert(0, best.inputs | {name: best.inputs[name].repeat(2, 0) for name in lone})
    names = [t.name for t in inputs if t.name in best.inputs and _is_data(t, best.inputs[t.name])]
    for start in range(min(len(names), most)):
        yield [
            Trial(
                "inputs with one NaN",
                base | {name: _with_one_nan(base[name]) for name in names[start::most]},
                is_ordinary=False,
                has_nan=True,
            )
            for base in bases
        ]


def _is_data(target: Input, value: Array) -> bool:
    role = target.role
    is_setting = role.index_bound or (value.size == 1 and (role.sets_sizes or role.steers_loop))
    return is_float(value.dtype) and value.size > 0 and not is_setting


def _with_one_nan(value: Array) -> Array:
    """In the middle of the first row, which no crop or stride is likely to leave out."""
    spoiled = np.array(value)
    spoiled[tuple(size // 2 if axis else 0 for axis, size in enumerate(value.shape))] = np.nan
    return spoiled
