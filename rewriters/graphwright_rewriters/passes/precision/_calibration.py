"""Calibration: how each tensor that an int8 layer reads is encoded in bytes.

A few channels are often far larger than the rest. Giving those coarser steps moves part of their
size into the weights. How much, and where to clip, is chosen by the noise in the layers' results.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from graphwright_rewriters.graph import Tensor
from graphwright_rewriters.graph.context import Encoding
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.passes.precision._layers import FloatLayer
from graphwright_rewriters.passes.precision._weights import scales_of

LARGEST_BYTE = 255
# A channel's step goes with its spread to the first power, and against its weights to the second.
_POWERS = ((0, 0), (0.25, 0.25), (0.5, 0), (0.5, 0.5), (0.75, 0.25))
_CLIPS = (1, 0.85, 0.7, 0.55)
# Other inputs go past the ranges of the samples.
_HEADROOM = 1.1
_KEPT_VALUES, _KEPT_COLUMNS = 1 << 17, 64
_LEAST_SHARE = 1 / 64
_RELU6_STEP = 6 / LARGEST_BYTE


class Statistics:
    """Those of each channel of a tensor, and some of its rows."""

    def __init__(self, runs: int) -> None:
        self._values_a_run = _KEPT_VALUES // runs
        self._rng = np.random.default_rng(0)
        self._ends: list[Array] = []
        self._rows: list[Array] = []
        self._total: Array | float = 0.0
        self._count = 0

    def add(self, value: Array) -> None:
        if value.size:
            rows = value.reshape(-1, value.shape[-1])
            self._ends += rows.min(0), rows.max(0)
            self._total, self._count = self._total + rows.sum(0), self._count + len(rows)
            kept = min(max(self._values_a_run // rows.shape[1], 8), len(rows))
            self._rows.append(rows[self._rng.choice(len(rows), kept, replace=False)])

    def summary(self) -> _Values | None:
        """None if the tensor was empty or not finite."""
        if not self._count or not np.isfinite(self._total).all():
            return None
        means = np.asarray(self._total) / self._count
        return _Values(np.min(self._ends, 0), np.max(self._ends, 0), means, np.vstack(self._rows))


@dataclass
class _Values:
    lows: Array
    highs: Array
    means: Array
    rows: Array
    readers: list[FloatLayer] = field(default_factory=list)
    writer: FloatLayer | None = None
    """The layer whose kernel writes its bytes, if any does."""
    is_summed: bool = False

    @property
    def is_scaled_by_row(self) -> bool:
        return any(layer.is_product for layer in self.readers)

    @property
    def spreads(self) -> Array:
        centre = self.means if self.is_scaled_by_row else 0
        return _shares(np.maximum(self.highs - centre, centre - self.lows))


def tensors_to_watch(layers: Collection[FloatLayer]) -> list[Tensor]:
    tensors = [layer.data for layer in layers]
    tensors += (layer.result for layer in layers if layer.requantizes)
    tensors += (layer.addend for layer in layers if layer.addend and layer.sums_bytes)
    return list(dict.fromkeys(tensors))


def encodings_for(
    layers: Collection[FloatLayer], statistics: Mapping[Tensor, Statistics]
) -> dict[str, Encoding]:
    """By tensor. Those that a kernel adds up have steps in proportion, and are fitted as one."""
    found = {tensor: values for tensor, s in statistics.items() if (values := s.summary())}
    first = {tensor: tensor for tensor in found}
    for layer in layers:
        if layer.data in found:
            found[layer.data].readers.append(layer)
        if layer.requantizes and layer.result in found:
            found[layer.result].writer = layer
            if layer.sums_bytes and layer.addend in found:
                found[layer.addend].is_summed, first[layer.result] = True, first[layer.addend]
    groups = defaultdict(list)
    for tensor in found:
        groups[first[tensor]].append(tensor)
    return {
        tensor.label: encoding
        for group in groups.values()
        for tensor, encoding in zip(group, _fitted([found[t] for t in group]), strict=True)
    }


def _fitted(group: Sequence[_Values]) -> list[Encoding]:
    noises = [_Noise(values) for values in group]
    spreads = np.max([values.spreads for values in group], 0)
    weights = _shares(np.sqrt(sum(noise.gains for noise in noises)))
    choices = (
        [noise.least(spreads**own / weights**other) for noise in noises] for own, other in _POWERS
    )
    best = min(choices, key=lambda choice: sum(noise for noise, _ in choice))
    return [encoding for _, encoding in best]


class _Noise:
    """What rounding a tensor and its readers' weights adds to their results."""

    def __init__(self, values: _Values) -> None:
        self._values = values
        dense = [layer for layer in values.readers if not layer.is_depthwise]
        self._filters = [
            layer.weights[..., :: -(-len(layer.bias) // _KEPT_COLUMNS)] for layer in dense
        ]
        gains = sum(np.square(weights).sum((0, 1, 3)) for weights in self._filters)
        # A depthwise layer and a sum hand each channel's noise on as it is.
        is_handed_on = values.is_summed or len(dense) < max(len(values.readers), 1)
        self._unit = float(np.mean(gains)) or 1.0
        self.gains: Array = np.zeros(len(values.means)) + gains / self._unit + is_handed_on
        self._variances = values.rows.var(0)

    def least(self, profile: Array) -> tuple[float, Encoding]:
        """Of the encodings whose steps go with this profile. The noise is a share of the signal."""
        values, profile = self._values, profile.astype(np.float32)
        if values.is_scaled_by_row:
            choices = [_by_row(values, profile)]
        else:
            choices = [_by_range(values, profile, clip) for clip in _CLIPS]
        errors, encoding = min(choices, key=lambda choice: choice[0] @ self.gains)
        noise = errors @ self.gains + self._of_weights(profile)
        return float(noise / (self._variances @ self.gains or 1)), encoding

    def _of_weights(self, profile: Array) -> float:
        scales = (
            scales_of((weights * profile[:, None]).reshape(-1, weights.shape[3])) ** 2
            * weights[..., 0, 0].size
            for weights in self._filters
        )
        total = sum(squares.sum() for squares in scales)
        return float(total / 12 * (self._variances / profile**2).sum() / self._unit)


def _by_row(values: _Values, profile: Array) -> tuple[Array, Encoding]:
    """Each channel's squared error, where each row is centred and has a scale of its own."""
    rows = (values.rows - values.means) / profile
    highs, lows = rows.max(1), -rows.min(1)
    above, below = (float(np.linalg.norm(ends)) or 1.0 for ends in (highs, lows))
    zero = int(np.clip(round(LARGEST_BYTE * below / (above + below)), 8, LARGEST_BYTE - 8))
    scales = np.maximum(highs / (LARGEST_BYTE - zero), lows / zero)
    return np.square(scales).mean() / 12 * profile**2, Encoding(profile, zero, values.means)


def _by_range(values: _Values, profile: Array, clip: float) -> tuple[Array, Encoding]:
    """The same, for one fixed range."""
    activation = values.writer.activation if values.writer else ""
    above = max(float((values.highs / profile).max()), 0)
    below = 0 if activation else max(float(-(values.lows / profile).min()), 0)
    span = above + below or 1
    zero = round(LARGEST_BYTE * below / span)
    steps = profile * np.float32(clip * span / LARGEST_BYTE)
    most = _RELU6_STEP if activation == "Relu6" else np.inf  # Its kernel's saturation is its cap.
    rounded = np.rint(values.rows / steps).clip(-zero, LARGEST_BYTE - zero) * steps
    encoding = Encoding(np.minimum(_HEADROOM * steps, most), zero, values.means)
    return np.square(rounded - values.rows).mean(0), encoding


def _shares(sizes: Array) -> Array:
    """As shares of the largest. A channel that the samples leave quiet may yet be used."""
    return np.asarray(np.maximum(sizes / (sizes.max() or 1), _LEAST_SHARE))
