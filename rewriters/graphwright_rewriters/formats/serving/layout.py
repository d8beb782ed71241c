"""TensorFlow 2's layout: a function for each signature, and the objects that those are bound to.

`tf.saved_model.load` reads the functions and the objects alone. Sessions run the top level, which
calls the same functions where that comes to the same, and otherwise keeps its own nodes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.types_pb2 import DT_INT32, DT_RESOURCE
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef, SignatureDef

from graphwright_rewriters.analysis.effects import Resource, resource_made_by
from graphwright_rewriters.formats.serving import top_level
from graphwright_rewriters.formats.serving.calling_convention import CallingConvention
from graphwright_rewriters.formats.serving.objects import ObjectGraph
from graphwright_rewriters.formats.serving.outline import Library, Routine
from graphwright_rewriters.formats.serving.saver import add_constant
from graphwright_rewriters.graph import Graph, Node, Tensor
from graphwright_rewriters.graph.attrs import REF_OFFSET
from graphwright_rewriters.graph.check import output_count
from graphwright_rewriters.graph.interface import fed_nodes
from graphwright_rewriters.graph.marks import seeded_nodes
from graphwright_rewriters.graph.traits import PLACEHOLDER_OPS, REFERENCE_VARIABLE_OPS, VARIABLE_OPS
from graphwright_rewriters.graph.values import stored_bytes
from graphwright_rewriters.graph.walk import ancestors

# Each function has its own copy of the nodes that it shares with another, or with the top level.
_COPY_ALLOWANCE = 16 << 20
_COPY_SHARE = 8
_NODE_BYTES = 256


class LayoutError(Exception):
    """Why a graph cannot be given this layout. It is raised before anything has changed."""


class ObjectLayout(NamedTuple):
    objects: ObjectGraph
    functions: list[FunctionDef]


def lay_out(
    graph: Graph, meta: MetaGraphDef, init: Node, effects: Mapping[str, Node]
) -> ObjectLayout:
    """Describe the objects in `meta`, and edit the top level. `init` sets the model up.

    `effects` has the op that does the work of each signature with no outputs.
    """
    _check_ops(graph)
    assets, resources = _assets(graph, meta), _resources(graph)
    bound = resources | {Tensor(node): node for node in assets}
    conventions = {
        key: _convention(key, signature, graph)
        for key, signature in sorted(meta.signature_def.items())
    }
    # Which draws share a stream depends on the calls round them, so none is added or shared.
    is_seeded = bool(seeded_nodes(graph, graph.all_scopes()))
    signatures = _signature_routines(conventions, effects, bound, may_share=not is_seeded)
    setup = [Routine.cut([], [], [init], bound)] if init.controls else []
    _check_inputs([*signatures.values(), *setup])
    bodies = _distinct_bodies(signatures.values())
    references = list(filter(_is_shared_by_reference, graph.main))
    is_called = not (references or is_seeded) and top_level.can_call(graph, bodies)
    if not is_called:
        bodies = list(dict.fromkeys(signatures.values()))
    _check_copies(graph, [*bodies, *setup], keeps_top_level=not is_called)

    for node in references:
        node.edit_attrs()["shared_name"].s = node.attr("shared_name") or node.name.encode()
    library, objects = Library(graph), ObjectGraph(meta.object_graph_def)
    for node, index in assets.items():
        objects.add_asset(node, index)
    for node in dict.fromkeys(resources.values()):
        if node.name in graph.variables:
            objects.add_variable(node)
        else:
            maker = library.add(Routine.cut([], [Tensor(node)], [], {}), "resource")
            objects.add_resource(maker, maker)
    if setup:
        maker = library.add(_stand_in_resource(graph), "resource")
        setup = [library.add(Routine.cut([], maker.results, [init], bound), "setup")]
        objects.add_resource(maker, *setup)
    for routine in bodies:
        library.add(routine, "signature")
    top_level.call(graph, [*bodies, *setup] if is_called else [], [*bound.values(), init])
    for key, routine in signatures.items():
        # One with no function yet is a body under other keys. Cut again, it is only a call of that.
        own = routine if routine.name else library.add(routine.cut_again(bound), "alias")
        objects.add_signature(key, own, conventions[key])
    return ObjectLayout(objects, library.functions)


def _check_ops(graph: Graph) -> None:
    for node in graph.main:
        if node.op_def is None or node.output_dtypes is None:
            raise LayoutError(f"the op {node.op} of {node.name!r} is not known")
        if node.op_def.deprecation.version:
            raise LayoutError(f"{node.name!r} is a {node.op}, which no new function may have")
        if node.name in graph.variables and node.op in REFERENCE_VARIABLE_OPS:
            raise LayoutError(f"{node.name!r} is a reference variable, which no object can restore")


def _is_shared_by_reference(node: Node) -> bool:
    """No argument can stand for it, so each function finds it by its shared name."""
    return "shared_name" in node.attr_names and max(node.output_dtypes or [0]) > REF_OFFSET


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


def _convention(key: str, signature: SignatureDef, graph: Graph) -> CallingConvention:
    convention = CallingConvention.of(signature, graph)
    for tensor in (*convention.inputs.values(), *convention.results):
        if not output_count(tensor.node) or not 0 < (tensor.dtype or 0) < REF_OFFSET:
            raise LayoutError(f"the signature {key!r} has {tensor.name!r}, which is not a value")
    is_repeated = len(set(convention.inputs.values())) < len(convention.inputs)
    if is_repeated or not convention.has_distinct_keywords:
        raise LayoutError(f"Python cannot tell the inputs of the signature {key!r} apart")
    return convention


def _signature_routines(
    conventions: Mapping[str, CallingConvention],
    effects: Mapping[str, Node],
    bound: Mapping[Tensor, Node],
    *,
    may_share: bool,
) -> dict[str, Routine]:
    """Signatures that differ in their tensors' names alone get one routine."""
    shared: dict[Hashable, Routine] = {}
    routines = {}
    for key, convention in conventions.items():
        arguments = [top_level.onward(tensor) for tensor in convention.inputs.values()]
        results = [top_level.backward(tensor) for tensor in convention.results]
        ops = [effects[key]] if key in effects else []
        alike = (*arguments, *results, *ops, convention.as_python_sees_it(), may_share or key)
        if alike not in shared:
            shared[alike] = Routine.cut(arguments, results, ops, bound)
        routines[key] = shared[alike]
    return routines


