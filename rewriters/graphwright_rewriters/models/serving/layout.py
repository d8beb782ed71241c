"""TensorFlow 2's layout: a function for each signature, and the objects that those are bound to.

`tf.saved_model.load` reads the functions and the objects alone. Sessions run the top level, which
calls the same functions where that comes to the same, and otherwise keeps its own nodes.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.types_pb2 import DT_INT32, DT_RESOURCE
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from graphwright_rewriters.analysis.effects import Resource, resource_made_by
from graphwright_rewriters.analysis.shapes import Shapes
from graphwright_rewriters.graph import Graph, Node, Tensor
from graphwright_rewriters.graph.attrs import REF_OFFSET
from graphwright_rewriters.graph.check import output_count
from graphwright_rewriters.graph.editing import add_node
from graphwright_rewriters.graph.interface import fed_nodes
from graphwright_rewriters.graph.marks import seeded_nodes
from graphwright_rewriters.graph.traits import PLACEHOLDER_OPS, VARIABLE_OPS
from graphwright_rewriters.graph.values import stored_bytes, write_constant
from graphwright_rewriters.graph.walk import ancestors
from graphwright_rewriters.models.serving import top_level
from graphwright_rewriters.models.serving.calling import Convention
from graphwright_rewriters.models.serving.objects import Objects
from graphwright_rewriters.models.serving.routines import Routine

# Each function has its own copy of the nodes that it shares with another, or with the top level.
_COPY_ALLOWANCE = 16 << 20
_COPY_SHARE = 8
_NODE_BYTES = 256


class UnfitError(Exception):
    """Why a graph cannot be given this layout. It is raised before anything has changed."""


@dataclass
class Layout:
    objects: Objects
    functions: list[FunctionDef] = field(default_factory=list)


def lay_out(graph: Graph, meta: MetaGraphDef, init: Node) -> Layout:
    """Describe the objects in `meta`, and edit the top level. `init` sets the model up."""
    _check_ops(graph)
    assets = _assets(graph, meta)
    resources = _resources(graph)
    bound = resources | {Tensor(node): node for node in assets}
    conventions = {
        key: Convention.of(signature, graph.main)
        for key, signature in sorted(meta.signature_def.items())
    }
    signatures = _signature_routines(graph, conventions, bound)
    called = list(dict.fromkeys(signatures.values()))
    setup = [Routine.cut([], [], [init], bound)] if init.controls else []
    _check_inputs([*called, *setup])
    is_called = top_level.can_call(graph, called)
    _check_copies(graph, [*called, *setup], keeps_top_level=not is_called)

    shapes, objects = Shapes.of(graph), Objects(meta.object_graph_def)
    makers = []
    for node in dict.fromkeys(resources.values()):
        if node.name in graph.variables:
            objects.add_variable(node)
        else:
            makers.append(Routine.cut([], [Tensor(node)], [], {}))
    if setup:
        makers.append(_stand_in_resource(graph))
    for role, routines in (("signature", called), ("resource", makers), ("setup", setup)):
        for routine, name in zip(routines, _function_names(graph, role), strict=False):
            routine.name = name
    for node, index in assets.items():
        objects.add_asset(node, index)
    for maker in makers:
        objects.add_resource(maker, *(setup if maker is makers[-1] else ()))
    for key, routine in signatures.items():
        objects.add_signature(key, routine, conventions[key], shapes)
    layout = Layout(objects)
    for routine in (*called, *makers, *setup):
        routine.define(function := FunctionDef(), shapes)
        layout.functions.append(function)
    top_level.call(graph, [*called, *setup] if is_called else [], [*bound.values(), init])
    return layout


def _check_ops(graph: Graph) -> None:
    for node in graph.main:
        if node.op_def is None or node.output_dtypes is None:
            raise UnfitError(f"the op {node.op} of {node.name!r} is not known")
        if node.op_def.deprecation.version:
            raise UnfitError(f"{node.name!r} is a {node.op}, which no new function may have")
        if "shared_name" in node.attr_names and max(node.output_dtypes, default=0) > REF_OFFSET:
            raise UnfitError(f"{node.name!r} is a {node.op}, which is shared by reference")


def _assets(graph: Graph, meta: MetaGraphDef) -> dict[Node, int]:
    found = (graph.main.find_tensor(asset.tensor_info.name) for asset in meta.asset_file_def)
    return {tensor.node: index for index, tensor in enumerate(found) if tensor}


def _resources(graph: Graph) -> dict[Tensor, Node]:
    """Each handle of a variable or a table that outlasts a call, with the first node to give it."""
    # Python's loader makes these before it restores any variable.
    late = {*fed_nodes(graph), *graph.main.with_op(*VARIABLE_OPS)}
    makers = [
        node
        for node in graph.main
        if node.output_dtypes == [DT_RESOURCE]
        and ("shared_name" in node.attr_names or "HashTable" in node.op)
        and late.isdisjoint(ancestors(node.predecessors()))
    ]
    first: dict[Resource, Node] = {}
    for node in sorted(makers, key=lambda node: node.name not in graph.variables):
        first.setdefault(resource_made_by(node), node)
    return {Tensor(node): first[resource_made_by(node)] for node in makers}


def _signature_routines(
    graph: Graph, conventions: Mapping[str, Convention], bound: Mapping[Tensor, Node]
) -> dict[str, Routine]:
    """Signatures that differ in their tensors' names alone get one function."""
    # Each signature of a loaded model has its own stream of seeded draws.
    draws = bool(seeded_nodes(graph, graph.all_scopes()))
    shared: dict[Hashable, Routine] = {}
    routines = {}
    for key, convention in conventions.items():
        _check_convention(key, convention)
        arguments = [top_level.onward(tensor) for tensor in convention.inputs.values()]
        results = [top_level.backward(t, {*arguments, *graph.inputs}) for t in convention.results]
        outputs = convention.output_structure().SerializeToString(deterministic=True)
        defaults = tuple(value.SerializeToString() for value in convention.defaults.values())
        alike = (*convention.inputs, *arguments, *results, outputs, defaults, draws and key)
        if alike not in shared:
            shared[alike] = Routine.cut(arguments, results, [], bound)
        routines[key] = shared[alike]
    return routines


