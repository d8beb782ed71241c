"""The elementary edits. Each keeps both ends of an edge in step, and goes into the graph's journal.

They make no promise about what the graph computes. Passes edit through a `Rewriter`, which does.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import copy
from operator import attrgetter

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from graphwright_rewriters.graph.exporter import COLOCATION_PREFIX
from graphwright_rewriters.graph.ir import NO_NODES, Function, Graph, Node, Scope, Tensor, Use

# A named tuple's own constructor takes twice as long.
_new = tuple.__new__


def add_node(
    scope: Scope,
    op: str,
    name: str,
    inputs: Sequence[Tensor] = (),
    attrs: Mapping[str, AttrValue] | None = None,
    *,
    controls: Iterable[Node] = (),
    device: str = "",
) -> Node:
    """Add a node, under a fresh name made from `name`."""
    serial = len(scope._nodes) + len(scope._removed_names)
    proto = scope._protos.add()
    proto.name = name = scope.fresh_name(name)
    proto.op = op
    if device:
        proto.device = device
    for key, value in attrs.items() if attrs else ():
        proto.attr[key].CopyFrom(value)
    node = scope._nodes[name] = Node(scope, proto, serial)
    scope._by_op[op][node] = None
    set_inputs(node, inputs)
    for source in controls:
        link_control(node, source)
    return node


def copy_node(node: Node, name: str, scope: Scope | None = None) -> Node:
    """Add a node with the op, attributes, device and incoming edges of `node`.

    In another scope, it has no edges yet.
    """
    inputs, controls = ((), ()) if scope else (node.inputs, node.controls)
    twin = add_node(scope or node.scope, node.op, name, inputs, controls=controls)
    twin.proto.CopyFrom(node.proto)
    twin.proto.name = twin.name
    twin.scope.graph.trace(node, "copied", twin)
    return twin


def redefine(
    node: Node, op: str, inputs: Sequence[Tensor], attrs: Mapping[str, AttrValue] | None = None
) -> None:
    """Make a node compute something else. Its name, device, users and controls stay."""
    scope, proto = node.scope, node.proto
    del scope._by_op[node.op][node]
    scope._by_op[op][node] = None
    node.op = proto.op = op
    proto.ClearField("experimental_type")
    stored = node.edit_attrs()
    for name in list(stored):
        # Attributes that start with "_" belong to the node's place, not to its op.
        if name[:1] != "_":
            del stored[name]
    for name, value in attrs.items() if attrs else ():
        stored[name].CopyFrom(value)
    set_inputs(node, inputs)
    # A function body spells a tensor by its op's name for it, and a later port may be gone.
    in_function = isinstance(scope, Function)
    for user, slot in node._uses:
        if in_function or user._inputs[slot][1] or op == "NoOp":
            scope.graph.edits.append(user)


def rename_nodes(scope: Scope, names: Mapping[Node, str]) -> None:
    """Give nodes fresh names, in every edge and colocation too."""
    groups = {
        COLOCATION_PREFIX + node.name.encode(): COLOCATION_PREFIX + name.encode()
        for node, name in names.items()
    }
    for node, name in names.items():
        scope._removed_names.add(node.name)
        node.name = node.proto.name = name
        scope.graph.edits += (node, *node.successors())
    scope._nodes = {node.name: node for node in scope._nodes.values()}
    for node in scope.nodes():
        if "_class" in node.proto.attr:
            listed = node.proto.attr["_class"].list.s
            listed[:] = [groups.get(group, group) for group in listed]


def reorder_nodes(scope: Scope, order: Sequence[Node]) -> None:
    """Put all of a scope's nodes in this order in the file."""
    for serial, node in enumerate(order):
        node.serial = serial
    places = {id(node.proto): node.serial for node in order}
    scope._protos.sort(key=lambda proto: places.get(id(proto), len(order)))
    scope._nodes = {node.name: node for node in order}


def remove_node(node: Node) -> None:
    """By the end of the pass, no edge may leave it."""
    scope = node.scope
    if node._inputs:
        set_inputs(node, ())
    else:
        scope.graph.edits.append(node)
    if node._controls:
        clear_controls(node)
    node.is_live, node.constant = False, None
    del scope._nodes[node.name], scope._by_op[node.op][node]
    scope._removed_names.add(node.name)


def remove_functions(graph: Graph, names: Iterable[str]) -> None:
    """Remove functions that nothing calls, with their entries in the gradient tables."""
    gone = set(names)
    if not gone:
        return
    graph.unchecked_removals |= gone
    library = graph.proto.library
    for name in gone:
        graph.functions.pop(name).release()
        graph._ops.pop(name, None)
    for entries, is_gone in (
        (library.function, lambda function: function.signature.name in gone),
        (library.gradient, lambda g: g.function_name in gone or g.gradient_func in gone),
        (library.registered_gradients, lambda gradient: gradient.gradient_func in gone),
    ):
        if count := sum(map(is_gone, entries)):
            entries.sort(key=is_gone)
            del entries[-count:]


