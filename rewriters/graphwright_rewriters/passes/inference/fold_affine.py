from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from graphwright_rewriters.graph import Graph, Node, Tensor, Use, edits
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.passes._facts import (
    RESHAPE_OPS,
    SMALL_ELEMENTS,
    Facts,
    op_attributes,
    replace,
)
from graphwright_rewriters.passes.base import GraphPass, Log
from graphwright_rewriters.passes.inference._affine import (
    FLOATS,
    STEP_OPS,
    Affine,
    Step,
    UnsafeError,
    read_step,
    varying_axes,
)
from graphwright_rewriters.passes.inference._linear import (
    LINEAR_OPS,
    Linear,
    is_one_group,
    read_linear,
)

_MOVERS = (*RESHAPE_OPS, "BatchToSpaceND", "Identity")
_MAX_MOVERS = 4
_BIAS_RANKS = range(2, 6)


@dataclass(frozen=True)
class FoldAffine(GraphPass):
    """Fold scales, shifts and batch normalisation into the weights beside them.

    A run of `Mul`, `RealDiv`, `Add`, `Sub` and `BiasAdd` by constants, and `FusedBatchNorm` in
    inference mode, goes into the convolution, depthwise or transposed convolution, matrix product
    or `Einsum` before it, even across the reshapes round a 1-D or dilated convolution. That leaves
    the op and at most one addition. A scale with no shift can also go into the op after it. A run
    with no such op beside it becomes one `Mul` and one addition, and a scale of exactly 1 goes.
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
    keeps_shapes = True

    def run(self, graph: Graph, log: Log) -> None:
        # Overflow and division by zero are found by looking at the results.
        with np.errstate(all="ignore"):
            for facts in Facts.of_scopes(graph):
                _Folder(facts, log).fold_scope()


class _Producer(NamedTuple):
    """A linear op, and the ops that only move its result on the way to a run."""

    linear: Linear
    movers: list[Node]
    keeps_channels: bool

    @property
    def nodes(self) -> list[Node]:
        return [self.linear.node, *self.movers]

    def takes_bias(self, facts: Facts) -> bool:
        """Whether the kernel can run a `BiasAdd`, which a loader fuses with it regardless."""
        node = self.linear.node
        if not self.keeps_channels and any(mover.op == "Squeeze" for mover in self.movers):
            return False
        return node.op != "Conv2D" or is_one_group(node, facts.shape)

    def scale_at_op(self, scale: Array) -> Array | None:
        """A scale of the moved result as one of the op's own, if its weights can take it."""
        if self.movers:
            if varying_axes(scale) not in ([], [-1] * self.keeps_channels):
                return None
            scale = scale.reshape(-1)
        return None if self.linear.output.multiplier(scale) is None else scale


class _Run(NamedTuple):
    steps: list[Step]
    affine: Affine

    @property
    def data(self) -> Tensor:
        return self.steps[0].data

    @property
    def last(self) -> Node:
        return self.steps[-1].node

    @property
    def dtype(self) -> int:
        return Tensor(self.last).dtype or 0

    @property
    def scales(self) -> bool:
        return self.affine.scales