def _check_convention(key: str, convention: Convention) -> None:
    tensors = [*convention.inputs.values(), *convention.results]
    for tensor in tensors:
        if not output_count(tensor.node) or not 0 < (tensor.dtype or 0) < REF_OFFSET:
            raise UnfitError(f"the signature {key!r} has {tensor.name!r}, which is not a value")
    is_repeated = len(set(convention.inputs.values())) < len(convention.inputs)
    if is_repeated or not convention.has_distinct_keywords:
        raise UnfitError(f"Python cannot tell the inputs of the signature {key!r} apart")


def _check_inputs(routines: list[Routine]) -> None:
    for node in (node for routine in routines for node in routine.nodes):
        if node.op in PLACEHOLDER_OPS and not node.inputs:
            raise UnfitError(f"the input {node.name!r} is needed where no signature feeds it")


def _check_copies(graph: Graph, routines: list[Routine], *, keeps_top_level: bool) -> None:
    counts = Counter(node for routine in routines for node in routine.nodes)
    sizes = {n: _NODE_BYTES + (stored_bytes(n) if n.op == "Const" else 0) for n in counts}
    added = sum(sizes[node] * (count - 1 + keeps_top_level) for node, count in counts.items())
    whole = sum(sizes.values()) + sum(value.nbytes for value in graph.variables.values())
    if added > _COPY_ALLOWANCE + whole // _COPY_SHARE:
        raise UnfitError(f"its signatures' copies of shared nodes would add {added:,} bytes")


def _stand_in_resource(graph: Graph) -> Routine:
    """Only a resource has an initializer, so the set-up hangs on one whose handle nothing uses."""
    node = add_node(graph.main, "Const", "no_handle")
    write_constant(node, np.array(0), DT_INT32)
    return Routine.cut([], [Tensor(node)], [], {})


def _function_names(graph: Graph, role: str) -> Iterator[str]:
    names = (f"served_{role}_{number}" for number in itertools.count())
    return (name for name in names if name not in graph.functions)