def add_argument(function: Function, dtype: int) -> Node:
    """Give a function one more, at the end. Its callers have to follow."""
    name = _signature_name(function, "carried")
    function.proto.signature.input_arg.add(name=name, type=dtype)
    proto = NodeDef(name=name, op="_Arg", attr={"T": AttrValue(type=dtype)})
    node = function._nodes[name] = Node(function, proto, len(function.arguments))
    function._by_op["_Arg"][node] = function.pinned[node] = None
    function.arguments.append(node)
    _forget_signature(function)
    function.graph.edits.append(node)
    return node


def add_result(function: Function, tensor: Tensor) -> None:
    name = _signature_name(function, "result")
    function.proto.signature.output_arg.add(name=name, type=tensor.dtype)
    function.results._inputs.append(tensor)
    _link(Use(function.results, len(function.results.inputs) - 1), tensor)
    _forget_signature(function)
    function.graph.edits.append(function.results)


def keep_arguments(function: Function, slots: Sequence[int]) -> None:
    """Remove the others, which nothing may read by the end of the pass."""
    proto, kept = function.proto, [function.arguments[slot] for slot in slots]
    for node in sorted(set(function.arguments).difference(kept), key=attrgetter("name")):
        del function.pinned[node]
        remove_node(node)
    old, function.arguments = FunctionDef(signature=proto.signature, arg_attr=proto.arg_attr), kept
    for field in ("arg_attr", "resource_arg_unique_id"):
        proto.ClearField(field)
    del proto.signature.input_arg[:]
    for place, slot in enumerate(slots):
        proto.signature.input_arg.append(old.signature.input_arg[slot])
        if slot in old.arg_attr:
            proto.arg_attr[place].CopyFrom(old.arg_attr[slot])
    _forget_signature(function)


def keep_results(function: Function, slots: Sequence[int]) -> None:
    declared = function.proto.signature.output_arg
    kept = [copy(declared[slot]) for slot in slots]
    del declared[:]
    declared.extend(kept)
    function.proto.ClearField("ret")
    set_inputs(function.results, [function.results.inputs[slot] for slot in slots])
    _forget_signature(function)


def drop_control_outputs(function: Function, nodes: Collection[Node]) -> None:
    """Let a function end without them."""
    if not (names := {node.name for node in nodes}):
        return
    proto = function.proto
    for key in [key for key, name in proto.control_ret.items() if name in names]:
        del proto.control_ret[key]
    declared = proto.signature.control_output
    declared[:] = [key for key in declared if key in proto.control_ret]
    function.control_outputs = [node for node in function.control_outputs if node.name not in names]
    for node in nodes:
        del function.pinned[node]
    function.graph.edits += nodes


def _signature_name(function: Function, base: str) -> str:
    """Arguments, results and nodes all need names of their own."""
    results = {result.name for result in function.proto.signature.output_arg}
    names = (f"{base}_{number}" for number in itertools.count(len(function.arguments)))
    return next(name for name in names if name not in results and function.is_fresh(name))


def _forget_signature(function: Function) -> None:
    function.proto.attr.pop("_input_shapes", None)
    function.graph._ops.pop(function.name, None)


def set_input(use: Use, tensor: Tensor) -> None:
    """Make one input read another tensor."""
    node, slot = use
    graph, inputs = node.scope.graph, node._inputs
    graph.touched.append(_unlink(use, inputs[slot]))
    inputs[slot] = tensor
    _link(use, tensor)
    graph.edits.append(node)


def set_inputs(node: Node, tensors: Sequence[Tensor]) -> None:
    """Replace all of a node's data inputs."""
    graph = node.scope.graph
    old, node._inputs = node._inputs, list(tensors)
    for slot, tensor in enumerate(old):
        graph.touched.append(_unlink((node, slot), tensor))
    for slot, tensor in enumerate(node._inputs):
        _link(_new(Use, (node, slot)), tensor)
    graph.edits.append(node)


def replace_all_uses(old: Tensor, new: Tensor) -> None:
    """Make every reader of one tensor read another. Control edges stay as they are."""
    old.node.scope.graph.trace(old.node, "bypassed", new.node)
    for use in old.uses:
        set_input(use, new)


def add_control(node: Node, source: Node) -> None:
    """Make `node` wait for `source`."""
    link_control(node, source)
    node.scope.graph.edits.append(node)


def remove_control(node: Node, source: Node) -> None:
    del node._controls[source], source._control_users[node]
    if not node._controls:
        del node.scope.controlled[node]
    node.scope.graph.edits.append(node)
    node.scope.graph.touched.append(source)


def clear_controls(node: Node) -> None:
    for source in list(node._controls):
        remove_control(node, source)


def link_control(node: Node, source: Node) -> None:
    """`add_control` for a node that is being loaded or added."""
    if node._controls is NO_NODES:
        node._controls = {}
    if source._control_users is NO_NODES:
        source._control_users = {}
    node._controls[source] = source._control_users[node] = node.scope.controlled[node] = None


def _link(use: Use, tensor: Tensor) -> None:
    source, port = tensor
    source._uses[use] = None
    if source._uses_by_port is not None:
        source._uses_by_port[port][use] = None


def _unlink(use: tuple[Node, int], tensor: Tensor) -> Node:
    source, port = tensor
    key: Use = use  # type: ignore[assignment]  # A plain tuple is equal to it, and quicker to make.
    del source._uses[key]
    if source._uses_by_port is not None:
        del source._uses_by_port[port][key]
    return source
