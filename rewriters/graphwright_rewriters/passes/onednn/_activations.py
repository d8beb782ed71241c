"""Activations that are spelled in several ops, recognised by their values.

Libraries spell GELU in a dozen ways. All are smooth functions of a few constants, so one that
agrees with a known function over many orders of magnitude is that function.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.rewriting import Facts

_erfc = np.vectorize(math.erfc)


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


_OPS: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("Add", "AddV2"), np.add),
    "Sub": np.subtract,
    "Mul": np.multiply,
    "RealDiv": np.divide,
    "Neg": np.negative,
    "Square": np.square,
    "Pow": np.power,
    "Erf": np.vectorize(math.erf),
    "Erfc": _erfc,
    "Tanh": np.tanh,
    "Sigmoid": _sigmoid,
    "Softplus": lambda x: np.logaddexp(0, x),
    "Relu6": lambda x: np.clip(x, 0, 6),
}
_MAGNITUDES = np.concatenate([np.linspace(0.01, 8, 100), np.geomspace(1e-6, 1e9, 31)])
_X = np.concatenate([-_MAGNITUDES, _MAGNITUDES])
with np.errstate(over="ignore"):
    # What each multiplies x by, under its name among `fused_ops`.
    _GATES = {
        "GeluExact": _erfc(-_X / math.sqrt(2)) / 2,
        "GeluApproximate": _sigmoid(2 * math.sqrt(2 / math.pi) * (_X + 0.044715 * _X**3)),
        "_MklSwish": _sigmoid(_X),
        "_FusedHardSwish": np.clip(_X + 3, 0, 6) / 6,
        "Mish": np.tanh(np.logaddexp(0, _X)),
    }
_ROUNDING = 4e-7


def is_elementwise(node: Node, facts: Facts) -> bool:
    """Whether it does the same in any shape, and can be evaluated here."""
    return node.op in _OPS and not node.controls and not any(map(facts.constant_shape, node.inputs))


def activation_of(nodes: Sequence[Node], data: Tensor, facts: Facts) -> str | None:
    """The function of `data` that the last of these nodes gives, if oneDNN has it."""
    values = {data: _X}
    for node in nodes:
        operands = [values[t] if t in values else facts.constant(t) for t in node.inputs]
        if any(operand is None for operand in operands):
            return None
        values[Tensor(node)] = _OPS[node.op](*operands)
    gate = values[Tensor(nodes[-1])] / _X
    alike = (name for name, known in _GATES.items() if np.all(abs(gate - known) < _ROUNDING))
    return next(alike, None)
