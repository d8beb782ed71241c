"""Finding a batch normalisation in training, and its gradients, from its input."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.tensors import merge_shapes
from graphwright_rewriters.graph.walk import reach
from graphwright_rewriters.passes.training._batch_statistics import (
    CENTRED,
    COVARIANCE,
    GRADIENT,
    MEAN,
    MEAN_GRADIENT,
    ROUNDING,
    SCALE,
    VARIANCE,
    Statistics,
    Symbolic,
)
from graphwright_rewriters.passes.training._polynomials import Polynomial, atom, number
from graphwright_rewriters.rewriting import Declined, Facts, GraphView, op

Found = dict[Tensor, Symbolic]

_UNBROADCAST = op("Reshape", op("Sum", "gradient", "axes"), ...)


@dataclass
class BatchNorm:
    """The tensors of one batch normalisation, forward and backward."""

    x: Tensor
    y: Tensor
    gamma: Tensor | None
    beta: Tensor | None
    epsilon: float
    means: Found
    variances: Found
    gradient: Tensor | None = None
    x_gradients: dict[Tensor, list[Tensor]] = field(default_factory=dict)
    """Each tensor that is the gradient of x, or a sum with those parts of it among others."""
    gamma_gradients: Found = field(default_factory=dict)
    beta_gradients: Found = field(default_factory=dict)


def batch_norms_of(x: Tensor, facts: Facts) -> Iterator[tuple[Node, BatchNorm | Declined]]:
    """Each normalisation of a tensor, by the node that gives its output."""
    statistics = Statistics(x, facts)

    def is_output(value: Symbolic) -> bool:
        return value.shape == statistics.shape and _weights(value.formula) is not None

    forward = _following(x, statistics, is_output)
    for y, value in forward.items():
        weights = _weights(value.formula) if is_output(value) else None
        if weights and statistics.epsilon:
            moments = (_equal_to(moment, forward, statistics) for moment in (MEAN, VARIANCE))
            means, variances = moments
            norm = BatchNorm(x, y, *weights, statistics.epsilon, means, variances)
            yield y.node, _completed(norm, forward, facts)


def _completed(norm: BatchNorm, forward: Found, facts: Facts) -> BatchNorm | Declined:
    weights = (weight.node for weight in (norm.gamma, norm.beta) if weight)
    x = norm.x.node
    if x in reach(weights, lambda node: (n for n in node.predecessors() if n.rank >= x.rank)):
        return Declined("its scale or its offset depends on the batch")
    for gradient in _gradients(norm, forward, facts):
        statistics = Statistics(norm.x, facts, gradient)
        if _add_gradients(norm, gradient, statistics):
            opened = statistics.opened
            if any(source not in opened for node in opened for source in node.controls):
                return Declined("part of it waits for something else")
            return norm
    return Declined("its usual gradient is not beside it")


def _gradients(norm: BatchNorm, forward: Found, facts: Facts) -> list[Tensor]:
    """What may be the output's gradient: any like tensor that is scaled as the input is."""
    of_scale = {"scale", norm.gamma}
    scales = (t for t, value in forward.items() if value.formula.atoms() <= of_scale)
    products = [user for t in scales for user, _ in t.uses if user.op in ("Mul", "RealDiv")]
    factors = {tensor: None for node in products for tensor in node.inputs}
    found = [t for t in factors if t not in forward or t.node.rank >= norm.y.node.rank]
    # Where sizes are not known, a gradient is summed over axes that turn out to be none.
    for node, _ in found:
        match = GraphView(facts).find(_UNBROADCAST, node)
        if match and match.axes.node.op == "BroadcastGradientArgs":
            found.append(match.gradient)
    shape = facts.shape(norm.x) or ()
    return [t for t in found if merge_shapes(facts.shape(t), shape) is not None]


def _add_gradients(norm: BatchNorm, gradient: Tensor, statistics: Statistics) -> bool:
    gain = SCALE * (atom(norm.gamma) if norm.gamma else number(1))
    of_x = gain * (GRADIENT - MEAN_GRADIENT - CENTRED * SCALE * SCALE * COVARIANCE)
    of_gamma = statistics.count * SCALE * COVARIANCE

    def is_result(value: Symbolic) -> bool:
        return any(value.formula.is_close(result, ROUNDING) for result in (of_x, of_gamma))

    statistics.of(norm.y)
    backward = _following(gradient, statistics, is_result)
    norm.x_gradients = {t: [] for t, v in backward.items() if v.formula.is_close(of_x, ROUNDING)}
    # Where x has other readers too, their gradients are in the same sum.
    parts = {t: v.formula for t, v in backward.items() if v.shape == statistics.shape}
    for total in {user: None for t in parts for user, _ in t.uses if user.op == "AddN"}:
        own = [t for t in total.inputs if parts.get(t, GRADIENT) != GRADIENT]
        if sum((parts[t] for t in own), Polynomial()).is_close(of_x, ROUNDING):
            norm.x_gradients[Tensor(total)] = own
    norm.gradient = gradient
    norm.gamma_gradients = _equal_to(of_gamma, backward, statistics)
    norm.beta_gradients = _equal_to(statistics.count * MEAN_GRADIENT, backward, statistics)
    # Where x is the model's input, its gradient may be gone.
    return bool(norm.x_gradients or (norm.gamma_gradients and not _varies(backward, statistics)))


def _varies(backward: Found, statistics: Statistics) -> bool:
    """Whether a gradient of x is worked out in some other way."""
    full = (value.formula for value in backward.values() if value.shape == statistics.shape)
    return any("scale" in formula.atoms() for formula in full)


def _following(start: Tensor, statistics: Statistics, is_end: Callable[[Symbolic], bool]) -> Found:
    """The tensors that have a formula and are made from this one, as far as the ends."""
    found, pending = Found(), [start]
    for tensor in pending:
        if tensor not in found and (value := statistics.of(tensor)):
            if not any(isinstance(part, str) for part in value.formula.atoms()) and value.formula:
                continue
            found[tensor] = value
            pending += () if is_end(value) else (Tensor(user) for user, _ in tensor.uses)
    return found


def _equal_to(formula: Polynomial, found: Found, statistics: Statistics) -> Found:
    return {
        tensor: value
        for tensor, value in found.items()
        if value.shape != statistics.shape
        and value.shape[-1:] == statistics.shape[-1:]
        and value.formula.is_close(formula, ROUNDING)
    }


def _weights(formula: Polynomial) -> tuple[Tensor | None, Tensor | None] | None:
    """The two tensors, if any, of `gamma * scale * centred + beta`."""
    tensors = [None, *(found for found in formula.atoms() if isinstance(found, Tensor))]
    if len(tensors) > 3 or "scale" not in formula.atoms():
        return None
    for gamma in tensors:
        scaled = SCALE * CENTRED * (atom(gamma) if gamma else number(1))
        for beta in tensors:
            if formula.is_close(scaled + (atom(beta) if beta else Polynomial()), ROUNDING):
                return gamma, beta
    return None
