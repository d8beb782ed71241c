from __future__ import annotations

from typing import NamedTuple

import numpy as np

from graphwright_rewriters.graph import Node, Tensor, Use
from graphwright_rewriters.graph.traits import RESHAPE_OPS
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.passes.inference._affine import (
    FLOATS,
    STEP_OPS,
    Affine,
    AffineStep,
    read_step,
    varying_axes,
)
from graphwright_rewriters.passes.inference._linear import (
    LINEAR_OPS,
    Linear,
    is_one_group,
    keeps_last_axis,
    read_linear,
)
from graphwright_rewriters.rewriting import (
    Builder,
    DeclinedError,
    Facts,
    GraphPass,
    New,
    Rewriter,
    Value,
)
from graphwright_rewriters.rewriting.facts import CONSTANT_OR_FORWARDING, SMALL_ELEMENTS

_MOVING_OPS = (*RESHAPE_OPS, "BatchToSpaceND", "Identity")
_MAX_MOVES = 4
_BIAS_RANKS = range(2, 6)


class FoldAffine(GraphPass):
    """Fold scales, shifts and batch normalisation into the weights beside them.

    A run of `Mul`, `RealDiv`, `Add`, `Sub` and `BiasAdd` by constants, `FusedBatchNorm` in
    inference mode and `BatchNormWithGlobalNormalization`, goes into the convolution, depthwise or
    transposed convolution, matrix product or `Einsum` before it, even across the reshapes round a
    1-D or dilated convolution. That leaves the op and at most one addition. A scale with no shift
    can also go into the op after it. A run with no such op beside it becomes one `Mul` and one
    addition, and a scale of exactly 1 goes.
    After a convolution that may have groups the addition is an `AddV2`, since TensorFlow would
    fuse a `BiasAdd` into a kernel that has none.

    Results change by rounding, so only float32 and float64 are folded. The last node of a run
    keeps its name, and an op whose result changes gets a new one.

    It declines where something else reads a tensor that would change, where a scale is zero or
    not finite or does not follow the channels, where weights would overflow or underflow, and
    where joining two shifts would lose an epsilon. Shared weights are scaled once if all their
    readers scale them alike. Otherwise small ones are copied, while that
    [adds little](deployment.md#size) to the model.
    """

    name = "fold_affine"
    needs_constants_in_recipe = True
    needs_guards = True

    def apply(self, rewriter: Rewriter) -> None:
        folder = _AffineFolder(rewriter)
        for node in rewriter.visit(STEP_OPS, depth=_MAX_MOVES + 2):
            folder.visit(node)


class _Producer(NamedTuple):
    """A linear op, and the ops that only move its result on the way to a run."""

    linear: Linear
    moves: list[Node]
    keeps_channels: bool

    @property
    def nodes(self) -> list[Node]:
        return [self.linear.node, *self.moves]

    def takes_bias(self, facts: Facts) -> bool:
        """Whether the kernel can run a `BiasAdd`, which a loader fuses with it regardless."""
        node = self.linear.node
        if not self.keeps_channels and any(move.op == "Squeeze" for move in self.moves):
            return False
        return node.op != "Conv2D" or is_one_group(node, facts.shape)

    def scale_at_op(self, scale: Array) -> Array | None:
        """A scale of the moved result as one of the op's own, if its weights can take it."""
        if self.moves:
            if varying_axes(scale) not in ([], [-1] * self.keeps_channels):
                return None
            scale = scale.reshape(-1)
        return None if self.linear.output.multiplier(scale) is None else scale


class _Run(NamedTuple):
    steps: list[AffineStep]
    affine: Affine

    @property
    def data(self) -> Tensor:
        return self.steps[0].data

    @property
    def last(self) -> Node:
        return self.steps[-1].node

    @property
    def dtype(self) -> int:
        return (self.last.output_dtypes or [0])[0]

    @property
    def scales(self) -> bool:
        return self.affine.scales


