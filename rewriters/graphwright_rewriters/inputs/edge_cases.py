"""Trials at the edges: with an open size of 0, with a large batch, or with one NaN."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from graphwright_rewriters.graph.arrays import is_float
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.inputs.trials import Trial
from graphwright_rewriters.inputs.values import InputSpec

_MAX_AXES = 4
_MAX_FLAG_SETTINGS = 2
_MAX_ENLARGED_ELEMENTS = 1 << 20


def emptied(trials: Iterable[Trial], inputs: Sequence[InputSpec]) -> Iterator[Trial]:
    """Trials that ran, cut to nothing along one axis of all the inputs that leave it open."""
    by_flags = {_flags(trial): trial for trial in trials}
    for trial in list(by_flags.values())[:_MAX_FLAG_SETTINGS]:
        for axis in range(_MAX_AXES):
            if cut := {n: np.take(v, [], axis) for n, v in _open_on(axis, trial, inputs).items()}:
                yield Trial("empty inputs", trial.inputs | cut, is_ordinary=False, is_empty=True)


def enlarged(trials: Iterable[Trial], inputs: Sequence[InputSpec], rows: int) -> Iterator[Trial]:
    """A trial that ran, with its rows drawn so many times. The batch may come after the time."""
    for trial, axis in itertools.product([t for t in trials if t.is_ordinary][:1], range(2)):
        values = _open_on(axis, trial, inputs)
        sizes = [v.size // v.shape[axis] * rows if v.size else np.inf for v in values.values()]
        if values and sum(sizes) <= _MAX_ENLARGED_ELEMENTS:
            draws = np.random.default_rng(0).integers(rows, size=rows)
            larger = {name: np.take(v, draws, axis, mode="wrap") for name, v in values.items()}
            yield Trial("a large batch", trial.inputs | larger)


def _open_on(axis: int, trial: Trial, inputs: Sequence[InputSpec]) -> dict[str, Array]:
    """A size that the weights fix is not open, and an input of unknown rank may be a scalar."""
    names = {spec.name for spec in inputs if (spec.likely_shape or ())[axis : axis + 1] == (None,)}
    return {name: v for name, v in trial.inputs.items() if name in names and v.ndim > axis}


def _flags(trial: Trial) -> tuple[bool, ...]:
    return tuple(bool(v) for v in trial.inputs.values() if v.dtype.kind == "b" and not v.ndim)


def with_nan(
    trials: Sequence[Trial], inputs: Sequence[InputSpec], most: int, *, may_add_rows: bool
) -> Iterator[list[Trial]]:
    """For each float input, the trials to choose from, the best first.

    One input's NaN would hide that another's is lost, so they share a trial only past `most`.
    """
    ordinary = [trial for trial in trials if trial.is_ordinary]
    if not ordinary:
        return
    batched = [spec.name for spec in inputs if spec.shape and spec.shape[0] is None]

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


def _is_data(spec: InputSpec, value: Array) -> bool:
    usage = spec.usage
    is_setting = usage.index_bound or (value.size == 1 and (usage.sets_sizes or usage.steers_loop))
    return is_float(value.dtype) and value.size > 0 and not is_setting


def _with_one_nan(value: Array) -> Array:
    """In the middle of the first row, which no crop or stride is likely to leave out."""
    spoiled = np.array(value)
    spoiled[tuple(size // 2 if axis else 0 for axis, size in enumerate(value.shape))] = np.nan
    return spoiled
