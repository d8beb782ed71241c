"""The sanitizer: makes the GraphDef that TensorFlow is shown, with nothing in it that may not run.

Importing is enough to run an op: TensorFlow evaluates whatever a shape depends on.
`forbidden_nodes` finds what is off the allowlist, and `_disarm` removes what else could be abused.
`SanitizedGraph` applies both to a copy of some nodes, and `sanitize_whole` to a model for a loader.
"""

from __future__ import annotations

import itertools
import re
import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.types_pb2 import DT_FLOAT, DT_STRING
from tensorflow.core.protobuf.config_pb2 import ConfigProto, OptimizerOptions

from graphwright_rewriters.graph import Function, Graph, Node, Tensor, Use, edits
from graphwright_rewriters.graph.attrs import REF_OFFSET
from graphwright_rewriters.graph.calls import with_callers
from graphwright_rewriters.graph.exporter import store_graph
from graphwright_rewriters.graph.ir import LEGAL_NAME
from graphwright_rewriters.graph.tensors import Shape, shape_to_proto
from graphwright_rewriters.graph.traits import RESTORE_OPS, SAVE_OPS
from graphwright_rewriters.graph.values import write_constant
from graphwright_rewriters.isolation.allowlist import is_allowed, is_always_allowed
from graphwright_rewriters.isolation.stablehlo import MODULE_OP, obstacle_in

# The private attributes that decide how TensorFlow imports, optimizes, places or compiles a node.
_LOADING_ATTRS = frozenset(
    {"_XlaMustCompile", "_XlaCompile", "_XlaScope", "_XlaSeparateCompiledGradients"}
    | {"_noinline", "_nospecialize", "_grappler_do_not_remove", "_lower_using_switch_merge"}
    | {"_output_shapes", "_input_shapes", "_handle_dtypes", "_handle_shapes", "_class"}
    | {"_read_only_resource_inputs", "_disable_call_shape_inference", "_construction_context"}
)
# Without it, oneDNN's ops have no kernel.
_KERNEL_LABEL = "_kernel"
_INTERCHANGEABLE = "api_implements"

Place = tuple[str, int]
"""A tensor of a sanitized graph, as a node's name and a port."""


def unoptimized_config() -> ConfigProto:
    """Settings under which TensorFlow runs a graph as it is written."""
    config = ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = OptimizerOptions.L0
    config.graph_options.optimizer_options.global_jit_level = OptimizerOptions.OFF
    return config


def forbidden_nodes(graph: Graph, vetted: Collection[Node] = ()) -> dict[Node, None]:
    """The nodes that may not run, and those that call a function that holds one.

    The `vetted` ones hold programs of their own, which have been found harmless.
    """
    ops = {op for scope in graph.all_scopes() for op in scope.ops()}
    nodes = graph.with_op(*(op for op in ops if not is_always_allowed(op, graph)))
    found = with_callers(
        graph, (node for node in nodes if not (is_allowed(node) or node in vetted))
    )
    # `SymbolicGradient` runs a function's registered gradient, which no node names.
    if any(node.scope is not graph.main for node in found) and graph.proto.library.gradient:
        found |= with_callers(graph, graph.with_op("SymbolicGradient"))
    return found


