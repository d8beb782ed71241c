"""Import: builds the index of a GraphDef, and refuses one whose edges do not resolve."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.graph import attrs
from graphwright_rewriters.graph.edits import link_control
from graphwright_rewriters.graph.ir import Function, Graph, Node, Scope, Tensor, Use
from graphwright_rewriters.graph.weights import Weights
from graphwright_rewriters.support.phrases import did_you_mean

_OUTPUT = re.compile(r"([^:]+)(?::([0-9]{1,9}))?")
# A named tuple's own constructor takes twice as long, and there are two for every edge.
_new = tuple.__new__


def load_graph(proto: GraphDef, weights: Weights | None = None) -> Graph:
    graph = Graph(proto, weights)
    for function_proto in proto.library.function:
        function = Function(graph, function_proto)
        known = graph.functions.setdefault(function.name, function)
        # TensorFlow accepts a function that is listed twice, if both copies agree.
        if known is not function and known.proto != function_proto:
            raise InvalidInputError(
                ErrorReason.DUPLICATE_NAME,
                f"Two different functions are named {function.name!r}. Rename one of them.",
            )
    main = graph.main
    for node in _register(main, proto.node):
        _connect(node, node.proto.input[:], main._nodes, main.find_tensor)
    for function in graph.functions.values():
        _load_function(function)
    graph.loaded_nodes = graph.node_count
    return graph


def add_function(graph: Graph, proto: FunctionDef) -> None:
    """Add a copy of a function, under a name that the graph does not have."""
    graph.proto.library.function.append(proto)
    function = Function(graph, graph.proto.library.function[-1])
    graph.functions[function.name] = function
    graph._ops.pop(function.name, None)
    _load_function(function)


def _register(scope: Scope, protos: Iterable[NodeDef]) -> list[Node]:
    by_name, by_op = scope._nodes, scope._by_op
    nodes = [Node(scope, proto, serial) for serial, proto in enumerate(protos, len(by_name))]
    for node in nodes:
        if not node.name or not node.op:
            which = f"Node {node.label!r}" if node.name else f"Node number {node.serial + 1}"
            raise InvalidInputError(
                ErrorReason.INVALID_NODE, f"{which} needs both a name and an op."
            )
        if by_name.setdefault(node.name, node) is not node:
            raise InvalidInputError(
                ErrorReason.DUPLICATE_NAME,
                f"Two nodes are named {node.label!r}. Rename or remove one of them.",
            )
        by_op[node.op][node] = None
    return nodes


def _connect(
    node: Node,
    references: list[str],
    by_name_alone: dict[str, Node],
    resolve: Callable[[str], Tensor | None],
) -> None:
    """`by_name_alone` has the nodes whose names stand for their first outputs."""
    for slot, reference in enumerate(references):
        if reference[:1] == "^":
            link_control(node, node.scope.get(reference[1:]) or _refuse(node, reference))
            continue
        source = by_name_alone.get(reference)
        tensor = _new(Tensor, (source, 0)) if source else resolve(reference)
        if tensor is None:
            tensor = Tensor(_refuse(node, reference))
        if node._controls:
            raise InvalidInputError(
                ErrorReason.INVALID_NODE,
                f"Node {node.label!r} lists the data input {reference!r} after a control input. "
                "Move its control inputs to the end.",
            )
        tensor[0]._uses[_new(Use, (node, slot))] = None
        node._inputs.append(tensor)


def _refuse(node: Node, reference: str) -> Node:
    name, known = reference.lstrip("^").partition(":")[0], node.scope.names()
    hint = "" if name in known else did_you_mean(name, known)
    raise InvalidInputError(
        ErrorReason.MISSING_INPUT,
        f"Node {node.label!r} reads {reference!r}, which does not exist.{hint} "
        "Correct the input, or export the model again if the file is incomplete.",
    )


def _load_function(function: Function) -> None:
    proto = function.proto
    function.arguments = _register(function, _argument_protos(function))
    arguments, resolve = dict(function._nodes), _Outputs(function).resolve
    for node in _register(function, proto.node_def):
        _connect(node, node.proto.input[:], arguments, resolve)
    [function.results] = _register(function, [NodeDef(name="(results)", op="_Retval")])
    returned = [proto.ret.get(arg.name, arg.name) for arg in proto.signature.output_arg]
    for reference in returned:
        if reference.startswith("^"):
            _refuse(function.results, reference)
    _connect(function.results, returned, arguments, resolve)
    for name in sorted(proto.control_ret.values()):
        output = function.get(name)
        if output is None:
            raise InvalidInputError(
                ErrorReason.MISSING_INPUT,
                f"Function {function.name!r} has the control output {name!r}, which does not "
                "exist. Remove it from `control_ret`, or export the model again.",
            )
        function.control_outputs.append(output)
    function.pinned = dict.fromkeys(
        [*function.arguments, function.results, *function.control_outputs]
    )


def _argument_protos(function: Function) -> Iterable[NodeDef]:
    for index, arg in enumerate(function.proto.signature.input_arg):
        declared = function.proto.arg_attr.get(index)
        attributes = dict(declared.attr if declared else {}, T=AttrValue(type=arg.type))
        yield NodeDef(name=arg.name, op="_Arg", attr=attributes)


class _Outputs:
    """Reads the `node:output:index` by which a function's body names a tensor."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._opaque_ports: dict[str, int] = {}

    def resolve(self, reference: str) -> Tensor | None:
        name, _, output = reference.partition(":")
        node = self._function.get(name)
        if node is None:
            return None
        if node.op == "_Arg":
            return self._opaque(node, output) if output else Tensor(node)
        op = self._function.graph.op(node.op)
        if op and output in op.output_names:
            return Tensor(node, op.output_names.index(output))
        match = _OUTPUT.fullmatch(output)
        if match is None or op is None:
            return match and self._opaque(node, output)
        first = 0
        for arg in op.definition.output_arg:
            length = attrs.length_of(arg, node.proto, op.definition)
            if length is None:
                return self._opaque(node, output)
            if arg.name == match[1]:
                if match[2] is None and length != 1:
                    # One reference stands for a whole list of inputs.
                    self._function.is_template = True
                    return self._opaque(node, output)
                index = int(match[2] or 0)
                return Tensor(node, first + index) if index < length else None
            first += length
        return None

    def _opaque(self, node: Node, output: str) -> Tensor:
        port = self._opaque_ports.setdefault(output, -1 - len(self._opaque_ports))
        self._function.opaque_outputs[port] = output
        return Tensor(node, port)
