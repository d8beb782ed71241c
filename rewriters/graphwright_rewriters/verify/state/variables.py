"""The values from which both graphs' variables start."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy.random import Generator
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.types_pb2 import DT_INT32, DT_INT64, DT_RESOURCE

from graphwright_rewriters.analysis.effects import ANY, Resource, resource_made_by
from graphwright_rewriters.graph import Graph, Node, Tensor, tensors, traits
from graphwright_rewriters.graph.arrays import is_float
from graphwright_rewriters.graph.edits import redefine
from graphwright_rewriters.graph.traits import PLACEHOLDER_OPS
from graphwright_rewriters.graph.values import Array, constant
from graphwright_rewriters.graph.walk import reach
from graphwright_rewriters.inputs.usage import UsageAnalysis
from graphwright_rewriters.isolation.sanitize import SanitizedGraph, unoptimized_config
from graphwright_rewriters.isolation.session import Imported, RunError, Session
from graphwright_rewriters.options import Check
from graphwright_rewriters.support.phrases import quoted
from graphwright_rewriters.verify.state.loaded_graph import is_state
from graphwright_rewriters.verify.state.side import Side, Variable
from graphwright_rewriters.verify.verdicts import UnverifiableError

# A step counter starts some way in, where a schedule of learning rates has had an effect.
_COUNTER = re.compile("step|iteration")
_STEP = 1_013
_MUTABLE = ("MutableHashTableV2", "MutableHashTableOfTensorsV2", "MutableDenseHashTableV2")


def declare_captures(graph: Graph, options: Check) -> list[str]:
    """Turn each resource input into a variable, where its dtype and shape can be told."""
    captures = [
        n for n in graph.main.with_op("Placeholder", "_Arg") if Tensor(n).dtype == DT_RESOURCE
    ]
    if not captures:
        return []
    usages, declared = UsageAnalysis(graph), []
    for node in captures:
        users = [use.node for use in usages.follow(Tensor(node), lambda op: op == "Identity")]
        dtypes = node.attr("_handle_dtypes") or [u.attr("dtype") for u in users if u.attr("dtype")]
        shapes = [tensors.shape_from_proto(shape) for shape in node.attr("_handle_shapes", [])]
        shapes += [tensors.recorded_shape(u.proto) for u in users if u.op == "ReadVariableOp"]
        if node.name in options.shapes:
            shapes.insert(0, tuple(options.shapes[node.name]))
        shape = next((shape for shape in shapes if tensors.element_count(shape) is not None), None)
        if dtypes and shape is not None:
            attrs = {
                "dtype": AttrValue(type=dtypes[0]),
                "shape": AttrValue(shape=tensors.shape_to_proto(shape)),
            }
            redefine(node, "VarHandleOp", [], attrs)
            declared.append(node.name)
    return declared


class SharedStart(NamedTuple):
    """What came of giving both models the same variables."""

    guessed: list[Array]
    """The values that had to be made up with nothing to go by."""
    doubts: list[str]


def start_alike(first: Side, second: Side, outputs: Sequence[str], rng: Generator) -> SharedStart:
    """Give each side its own files' values, and both the same values where neither has any."""
    needed = [node for side in (first, second) for node in _needed_state(side, outputs)]
    if captures := list({node.name: None for node in needed if node.op in ("Placeholder", "_Arg")}):
        raise UnverifiableError(
            f"The resource input {quoted(captures)} has no known shape. Export the graph with "
            "`as_graph_def(add_shapes=True)`, or give each variable's shape with `check.shapes`."
        )
    names = dict.fromkeys(node.name for node in needed)
    in_use = {node.name for side in (first, second) for node in side.needed(outputs)}
    old, new = (_variables(side, names) for side in (first, second))
    renamed, doubts = _renamed(first, second, old, new, outputs)
    supply = _Supply(first, [node for node in old if node.name not in first.graph.variables], rng)
    owned = _set_by_setup(first).union(n.name for n in old if n.name in first.graph.variables)
    # What the first model's files hold is never lent to a second that its user will run.
    withheld = owned if first.loaded.has_values and second.loaded.is_written else set()
    for side, other, nodes in ((first, second, old), (second, first, new)):
        set_by_setup = _set_by_setup(side)
        for node in nodes:
            name = renamed.get(node, node).name
            value = side.graph.variables.get(node.name)
            if value is None and node.name not in set_by_setup:
                if name in withheld or not _is_set_by_hand(side, node, first):
                    side.unset.append(node.name)
                    continue
                value = supply.value_for(node, name, other)
            if value is not None:
                supply.remember(node, name, value)
            side.variables[node] = Variable(name, value, node.name in in_use)
        side.tables = [n for name in names if (n := side.graph.main.get(name)) and n.op in _MUTABLE]
    return SharedStart(supply.guessed, doubts)


