"""What the tensors around a batch normalisation are, in terms of its input and its gradient.

The input is `MEAN + CENTRED`, and `GRADIENT` is that of the output. A mean over the batch of a
polynomial in those is one of a few more atoms. So however a library spells the arithmetic, the
output and each of its gradients come out as one polynomial.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_FLOAT

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.tensors import Shape
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.passes.training._polynomials import (
    ARITHMETIC,
    MAX_TERMS,
    Polynomial,
    atom,
    number,
)
from graphwright_rewriters.rewriting import Facts

CENTRED, GRADIENT = atom("centred"), atom("gradient")
MEAN, VARIANCE = atom("mean"), atom("variance")
SCALE = atom("scale")
"""1 / sqrt(variance + epsilon)"""
MEAN_GRADIENT, COVARIANCE = atom("mean gradient"), atom("covariance")
ROUNDING = 1e-6
"""How far the factors in a formula may be off, such as a float32 for 1 / count."""

_OPEN_SIZES = atom("the product of the sizes that are not known")
_MEANS = {
    number(1): number(1),
    CENTRED: Polynomial(),
    CENTRED * CENTRED: VARIANCE,
    GRADIENT: MEAN_GRADIENT,
    CENTRED * GRADIENT: COVARIANCE,
}
# Each stands for a size that is not known, so that NumPy can do the arithmetic on shapes.
_PRIMES = (1009, 1013, 1019, 1021, 1031, 1033, 1039, 1049)
_MAX_DEPTH = 64
_TRUE = "true everywhere"
_COPY_OPS = ("Identity", "StopGradient")
_RESHAPE_OPS = ("Reshape", "Squeeze", "BroadcastTo", "Tile")


class Symbolic(NamedTuple):
    """A tensor of floats. It has the input's shape, or varies along the channels at most."""

    formula: Polynomial
    shape: tuple[int, ...]