class _Folder:
    def __init__(self, facts: Facts, log: Log) -> None:
        self._facts = facts
        self._scope = facts.scope
        self._log = log
        self._refusals: dict[Node, str] = {}
        self._promised: dict[Tensor, tuple[Array, Tensor]] = {}
        """For shared weights, the scale that all their readers apply, and the result."""
        self._examined: set[Node] = set()

    def fold_scope(self) -> None:
        done: set[Node] = set()
        for node in self._facts.order:
            if node.op not in STEP_OPS or node in done or self._is_isolated(node):
                continue
            if first := self._step(node):
                producer = self._producer(first)
                run = self._run_from(first, producer)
                done.update(step.node for step in run.steps)
                if not self._fold_into_weights(run, producer):
                    self._collapse(run, producer)
        for node, reason in self._refusals.items():
            self._log.declined(node, reason)

    # Finding runs

    def _is_isolated(self, node: Node) -> bool:
        """Whether a glance shows that a step can join nothing, so that no shape is needed."""
        users = {user.op for user, _ in node.uses}
        if not STEP_OPS.isdisjoint(users):
            return False
        if node.op == "BiasAdd":
            return True
        if any(source.op in LINEAR_OPS or source.op in _MOVERS for source, _ in node.inputs):
            return False
        if node.op not in ("Mul", "RealDiv"):
            return True
        scales = (self._facts.constant(tensor) for tensor in node.inputs)
        may_be_one = any(scale is not None and 1 in scale.flat[:1] for scale in scales)
        return LINEAR_OPS.isdisjoint(users) and not may_be_one

    def _step(self, node: Node) -> Step | None:
        try:
            return read_step(node, self._facts)
        except UnsafeError as error:
            self._refusals[node] = str(error)
            return None

    def _producer(self, first: Step) -> _Producer | None:
        facts, node = self._facts, first.data.node
        movers: list[Node] = []
        while node.op in _MOVERS and len(movers) < _MAX_MOVERS and facts.is_plain(node):
            movers.insert(0, node)
            node = node.inputs[0].node
        linear = read_linear(node, facts)
        if linear is None:
            return None
        producer = _Producer(linear, movers, all(map(self._keeps_last_axis, movers)))
        if not all(map(facts.is_private, producer.nodes)):
            refusal = "something else needs the result of the op before it"
        elif any(node.device != first.node.device for node in producer.nodes):
            refusal = "the op before it is on another device"
        elif producer.scale_at_op(first.affine.scale) is None:
            refusal = "its scale does not vary along the channels of the weights alone"
        else:
            return producer
        if first.affine.scales:
            self._refusals[first.node] = refusal
        return None

    def _keeps_last_axis(self, mover: Node) -> bool:
        before, after = self._facts.shape(mover.inputs[0]), self._facts.shape(Tensor(mover))
        if not before or not after or before[-1] is None or before[-1] != after[-1]:
            return False
        if mover.op != "BatchToSpaceND":
            return True
        block = self._facts.constant(mover.inputs[1])
        return block is not None and block.size + 1 < len(before)

    def _run_from(self, first: Step, producer: _Producer | None) -> _Run:
        steps, affine = [first], first.affine
        while (use := self._only_use(steps[-1].node)) and (step := self._step(use.node)):
            if producer and producer.scale_at_op(step.affine.scale) is None:
                break
            try:
                affine = affine.then(step.affine, Tensor(step.node).dtype or 0)
            except UnsafeError as error:
                self._refusals[step.node] = str(error)
                break
            steps.append(step)
        return _Run(steps, affine)

    def _is_common(self, linear: Linear, scale: Array) -> bool:
        """Whether all the readers of the weights scale them alike, as a model's signatures do."""
        weights = linear.weights
        if weights.node in self._examined or self._facts.is_sole_reader(weights):
            return False
        self._examined.add(weights.node)
        if weights.node.op != "Const" or self._facts.waits([weights]):
            return False
        readers = [user for user, _ in weights.uses]
        if weights.node.control_users or weights.node in self._scope.pinned:
            return False
        for node in readers:
            use = self._only_use(node)
            for _ in range(_MAX_MOVERS):
                use = self._only_use(use.node) if use and use.node.op in _MOVERS else use
            first = use and self._step(use.node)
            producer = first and self._producer(first)
            if not first or not producer or producer.linear != linear._replace(node=node):
                return False
            run = self._run_from(first, producer)
            theirs = producer.scale_at_op(run.affine.scale)
            if self._waits(run) or theirs is None or not np.array_equal(theirs, scale):
                return False
        return True

    def _only_use(self, node: Node) -> Use | None:
        if not self._facts.is_private(node):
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
        except UnsafeError as error:
            self._refusals[run.last] = str(error)
            return False
        self._log.changed("scales and shifts folded into weights", len(run.steps))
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
        promised, weights = self._promised.get(linear.weights, (None, None))
        if weights is None or promised is None or not np.array_equal(promised, scale):
            is_common = self._is_common(linear, scale)
            value = linear.scaled_weights(linear.output, scale, self._facts, replaces_all=is_common)
            weights = self._new_weights(linear, value, run.dtype, self._waits(run))
            if is_common:
                self._promised[linear.weights] = scale, weights
        waits, channels = self._waits(run), self._bias_length(run, producer)
        inputs = list(linear.node.inputs)
        inputs[linear.weight_slot] = weights
        result = None
        for node in producer.nodes:
            if result:
                inputs = [result, *node.inputs[1:]]
            if node is producer.nodes[-1] and run.affine.shift is None:
                replace(run.last, node.op, inputs, op_attributes(node), node.controls)
            else:
                result = Tensor(self._scope.copy(node, f"{node.name}/scaled"))
                self._scope.set_inputs(result.node, inputs)
        if result and run.affine.shift is not None:
            self._become_shift(run, result, run.affine.shift, channels, waits)
        self._scope.remove([*(step.node for step in run.steps[:-1]), *producer.nodes])

    def _fold_into_consumer(self, run: _Run, linear: Linear) -> None:
        weights = linear.scaled_weights(linear.input, run.affine.scale, self._facts)
        scaled = self._new_weights(linear, weights, run.dtype, self._waits(run))
        self._scope.set_input(Use(linear.node, linear.weight_slot), scaled)
        self._scope.set_input(Use(linear.node, linear.data_slot), run.data)
        self._scope.remove(step.node for step in run.steps)

    def _collapse(self, run: _Run, producer: _Producer | None) -> None:
        shift, last = run.affine.shift, run.last
        channels = self._bias_length(run, producer)
        if run.scales + (shift is not None) >= len(run.steps):
            # Runtimes fuse a `BiasAdd` with the op before it, and do not fuse other additions.
            is_bias = shift is not None and varying_axes(shift) == [-1] and not run.scales
            if not (producer and is_bias and last.op != "BiasAdd" and channels):
                return
        waits = self._waits(run)
        result, attributes = run.data, {"T": AttrValue(type=run.dtype)}
        if not run.scales and shift is None:
            if self._facts.may_change(result):
                return  # An `Identity` would share the variable's buffer, where this makes a copy.
            replace(last, "Identity", [result], attributes, waits)
        elif run.scales:
            inputs = [result, self._constant(run, "scale", run.affine.scale, waits)]
            if shift is None:
                replace(last, "Mul", inputs, attributes)
            else:
                name = f"{last.name}/scaled"
                result = Tensor(
                    self._scope.add("Mul", name, inputs, attributes, device=last.device)
                )
        if shift is not None:
            self._become_shift(run, result, shift, channels, waits)
        self._scope.remove(step.node for step in run.steps[:-1])
        self._log.changed("scales and shifts joined", len(run.steps))

    def _become_shift(
        self, run: _Run, data: Tensor, shift: Array, channels: int | None, waits: list[Node]
    ) -> None:
        op = "AddV2"
        if channels and varying_axes(shift) in ([], [-1]):
            op, shift = "BiasAdd", np.broadcast_to(shift.reshape(-1), channels)
        inputs = [data, self._constant(run, "shift", shift, waits)]
        replace(run.last, op, inputs, {"T": AttrValue(type=run.dtype)})

    def _bias_length(self, run: _Run, producer: _Producer | None) -> int | None:
        """The length of the last axis, if the run's shift can be a `BiasAdd` along it."""
        if run.affine.shift is None or (producer and not producer.takes_bias(self._facts)):
            return None
        shape = self._facts.shape(run.data)
        channels = shape[-1] if shape and len(shape) in _BIAS_RANKS else None
        return channels if channels and channels <= SMALL_ELEMENTS else None

    def _waits(self, run: _Run) -> list[Node]:
        """What the run waits for. Its new constants wait for that, and so all that reads them."""
        controls = [source for step in run.steps for source in step.node.controls]
        return [*controls, *self._facts.waits(t for step in run.steps for t in step.operands)]

    def _constant(self, run: _Run, role: str, value: Array, waits: list[Node]) -> Tensor:
        rounded = np.asarray(value, FLOATS[run.dtype])
        return edits.add_constant(run.last, f"{run.last.name}/{role}", rounded, run.dtype, waits)

    def _new_weights(self, linear: Linear, value: Array, dtype: int, waits: list[Node]) -> Tensor:
        controls = [*waits, *self._facts.waits([linear.weights])]
        name = f"{linear.node.name}/scaled_weights"
        return edits.add_constant(linear.node, name, value, dtype, controls)