def _needed_state(side: Side, outputs: Sequence[str]) -> list[Node]:
    """Tells the side its set-up, and gives the variables and tables that it and the outputs use."""
    needed = side.needed(outputs)
    side.setup = side.loaded.setup_for(needed)
    steps = (step for stage in side.setup for step in stage)
    state = list(filter(is_state, needed | reach(steps, Node.predecessors)))
    side.loaded.restored.require_readable(node.name for node in state)
    return state


def _set_by_setup(side: Side) -> set[str]:
    nodes = reach((step for stage in side.setup for step in stage), Node.predecessors)
    written = {resource for node in nodes for resource in side.loaded.effects.of(node).writes}
    variables = side.graph.main.with_op(*traits.VARIABLE_OPS) if written else ()
    return {node.name for node in variables if resource_made_by(node) in written}


def _is_set_by_hand(side: Side, variable: Node, first: Side) -> bool:
    """Whether the model's user would give a value to a variable that its files leave without."""
    loaded = side.loaded
    if not loaded.is_written or not (loaded.has_values or first.loaded.has_values):
        return True
    # With a checkpoint, they would at most run an initializer that the graph still has.
    twin = first.graph.main.get(variable.name)
    is_new = twin is None or twin.op not in traits.VARIABLE_OPS
    has_initializer = any(user.op.startswith("Assign") for user, _ in variable.uses)
    return has_initializer and not loaded.is_sealed and not is_new


class _Supply:
    """Values for the variables that a model's user would set, the same for both sides."""

    def __init__(self, first: Side, variables: list[Node], rng: Generator) -> None:
        self.guessed: list[Array] = []
        self._initial = _initial_values(first, variables)
        self._values: dict[Resource, Array] = {}
        self._rng = rng

    def remember(self, node: Node, name: str, value: Array) -> None:
        self._values[name] = self._values[resource_made_by(node)] = value

    def value_for(self, node: Node, name: str, other: Side) -> Array:
        value = self._values.get(name, self._values.get(resource_made_by(node)))
        if value is None:
            value = other.graph.variables.get(name)
        # Freezing keeps a variable's name, so the other graph may know its value.
        if value is None and (twin := other.graph.main.get(name)):
            value = constant(Tensor(twin), 2**31)
        if value is not None:
            return value
        is_counter = node.attr("dtype") in (DT_INT32, DT_INT64) and _COUNTER.search(name)
        if is_counter and tensors.weight_shape(node.proto) == ():
            return np.array(_STEP, tf.as_dtype(node.attr("dtype")).as_numpy_dtype)
        if node in self._initial:
            return _perturbed(self._initial[node], self._rng)
        self.guessed.append(made_up(node, self._rng))
        return self.guessed[-1]