class SanitizedGraph:
    """A copy of some nodes of one scope, as a top-level graph that is safe to import.

    A tensor that the nodes read from elsewhere becomes a placeholder, as does each tensor in
    `stand_ins`, with the shape given there. Devices are left behind, and so are private attributes,
    except that `as_deployed` keeps those that change how the graph loads or compiles.
    With `keep_handles`, large constants stay out of line, for `Imported` to resolve.
    """

    def __init__(
        self,
        graph: Graph,
        nodes: Iterable[Node],
        forbidden: Collection[Node],
        stand_ins: Mapping[Tensor, Shape | None],
        *,
        as_deployed: bool = False,
        keep_handles: bool = False,
    ) -> None:
        self.graph_def = GraphDef(versions=graph.proto.versions)
        self.protos: dict[Node, NodeDef] = {}
        self._names: dict[Node, str] = {}
        self._placeholders: dict[Tensor, str] = {}
        self._graph = graph
        self._as_deployed = as_deployed
        self._resolves_handles = bool(graph.weights) and not keep_handles
        for node in nodes:
            if node not in forbidden and node.op != "_Arg":
                proto = self.protos[node] = self.graph_def.node.add()
                proto.CopyFrom(node.proto)
                self._names[node] = node.name
                if not LEGAL_NAME.fullmatch(node.name):
                    proto.name = self._names[node] = self.spare_name(node)
        for tensor, shape in stand_ins.items():
            self._add_placeholder(tensor, shape)
        for node, proto in self.protos.items():
            references = list(map(self._reference, node.inputs))
            if node.controls:
                references += [f"^{self._names[c]}" for c in node.controls if c in self._names]
            proto.input[:] = references
            if node.op == "_Retval":
                proto.op = "Identity"
                proto.attr.pop("index", None)
        if as_deployed:
            self._drop_colocations_outside()
        self._copy_functions(forbidden)
        for proto in all_nodes(self.graph_def):
            self._clean(proto)
        _disarm(self.graph_def, as_deployed=as_deployed)

    def locate(self, tensor: Tensor) -> Place | None:
        """The name and port that stand for a tensor here, if any do."""
        if tensor in self._placeholders:
            return self._placeholders[tensor], 0
        name = self._names.get(tensor.node)
        return None if name is None else (name, tensor.port)

    def _reference(self, tensor: Tensor) -> str:
        name, port = self.locate(tensor) or (self._add_placeholder(tensor, None), 0)
        return f"{name}:{port}" if port else name

    def _add_placeholder(self, tensor: Tensor, shape: Shape | None) -> str:
        name = self._placeholders[tensor] = self.spare_name(tensor.node)
        # Unlike `Placeholder`, this op takes an empty shape for a scalar in a graph of any age.
        legacy_scalar = shape == () and self.graph_def.versions.producer < 23
        op = "PlaceholderV2" if legacy_scalar else "Placeholder"
        attrs = self.graph_def.node.add(name=name, op=op).attr
        attrs["dtype"].type = (tensor.dtype or DT_FLOAT) % REF_OFFSET
        attrs["shape"].shape.CopyFrom(shape_to_proto(shape))
        return name

    def spare_name(self, node: Node) -> str:
        """A name for the next node to be added, which tells what node it is for."""
        legible = re.sub(r"[^A-Za-z0-9_./-]", "-", node.name[:200])
        name = f"{len(self.graph_def.node)}/{legible}"
        while node.scope.get(name):
            name += "_"
        return name

    def _copy_functions(self, forbidden: Collection[Node]) -> None:
        library = self.graph_def.library
        for function in self._functions_in_reach().values():
            if any(node in forbidden for node in function):
                continue
            store_graph(self._graph)
            proto = library.function.add()
            proto.CopyFrom(function.proto)
            if self._as_deployed:
                for owner in (proto, *proto.arg_attr.values()):
                    self._drop_private(owner.attr)
            else:
                proto.ClearField("attr")
                proto.ClearField("arg_attr")
        library.gradient.extend(self._graph.proto.library.gradient)

    def _functions_in_reach(self) -> dict[str, Function]:
        """Grappler may swap a function for any other that implements the same thing."""
        graph = self._graph
        reached = graph.reachable_functions(self.protos)
        roles = set(filter(None, map(_role_of, reached.values()))) if self._as_deployed else ()
        twins = [name for name, body in graph.functions.items() if _role_of(body) in roles]
        return graph.reachable_functions(self.protos, twins) if twins else reached

    def _drop_colocations_outside(self) -> None:
        present = {f"loc:@{name}".encode() for name in self._names.values()}
        for proto in self.protos.values():
            if "_class" in proto.attr:
                groups = proto.attr["_class"].list.s
                groups[:] = [group for group in groups if group in present]

    def _clean(self, proto: NodeDef) -> None:
        attributes = proto.attr
        self._drop_private(attributes)
        if self._resolves_handles and proto.op == "Const" and "value" in attributes:
            tensor = attributes["value"].tensor
            if weight := self._graph.weights.get(tensor.tensor_content):
                tensor.tensor_content = bytes(weight.view())

    def _drop_private(self, attributes: Any) -> None:
        for name in list(attributes):
            is_kept = name == _KERNEL_LABEL or (self._as_deployed and name in _LOADING_ATTRS)
            if name.startswith("_") and not is_kept:
                del attributes[name]


