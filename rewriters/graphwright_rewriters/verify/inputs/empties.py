"""Trials in which one of the sizes that a model leaves open is 0."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from graphwright_rewriters.graph.tensors import Shape, merge_shapes
from graphwright_rewriters.verify.inputs.trials import Trial
from graphwright_rewriters.verify.inputs.values import Input

_MAX_AXES = 4
_MAX_FLAG_SETTINGS = 2


def emptied(trials: Iterable[Trial], inputs: Iterable[Input]) -> Iterator[Trial]:
    """Trials that ran, cut to nothing along one axis of all the inputs that leave it open."""
    shapes = {target.name: _open_shape(target) for target in inputs}
    by_flags = {_flags(trial): trial for trial in trials}
    for trial in list(by_flags.values())[:_MAX_FLAG_SETTINGS]:
        for axis in range(_MAX_AXES):
            cut = {
                name: np.take(value, [], axis)
                for name, value in trial.inputs.items()
                if shapes.get(name, ())[axis : axis + 1] == (None,) and value.ndim > axis
            }
            if cut:
                yield Trial("empty inputs", trial.inputs | cut, is_ordinary=False, is_empty=True)


def _open_shape(target: Input) -> Shape:
    """A size that the weights fix is not open, and an input of unknown rank may be a scalar."""
    likely = target.role.likely_shape
    return (likely and merge_shapes(target.shape, likely)) or target.shape or ()


def _flags(trial: Trial) -> tuple[bool, ...]:
    return tuple(bool(v) for v in trial.inputs.values() if v.dtype.kind == "b" and not v.ndim)