def _renamed(
    first: Side, second: Side, old: list[Node], new: list[Node], outputs: Sequence[str]
) -> tuple[dict[Node, Node], list[str]]:
    """Match variables that only one graph names, by type and order. Also gives any doubt."""
    spare: defaultdict[object, list[Node]] = defaultdict(list)
    for node in old:
        if not second.graph.main.get(node.name):
            spare[node.attr("dtype"), tensors.weight_shape(node.proto)].append(node)
    effects = second.loaded.effects
    writers = second.needed(outputs).keys() & second.loaded.writers
    changing = {found for node in writers for found in effects.of(node).writes}
    # One that has its own value and is only read is as good as a constant.
    lacking = [
        node
        for node in new
        if not first.graph.main.get(node.name)
        and (node.name not in second.graph.variables or {ANY, resource_made_by(node)} & changing)
    ]
    renamed, unsure = {}, []
    for node in lacking:
        candidates = spare[node.attr("dtype"), tensors.weight_shape(node.proto)]
        if len(candidates) != 1:
            unsure.append(node.name)
        if candidates:
            renamed[node] = candidates.pop(0)
    # A variable that is gone may have been frozen into constants of other names.
    written = _written(first) | {node for node in old if node.name in first.graph.variables}
    unsure += [node.name for nodes in spare.values() for node in nodes if node not in written]
    doubt = (
        f"only one model has a variable named {quoted(unsure)}, so the two may have started "
        "from other values. Variables are matched by name."
    )
    return renamed, [doubt] if unsure else []


def _written(side: Side) -> set[Node]:
    return {
        tensor.node
        for writer in side.loaded.writers
        for tensor in writer.inputs[:1]
        if not writer.name.endswith("/Assign")
    }


def make_positive(values: Sequence[Array]) -> None:
    """Fold made-up weights onto small positive values, as an optimizer's slots have to be."""
    for value in values:
        if is_float(value.dtype) and value.ndim > 1:
            value[...] = np.abs(value) / math.sqrt(_fan_in(value.shape))


def _variables(side: Side, names: dict[str, None]) -> list[Node]:
    nodes = map(side.graph.main.get, names)
    return [node for node in nodes if node and node.op in traits.VARIABLE_OPS]


def _initial_values(side: Side, variables: list[Node]) -> dict[Node, Array]:
    """What the graph's own initializers give, where they depend on nothing outside."""
    outside = (*PLACEHOLDER_OPS, *traits.VARIABLE_OPS, "_Arg", "Switch")
    forbidden = side.loaded.forbidden
    dependent = reach([*forbidden, *side.graph.main.with_op(*outside)], Node.successors)
    sources = {}
    for variable in variables:
        assign = side.graph.main.get(f"{variable.name}/Assign")
        if assign and len(assign.inputs) == 2 and assign.inputs[1].node not in dependent:
            sources[variable] = assign.inputs[1]
    if not sources:
        return {}
    nodes = reach((tensor.node for tensor in sources.values()), Node.predecessors)
    sanitized = SanitizedGraph(side.graph, nodes, forbidden, {})
    try:
        session = Session(Imported(sanitized.graph_def), unoptimized_config())
        values = session.run({}, list(filter(None, map(sanitized.locate, sources.values()))))
    except RunError:
        return {}
    session.close()
    return dict(zip(sources, values, strict=True))


def _perturbed(value: Array, rng: Generator) -> Array:
    """Initial zeros and ones would hide faults. Signs and bounds, which may matter, are kept."""
    if not is_float(value.dtype):
        return value
    noise = rng.random(value.shape, np.float32)
    changed = value * (1 - noise / 10) if value.any() else (noise + 0.1) / 10
    return np.asarray(changed).astype(value.dtype)


def made_up(variable: Node, rng: Generator) -> Array:
    shape = tuple(
        2 if size is None else size for size in tensors.weight_shape(variable.proto) or ()
    )
    dtype = tf.as_dtype(variable.attr("dtype"))
    if not dtype.is_numpy_compatible:
        raise UnverifiableError(f"No value can be made up for the variable {variable.name!r}.")
    if not (dtype.is_floating or dtype.is_complex):
        return np.full(shape, b"" if dtype == tf.string else 1, dtype.as_numpy_dtype)
    if len(shape) < 2:  # Variances and learning rates must be positive.
        return np.asarray(rng.uniform(0.1, 0.9, shape), dtype.as_numpy_dtype)
    weights = rng.standard_normal(shape, np.float32) / math.sqrt(_fan_in(shape))
    return weights.astype(dtype.as_numpy_dtype)


def _fan_in(shape: tuple[int, ...]) -> int:
    return max(1, math.prod(shape[:-1]))
