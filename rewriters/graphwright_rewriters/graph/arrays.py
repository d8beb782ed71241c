"""Questions about NumPy arrays of any of TensorFlow's dtypes: their kind, equality and scale."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from graphwright_rewriters.graph.values import Array

OUTLIER_BITS = 12
"""Values this many powers of two above the rest, such as a mask's -1e9, set no scale for them."""
# Below this, a copy costs less than a call into NumPy.
_MAX_COPIED_BYTES = 1 << 14


@functools.cache  # NumPy works out a dtype's name in Python, each time.
def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "c" or "float" in dtype.name


def is_identical(first: Array, second: Array) -> bool:
    """Bit for bit, so that NaN equals NaN, and 0 does not equal -0."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if first.dtype.kind == "O":
        return bool(np.all(first == second))
    if first.nbytes <= _MAX_COPIED_BYTES:
        return first.tobytes() == second.tobytes()
    bits = np.dtype(f"u{min(first.itemsize, 8)}")
    return bool(np.array_equal(first.ravel().view(bits), second.ravel().view(bits)))


def is_informative(value: Array) -> bool:
    """Whether two models agreeing on this value shows anything."""
    return value.size > 0 and not (is_float(value.dtype) and np.isnan(value).all())


def scale_of(value: Array) -> float:
    """The scale of a floating-point value's ordinary elements."""
    sizes = np.abs(value[np.isfinite(value)]).astype(float) if is_float(value.dtype) else None
    return float(element_scales(sizes).min()) if sizes is not None and sizes.size else 0


def element_scales(sizes: Array) -> Array:
    """For each magnitude, the largest that is not an outlier to it."""
    largest = sizes.max()
    if largest < 2**OUTLIER_BITS:
        return np.asarray(largest)
    # Below 1, a gap is more likely between real values and the noise of a sum that cancels.
    exponents = np.unique(np.frexp(np.maximum(sizes[sizes > 0], 1))[1])
    tops = np.append(2.0 ** exponents[:-1][np.diff(exponents) > OUTLIER_BITS], largest)
    return np.asarray(tops[np.searchsorted(tops, sizes)])
