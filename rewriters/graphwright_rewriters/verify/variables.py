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

from graphwright_protos.v1.rewriter_pb2 import CheckOptions
from graphwright_rewriters.analysis.effects import Resource, resource_made_by
from graphwright_rewriters.execution.runtime import Imported, RunError, Session
from graphwright_rewriters.execution.screen import Screened
from graphwright_rewriters.graph import Graph, Node, Tensor, tensors
from graphwright_rewriters.graph.interface import PLACEHOLDER_OPS
from graphwright_rewriters.graph.values import Array, constant
from graphwright_rewriters.graph.walk import reach
from graphwright_rewriters.verify.compare import is_float
from graphwright_rewriters.verify.roles import Roles
from graphwright_rewriters.verify.side import Side
from graphwright_rewriters.verify.state import is_mutable_table, is_state
from graphwright_rewriters.verify.verdicts import UnverifiableError, quoted

# A step counter starts some way in, where a schedule of learning rates has had an effect.
_COUNTER = re.compile("step|iteration")
_STEP = 1_013


def declare_captures(graph: Graph, options: CheckOptions) -> list[str]:
    """Turn each resource input into a variable, where its dtype and shape can be told."""
    captures = [
        n for n in graph.main.with_op("Placeholder", "_Arg") if Tensor(n).dtype == DT_RESOURCE
    ]
    roles = Roles(graph) if captures else None
    declared = []
    for node in captures:
        assert roles
        users = [use.node for use in roles.follow(Tensor(node), lambda op: op == "Identity")]
        dtypes = node.attr("_handle_dtypes") or [u.attr("dtype") for u in users if u.attr("dtype")]
        shapes = [tensors.shape_from_proto(shape) for shape in node.attr("_handle_shapes", [])]
        shapes += [tensors.recorded_shape(u.proto, 0) for u in users if u.op == "ReadVariableOp"]
        if node.name in options.shapes:
            shapes.insert(0, tuple(options.shapes[node.name].sizes))
        shape = next((shape for shape in shapes if tensors.element_count(shape) is not None), None)
        if dtypes and shape is not None:
            attrs = {
                "dtype": AttrValue(type=dtypes[0]),
                "shape": AttrValue(shape=tensors.shape_to_proto(shape)),
            }
            graph.main.redefine(node, "VarHandleOp", [], attrs)
            declared.append(node.name)
    return declared


class Start(NamedTuple):
    guessed: list[Array]
    """The values that had to be made up with nothing to go by."""
    doubts: list[str]


def start_alike(first: Side, second: Side, outputs: Sequence[str], rng: Generator) -> Start:
    """Give the variables that either graph needs the same values in both."""
    needed = [node for side in (first, second) for node in side.needed(outputs) if is_state(node)]
    if captures := list({node.name: None for node in needed if node.op in ("Placeholder", "_Arg")}):
        raise UnverifiableError(
            f"The resource input {quoted(captures)} has no known shape. Export the graph with "
            "`as_graph_def(add_shapes=True)`, or give each variable's shape with --shape."
        )
    names = dict.fromkeys(node.name for node in needed)
    old, new = (_variables(side, names) for side in (first, second))
    renamed, doubts = _renamed(first, second, old, new)
    initial = _initial_values(
        first, [node for node in old if node.name not in first.graph.variables]
    )
    guessed: list[Array] = []
    values: dict[Resource, Array] = {}
    for side, other, nodes in ((first, second, old), (second, first, new)):
        for node in nodes:
            name = renamed.get(node, node).name
            value = side.graph.variables.get(node.name)
            if value is None:
                value = values.get(name, values.get(resource_made_by(node)))
            # Freezing keeps a variable's name, so the other graph may know its value.
            if value is None and (twin := other.find(name)):
                value = constant(twin, 2**31)
            is_counter = node.attr("dtype") in (DT_INT32, DT_INT64) and _COUNTER.search(name)
            if value is None and is_counter and tensors.weight_shape(node.proto) == ():
                value = np.array(_STEP, tf.as_dtype(node.attr("dtype")).as_numpy_dtype)
            if value is None and node in initial:
                value = _perturbed(initial[node], rng)
            if value is None:
                guessed.append(value := _made_up(node, rng))
            values[name] = values[resource_made_by(node)] = value
            side.state.add_variable(node, name, value)
        for tensor in side.find_all(names):
            if is_mutable_table(tensor.node):
                side.state.add_table(tensor.node)
    return Start(guessed, doubts)


def _renamed(
    first: Side, second: Side, old: list[Node], new: list[Node]
) -> tuple[dict[Node, Node], list[str]]:
    """Match variables that only one graph names, by type and order. Also gives any doubt."""
    spare: defaultdict[object, list[Node]] = defaultdict(list)
    for node in old:
        if not second.find(node.name):
            spare[node.attr("dtype"), tensors.weight_shape(node.proto)].append(node)
    lacking = [node for node in new if not first.find(node.name)]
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
        for writer in side.writers
        for tensor in writer.inputs[:1]
        if not writer.name.endswith("/Assign")
    }


def make_positive(values: Sequence[Array]) -> None:
    """Fold made-up weights onto small positive values, as an optimizer's slots have to be."""
    for value in values:
        if is_float(value.dtype) and value.ndim > 1:
            value[...] = np.abs(value) / math.sqrt(_fan_in(value.shape))


def _variables(side: Side, names: dict[str, None]) -> list[Node]:
    return [node for node, _ in side.find_all(names) if node.op in tensors.VARIABLE_OPS]


def _initial_values(side: Side, variables: list[Node]) -> dict[Node, Array]:
    """What the graph's own initializers give, where they depend on nothing outside."""
    outside = (*PLACEHOLDER_OPS, *tensors.VARIABLE_OPS, "_Arg", "Switch")
    dependent = reach([*side.forbidden, *side.graph.main.with_op(*outside)], Node.successors)
    sources = {}
    for variable in variables:
        assign = side.graph.main.get(f"{variable.name}/Assign")
        if assign and len(assign.inputs) == 2 and assign.inputs[1].node not in dependent:
            sources[variable] = assign.inputs[1]
    if not sources:
        return {}
    nodes = reach((tensor.node for tensor in sources.values()), Node.predecessors)
    try:
        session = Session(Imported(Screened(side.graph, nodes, side.forbidden, {})))
        values = session.run({}, list(sources.values()))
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


def _made_up(variable: Node, rng: Generator) -> Array:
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