class _AffineFolder:
    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter, self._facts = rewriter, rewriter.facts
        self._promised: dict[Tensor, tuple[Array, Tensor]] = {}
        """For shared weights, the scale that all their readers apply, and the result."""
        self._examined: set[Node] = set()
        self._inside_runs: set[Node] = set()

    def visit(self, node: Node) -> None:
        if node in self._inside_runs:
            self._inside_runs.remove(node)
        elif not self._is_isolated(node) and (first := self._step(node)):
            producer = self._producer(first)
            run = self._run_from(first, producer)
            self._inside_runs.update(step.node for step in run.steps[1:])
            if not self._fold_into_weights(run, producer):
                self._collapse(run, producer)

    # Finding runs

    def _is_isolated(self, node: Node) -> bool:
        """Whether a glance shows that a step can join nothing, so that no shape is needed."""
        if not _may_be_step(node):
            return True
        if any(_may_be_step(user) for user, _ in node.uses):
            return False
        if node.op == "BiasAdd":
            return True
        if any(source.op in LINEAR_OPS or source.op in _MOVING_OPS for source, _ in node.inputs):
            return False
        if node.op not in ("Mul", "RealDiv"):
            return True
        scales = (self._facts.constant(tensor) for tensor in node.inputs)
        may_be_one = any(scale is not None and 1 in scale.flat[:1] for scale in scales)
        return not may_be_one and not any(user.op in LINEAR_OPS for user, _ in node.uses)

    def _step(self, node: Node) -> AffineStep | None:
        if not _may_be_step(node):
            return None
        try:
            return read_step(node, self._facts)
        except DeclinedError as error:
            self._rewriter.declined(node, str(error))
            return None

    def _producer(self, first: AffineStep) -> _Producer | None:
        facts, node = self._facts, first.data.node
        moves: list[Node] = []
        while node.op in _MOVING_OPS and len(moves) < _MAX_MOVES and facts.is_plain(node):
            moves.insert(0, node)
            node = node.inputs[0].node
        linear = read_linear(node, facts)
        if linear is None:
            return None
        producer = _Producer(linear, moves, all(map(self._keeps_last_axis, moves)))
        if not all(node.has_single_use for node in producer.nodes):
            refusal = "something else needs the result of the op before it"
        elif any(node.device != first.node.device for node in producer.nodes):
            refusal = "the op before it is on another device"
        elif producer.scale_at_op(first.affine.scale) is None:
            refusal = "its scale does not vary along the channels of the weights alone"
        else:
            return producer
        if first.affine.scales:
            self._rewriter.declined(first.node, refusal)
        return None

    def _keeps_last_axis(self, move: Node) -> bool:
        before, after = self._facts.shape(move.inputs[0]), self._facts.shape(Tensor(move))
        if not before or not after or before[-1] is None or before[-1] != after[-1]:
            return False
        return move.op != "BatchToSpaceND" or keeps_last_axis(move, self._facts)

    def _run_from(self, first: AffineStep, producer: _Producer | None) -> _Run:
        steps, affine = [first], first.affine
        while (use := self._only_use(steps[-1].node)) and (step := self._step(use.node)):
            if producer and producer.scale_at_op(step.affine.scale) is None:
                break
            try:
                affine = affine.then(step.affine, (step.node.output_dtypes or [0])[0])
            except DeclinedError as error:
                self._rewriter.declined(step.node, str(error))
                break
            steps.append(step)
        return _Run(steps, affine)

    def _is_common(self, linear: Linear, scale: Array) -> bool:
        """Whether all the readers of the weights scale them alike, as a model's signatures do."""
        weights = linear.weights
        if weights.node in self._examined or self._facts.is_sole_reader(weights):
            return False
        self._examined.add(weights.node)
        if weights.node.op != "Const" or self._facts.is_ordered(weights.node):
            return False
        readers = [user for user, _ in weights.uses]
        if weights.node.control_users or weights.node in weights.node.scope.pinned:
            return False
        for node in readers:
            use = self._only_use(node)
            for _ in range(_MAX_MOVES):
                use = self._only_use(use.node) if use and use.node.op in _MOVING_OPS else use
            first = use and self._step(use.node)
            producer = first and self._producer(first)
            if not first or not producer or producer.linear != linear._replace(node=node):
                return False
            run = self._run_from(first, producer)
            theirs = producer.scale_at_op(run.affine.scale)
            if theirs is None or not np.array_equal(theirs, scale):
                return False
        return True

    def _only_use(self, node: Node) -> Use | None:
        if not node.has_single_use:
            return None
        (use,) = node.uses
        return use if use.node.device == node.device else None

    # Rewriting them

    def _fold_into_weights(self, run: _Run, producer: _Producer | None) -> bool:
        if not run.scales:
            return False
        try:
            if producer and (scale := producer.scale_at_op(run.affine.scale)) is not None:
                self._fold_into_producer(run, producer, scale)
            elif run.affine.shift is None and (consumer := self._consumer(run)):
                self._fold_into_consumer(run, consumer)
            else:
                return False
        except DeclinedError as error:
            self._rewriter.declined(run.last, str(error))
            return False
        self._rewriter.changed("scales and shifts folded into weights", len(run.steps))
        return True

    def _consumer(self, run: _Run) -> Linear | None:
        use = self._only_use(run.last)
        linear = use and read_linear(use.node, self._facts)
        # The op would read a variable later than the scale did.
        if not use or not linear or self._facts.may_change(run.data):
            return None
        return linear if linear.data_slot == use.slot else None

    def _fold_into_producer(self, run: _Run, producer: _Producer, scale: Array) -> None:
        linear = producer.linear
        scaled = linear.on(linear.data, self._weights_for(linear, scale), role="scaled")
        result = Builder.replay(scaled, producer.moves, "scaled")
        if run.affine.shift is not None:
            result = _shifted(result, run, self._bias_length(run, producer))
        self._rewriter.replace(run.last, result)

    def _weights_for(self, linear: Linear, scale: Array) -> Value:
        promised, weights = self._promised.get(linear.weights, (None, None))
        if weights and promised is not None and np.array_equal(promised, scale):
            return weights
        is_common = self._is_common(linear, scale)
        new = linear.scaled_weights(linear.output, scale, self._facts, replaces_all=is_common)
        if not is_common:
            return new
        shared = Tensor(self._rewriter.add(linear.node.scope, new))
        self._promised[linear.weights] = scale, shared
        return shared

    def _fold_into_consumer(self, run: _Run, linear: Linear) -> None:
        weights = linear.scaled_weights(linear.input, run.affine.scale, self._facts)
        self._rewriter.replace(linear.node, linear.on(run.data, weights))

    def _collapse(self, run: _Run, producer: _Producer | None) -> None:
        shift, last = run.affine.shift, run.last
        is_shorter = run.scales + (shift is not None) < len(run.steps)
        # Runtimes fuse a `BiasAdd` with the op before it, and do not fuse other additions.
        is_bias = shift is not None and varying_axes(shift) == [-1] and not run.scales
        if not is_shorter and not (producer and is_bias and last.op != "BiasAdd"):
            return
        channels = self._bias_length(run, producer)
        if not is_shorter and not channels:
            return
        result: Value = run.data
        if run.scales:
            scale = _constant(run, "scale", run.affine.scale)
            result = Builder(last).op("Mul", result, scale, role="scaled")
        elif shift is None and self._facts.may_change(run.data):
            return  # An `Identity` would share the variable's buffer, where this makes a copy.
        self._rewriter.replace(last, result if shift is None else _shifted(result, run, channels))
        self._rewriter.changed("scales and shifts joined", len(run.steps))

    def _bias_length(self, run: _Run, producer: _Producer | None) -> int | None:
        """The length of the last axis, if the run's shift can be a `BiasAdd` along it."""
        if run.affine.shift is None or (producer and not producer.takes_bias(self._facts)):
            return None
        shape = self._facts.shape(run.data)
        channels = shape[-1] if shape and len(shape) in _BIAS_RANKS else None
        return channels if channels and channels <= SMALL_ELEMENTS else None


def _may_be_step(node: Node) -> bool:
    return node.op in STEP_OPS and any(
        source.op in CONSTANT_OR_FORWARDING for source, _ in node.inputs
    )


def _shifted(data: Value, run: _Run, channels: int | None) -> New:
    op, shift = "AddV2", run.affine.shift
    assert shift is not None
    if channels and varying_axes(shift) in ([], [-1]):
        op, shift = "BiasAdd", np.full(channels, shift.reshape(-1))
    return Builder(run.last).op(op, data, _constant(run, "shift", shift))


def _constant(run: _Run, role: str, value: Array) -> New:
    return Builder(run.last).constant(np.asarray(value, FLOATS[run.dtype]), run.dtype, role)