def _distinct_bodies(routines: Iterable[Routine]) -> list[Routine]:
    """The first of each set that differ in their keys alone."""
    first: dict[Hashable, Routine] = {}
    for routine in routines:
        ends = routine.arguments, routine.results, routine.effects
        first.setdefault(tuple(map(frozenset, ends)), routine)
    return list(first.values())


def _check_inputs(routines: list[Routine]) -> None:
    for node in (node for routine in routines for node in routine.nodes):
        if node.op in PLACEHOLDER_OPS and not node.inputs:
            raise LayoutError(f"the input {node.name!r} is needed where no signature feeds it")


def _check_copies(graph: Graph, routines: list[Routine], *, keeps_top_level: bool) -> None:
    counts = Counter(node for routine in routines for node in routine.nodes)
    sizes = {n: _NODE_BYTES + (stored_bytes(n) if n.op == "Const" else 0) for n in counts}
    added = sum(sizes[node] * (count - 1 + keeps_top_level) for node, count in counts.items())
    whole = sum(sizes.values()) + sum(value.nbytes for value in graph.variables.values())
    if added > _COPY_ALLOWANCE + whole // _COPY_SHARE:
        raise LayoutError(f"its signatures' copies of shared nodes would add {added:,} bytes")


def _stand_in_resource(graph: Graph) -> Routine:
    """Only a resource has an initializer, so the set-up hangs on one whose handle nothing uses."""
    return Routine.cut([], [add_constant(graph, "no_handle", np.array(0), DT_INT32)], [], {})