def sanitize_whole(graph: Graph, checkpoint: str) -> Node | None:
    """In place, for a loader, which imports every function. Gives a node that may not run, if any.

    The saver is made harmless: it writes nothing, and reads the `checkpoint` alone.
    """
    kernels = [
        node
        for node in graph.with_op(*SAVE_OPS, *RESTORE_OPS)
        if node.is_well_formed and node.op not in graph.functions
    ]
    for node in kernels:
        if node.op in SAVE_OPS:
            edits.redefine(node, "NoOp", [])
        else:
            # Nothing in the model can know this name, and so have another path fed to it.
            path = edits.add_node(node.scope, "Const", f"checkpoint_{secrets.token_hex(8)}")
            write_constant(path, np.array(checkpoint.encode(), object), DT_STRING)
            edits.set_input(Use(node, 0), Tensor(path))
    vetted = {*kernels, *harmless_modules(graph)}
    refused = (node for node in forbidden_nodes(graph, vetted) if node not in vetted)
    culprit = next((node for node in refused if not is_allowed(node)), None)
    _disarm(store_graph(graph), as_deployed=True)
    return culprit


def empty_unused_functions(graph: Graph, setup_ops: Collection[str]) -> None:
    """Those with a forbidden op that the top level never calls, such as a method for logging.

    Each keeps its signature, and its results are placeholders, on which a call fails. A function
    is not emptied for the saver's ops or the `setup_ops`, since Python's loader may call it.
    """
    spared = {*setup_ops, *SAVE_OPS, *RESTORE_OPS, MODULE_OP}
    scopes = {n.scope.name for n in forbidden_nodes(graph) if not (n.op in spared or is_allowed(n))}
    unused = scopes - graph.reachable_functions(graph.main).keys()
    for function in (f for f in store_graph(graph).library.function if f.signature.name in unused):
        for field in ("node_def", "ret", "control_ret"):
            function.ClearField(field)
        function.signature.ClearField("control_output")
        for result in function.signature.output_arg:
            name, dtype = f"unset_{secrets.token_hex(8)}", {"type": result.type}
            function.node_def.add(name=name, op="Placeholder", attr={"dtype": dtype})
            function.ret[result.name] = f"{name}:output:0"


def harmless_modules(graph: Graph) -> list[Node]:
    """Those whose StableHLO programs pass the allowlist. Only a process that can be lost asks."""
    return [node for node in graph.with_op(MODULE_OP) if not obstacle_in(node)]


def all_nodes(graph_def: GraphDef) -> Iterator[NodeDef]:
    return itertools.chain(graph_def.node, *(f.node_def for f in graph_def.library.function))


def _disarm(graph_def: GraphDef, *, as_deployed: bool) -> None:
    for proto in all_nodes(graph_def):
        proto.device = ""  # It may name another host.
        if proto.op.endswith("PartitionedCall"):
            _reset_call_settings(proto, as_deployed=as_deployed)
    # `SymbolicGradient` would run whatever op one of these names.
    gradients, known = graph_def.library.gradient, graph_def.library.function
    names = {function.signature.name for function in known} if gradients else set()
    for index in reversed(range(len(gradients))):
        if not {gradients[index].function_name, gradients[index].gradient_func} <= names:
            del gradients[index]


def _reset_call_settings(proto: NodeDef, *, as_deployed: bool) -> None:
    """A call may bring settings of its own, which can name optimizers to load."""
    attributes = proto.attr
    attributes["config"].s = b""
    if as_deployed:
        attributes["config_proto"].s = _stock_optimizers(attributes["config_proto"].s)
    else:
        attributes["executor_type"].s = b""
        attributes["config_proto"].s = unoptimized_config().SerializeToString()


def _role_of(function: Function) -> bytes:
    attributes = function.proto.attr
    return bytes(attributes[_INTERCHANGEABLE].s) if _INTERCHANGEABLE in attributes else b""


def _stock_optimizers(config: bytes) -> bytes:
    """Of a call's own settings, those that turn TensorFlow's stock optimizers on and off."""
    try:
        options = ConfigProto.FromString(config).graph_options.rewrite_options
    except DecodeError:
        return config  # TensorFlow refuses it too.
    options.ClearField("optimizers")
    options.ClearField("custom_optimizers")
    return bytes(ConfigProto(graph_options={"rewrite_options": options}).SerializeToString())
