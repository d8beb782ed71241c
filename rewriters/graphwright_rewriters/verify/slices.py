"""The scales of a tensor's rows, columns and channels, so that large ones hide no small ones.

A slice is all the values that have one index along one axis. Every array here holds magnitudes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import numpy as np

from graphwright_rewriters.graph.values import Array

# One small value is more likely a sum that cancels than a sign of a small scale.
_FEWEST_VALUES = 2
# A slice starts a new band if it is this many times smaller than the last band's largest.
_BAND_WIDTH = 8
# That is no chance if it has this many values, or if the odds against it are this long.
_MANY_VALUES = 8
_LONG_ODDS = 1e5
# A slice with more zeros than this is small since it is cut off, as after a ReLU.
_MOST_ZEROS = 0.75


class SliceScales:
    """The largest magnitude in each slice of one output, over the runs on ordinary inputs."""

    def __init__(self) -> None:
        self._largest = 0.0
        self._seen: dict[tuple[int, ...], tuple[Array, Array]] = {}
        """The maxima and the counts of nonzero values, by a shape that has only that axis."""

    def add(self, sizes: Array) -> None:
        self._largest = max(self._largest, float(sizes.max(initial=0)))
        for maxima, counts in _slices(sizes):
            earlier, count = self._seen.get(maxima.shape, (0, 0))
            self._seen[maxima.shape] = np.maximum(maxima, earlier), counts + count

    def around(self, sizes: Array) -> Array:
        """For each value, the scale of its smallest slice. Infinite if none has shown one."""
        growth = max(float(sizes.max(initial=0)) / self._largest, 1) if self._largest else 1
        scales = np.array(math.inf)
        for maxima, counts in _slices(sizes):
            earlier, count = self._seen.get(maxima.shape, (0, 0))
            is_known = np.maximum(counts, count) >= _FEWEST_VALUES
            found = np.where(is_known, np.maximum(maxima, growth * earlier), math.inf)
            scales = np.minimum(scales, found)
        return scales


def spread(sizes: Array) -> Array:
    """For each value, the least of the maxima of its slices."""
    found = [maxima for maxima, _ in _slices(sizes)]
    return functools.reduce(np.minimum, found) if found else sizes


def bands(sizes: Array) -> Iterator[tuple[int, Array]]:
    """The groups of slices that have a scale of their own, each as an axis and indices."""
    for maxima, counts in _slices(sizes):
        axis, tops, filled = int(np.argmax(maxima.shape)), maxima.ravel(), counts.ravel()
        (dense,) = np.nonzero(filled >= (1 - _MOST_ZEROS) * sizes.size / len(tops))
        order = dense[np.argsort(-tops[dense])]
        tops, filled = tops[order], filled[order]
        gaps = np.log(np.append(sizes.max(), tops[:-1]) / tops) if len(tops) else tops
        odds = gaps * np.cumsum(filled[::-1])[::-1]
        is_gap = (gaps > math.log(_BAND_WIDTH) / 2) & (odds > math.log(_LONG_ODDS))
        starts, top = [0], sizes.max()
        for place in np.flatnonzero((filled >= _MANY_VALUES) | is_gap):
            if tops[place] * _BAND_WIDTH < top:
                starts.append(int(place))
                top = tops[place]
        if len(starts) > 1:
            yield from ((axis, part) for part in np.split(order, starts[1:]) if len(part))


def _slices(sizes: Array) -> Iterator[tuple[Array, Array]]:
    """Along each axis, the maxima and the counts of nonzero values, shaped to broadcast."""
    nonzero = sizes > 0
    for axis in range(sizes.ndim if sizes.size else 0):
        if (count := sizes.shape[axis]) > 1:
            # NumPy reduces one axis at a time far more quickly than several at once.
            folded = math.prod(sizes.shape[:axis]), count, -1
            shape = [count if other == axis else 1 for other in range(sizes.ndim)]
            maxima = sizes.reshape(folded).max(0).max(1).astype(float)
            counts = nonzero.reshape(folded).sum(0, dtype=np.int32).sum(1)
            yield maxima.reshape(shape), counts.reshape(shape)