class Statistics:
    """Symbolic evaluation, for one input of known rank and channels, and any one gradient."""

    def __init__(self, x: Tensor, facts: Facts, gradient: Tensor | None = None) -> None:
        self._facts, given = facts, facts.shape(x) or ()
        primes = (p for p in _PRIMES if all(size % p for size in given if size))
        self.shape = tuple(size or next(primes) for size in given)
        self._open = [ours for ours, size in zip(self.shape, given, strict=True) if not size]
        self.count = self._size(math.prod(self.shape[:-1]))
        """How many values each channel has."""
        self.epsilon: float | None = None
        self.opened: dict[Node, None] = {}
        """The nodes whose arithmetic the formulas so far stand for."""
        self._known: dict[Tensor, Any] = {x: Symbolic(MEAN + CENTRED, self.shape)}
        if gradient:
            self._known[gradient] = Symbolic(GRADIENT, self.shape)

    def of(self, tensor: Tensor) -> Symbolic | None:
        found = self._value(tensor, 0)
        return found if isinstance(found, Symbolic) else None

    def _value(self, tensor: Tensor, depth: int) -> Any:
        """A `Symbolic`, an array of integers, `_TRUE` or None."""
        if tensor not in self._known:
            found = self._derived(tensor, depth) if depth < _MAX_DEPTH else None
            if found is not None and tensor.node.inputs:
                self.opened[tensor.node] = None
            self._known[tensor] = self._leaf(tensor) if found is None else found
        return self._known[tensor]

    def _leaf(self, tensor: Tensor) -> Symbolic | None:
        shape = self._facts.shape(tensor)
        if shape is None or not self._is_per_channel(shape):
            return None
        return Symbolic(atom(tensor), tuple(size or 1 for size in shape))

    def _derived(self, tensor: Tensor, depth: int) -> Any:
        node = tensor.node
        if not self._facts.is_plain(node) or node.op not in _KNOWN_OPS:
            return None
        if node.op == "Const":
            return self._constant(tensor)
        if node.op == "Shape" and None not in (
            static := self._facts.shape(node.inputs[0]) or [None]
        ):
            return np.array(static)
        operands = []
        for source in node.inputs:
            operands.append(self._value(source, depth + 1))
            if operands[-1] is None:
                return None
        try:
            if all(isinstance(operand, np.ndarray) for operand in operands):
                return self._of_integers(tensor, operands)
            found = self._of_floats(node, operands)
        except (ValueError, IndexError, TypeError):  # The node is not well formed.
            return None
        if not isinstance(found, Symbolic):
            return found
        fits = found.shape == self.shape or self._is_per_channel(found.shape)
        is_ours = node.op in _RESHAPE_OPS or any(isinstance(a, str) for a in found.formula.atoms())
        is_plain = is_ours or found.formula.as_number() is not None or node.op in _COPY_OPS
        return found if fits and is_plain and len(found.formula.terms) <= MAX_TERMS else None

    def _constant(self, tensor: Tensor) -> Any:
        value = self._facts.constant(tensor)
        if value is None or value.dtype.kind not in "if":
            return None
        if value.dtype.kind == "i":
            return None if any(map(self._is_open, value.flat)) else value.astype(np.int64)
        is_even = value.size and np.isfinite(first := value.flat[0]) and (value == first).all()
        if is_even and self._is_per_channel(value.shape):
            self.opened[tensor.node] = None
            return Symbolic(number(float(first)), value.shape)
        return None

    def _of_integers(self, tensor: Tensor, operands: list[Array]) -> Any:
        node = tensor.node
        if node.op == "Cast" and node.attr("DstT") == DT_FLOAT and not operands[0].ndim:
            return Symbolic(self._size(int(operands[0])), ())
        if node.op == "BroadcastGradientArgs":
            return _broadcast_axes(*operands)[tensor.port]
        if node.op in ("AddV2", "FloorMod", "Maximum", "Range", "Fill"):
            if any(self._is_open(n) for operand in operands for n in operand.flat):
                return None
        elif node.op == "FloorDiv" and (not operands[1].all() or np.mod(*operands).any()):
            return None
        is_short = node.op not in ("Range", "Fill") or max(abs(a).max() for a in operands) <= 8
        compute = _ON_INTEGERS.get(node.op) if is_short else None
        return np.asarray(compute(*operands)) if compute else None

    def _of_floats(self, node: Node, operands: list[Any]) -> Any:
        op, first = node.op, operands[0]
        if op in ("SelectV2", "Select"):
            return (
                operands[1] if first is _TRUE and operands[1].shape == operands[2].shape else None
            )
        if not isinstance(first, Symbolic):
            return None
        if op in _COPY_OPS:
            return first
        if op == "Shape":
            return np.array(first.shape)
        if op in _RESHAPE_OPS:
            return self._reshaped(node, first, operands[1:])
        if op in ("Sum", "Mean"):
            return self._reduced(node, first, operands[1])
        if not all(isinstance(operand, Symbolic) for operand in operands):
            return None
        formulas = [operand.formula for operand in operands]
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        if op in ("Maximum", "GreaterEqual"):
            if formulas[1] or not formulas[0].is_close(VARIANCE, ROUNDING):
                return None
            return Symbolic(VARIANCE, shape) if op == "Maximum" else _TRUE
        if op in ("Sqrt", "Rsqrt"):
            return (
                Symbolic(SCALE ** (1 if op == "Rsqrt" else -1), shape)
                if self._is_variance_plus_epsilon(formulas[0])
                else None
            )
        if op == "AddN":
            return Symbolic(sum(formulas, Polynomial()), shape)
        found = ARITHMETIC[op](*formulas) if op in ARITHMETIC else None
        is_flat = found is not None and not any(isinstance(a, Polynomial) for a in found.atoms())
        return Symbolic(found, shape) if found is not None and is_flat else None

    def _is_variance_plus_epsilon(self, formula: Polynomial) -> bool:
        epsilon = formula.terms.get(frozenset(), 0)
        if epsilon <= 0 or self.epsilon not in (None, epsilon):
            return False
        if is_alike := (formula - number(epsilon)).is_close(VARIANCE, ROUNDING):
            self.epsilon = epsilon
        return is_alike

    def _reshaped(self, node: Node, value: Symbolic, sizes: Sequence[Array]) -> Symbolic | None:
        if node.op == "Squeeze":
            axes = tuple(node.attr("squeeze_dims", ())) or None
            shape = np.squeeze(np.broadcast_to(0, value.shape), axes).shape
        elif node.op == "Tile":
            shape = tuple(int(a * b) for a, b in zip(value.shape, sizes[0], strict=True))
        else:
            shape = tuple(map(int, sizes[0]))
        if node.op in ("BroadcastTo", "Tile"):
            fits = np.broadcast_shapes(value.shape, shape) == shape
        else:
            fits = math.prod(shape) == math.prod(value.shape)
        return Symbolic(value.formula, shape) if fits else None

    def _reduced(self, node: Node, value: Symbolic, given: Array) -> Symbolic | None:
        sizes = value.shape
        axes = {range(len(sizes))[axis] for axis in given.flat}
        kept = (1 if axis in axes else size for axis, size in enumerate(sizes))
        dropped = (size for axis, size in enumerate(sizes) if axis not in axes)
        shape = tuple(kept if node.attr("keep_dims") else dropped)
        if math.prod(shape) == math.prod(sizes):
            return Symbolic(value.formula, shape)
        is_over_batch = all(axis in axes or size == 1 for axis, size in enumerate(sizes[:-1]))
        if sizes != self.shape or not is_over_batch or math.prod(shape) != sizes[-1]:
            return None
        terms = value.formula.by(lambda found: found in ("centred", "gradient"))
        if not terms.keys() <= _MEANS.keys():
            return None
        mean = sum((_MEANS[term] * factor for term, factor in terms.items()), Polynomial())
        return Symbolic(mean * self.count if node.op == "Sum" else mean, shape)

    def _size(self, size: int) -> Polynomial:
        together = math.prod(self._open)
        if not self._is_open(size):
            return number(size)
        # One that has only some of the open sizes in it is equal to no other formula.
        return atom(size) if size % together else number(size // together) * _OPEN_SIZES

    def _is_open(self, size: int) -> bool:
        return bool(size) and any(int(size) % prime == 0 for prime in self._open)

    def _is_per_channel(self, shape: Shape) -> bool:
        is_flat = len(shape) <= len(self.shape) and all(size == 1 for size in shape[:-1])
        return is_flat and shape[-1:] in ((), (1,), self.shape[-1:])


def _broadcast_axes(first: Array, second: Array) -> list[Array]:
    """For each of two shapes, the axes along which it is broadcast."""
    both = np.broadcast_shapes(tuple(first), tuple(second))
    padded = (np.append([1] * (len(both) - len(sizes)), sizes) for sizes in (first, second))
    return [np.flatnonzero((sizes == 1) & (list(first) != list(second))) for sizes in padded]


def _stitched(*operands: Array) -> Array:
    half = len(operands) // 2
    places, values = (np.hstack(part) for part in (operands[:half], operands[half:]))
    by_place = dict(zip(places, values, strict=True))
    return np.array([by_place.get(place, 0) for place in range(len(by_place))])


_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "AddV2": np.add,
    "FloorMod": np.mod,
    "FloorDiv": np.floor_divide,
    "Maximum": np.maximum,
    "GatherV2": lambda values, places, axis: np.take(values, places, int(axis)),
    "Prod": lambda values, axes: np.prod(values, tuple(axes.flat)),
    "Range": lambda *limits: np.array(range(*map(int, limits))),
    "Fill": lambda shape, value: np.full(shape, value),
    "DynamicStitch": _stitched,
}
_KNOWN_OPS = frozenset({*ARITHMETIC, *_ON_INTEGERS, *_COPY_OPS, *_RESHAPE_OPS}) | {
    *("Const", "Shape", "Cast", "BroadcastGradientArgs", "Sum", "Mean", "AddN"),
    *("GreaterEqual", "Select", "SelectV2"),
}
