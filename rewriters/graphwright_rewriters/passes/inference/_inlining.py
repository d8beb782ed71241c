"""Replacing one call with a copy of its function's body."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.types_pb2 import DT_RESOURCE

from graphwright_rewriters.analysis.frames import branch_depths, loop_depths
from graphwright_rewriters.graph import Function, Node, Scope, Tensor
from graphwright_rewriters.graph.walk import ENTER_OPS, SWITCH_OPS, reach
from graphwright_rewriters.passes._marks import drop_call_attrs
from graphwright_rewriters.passes.inference._call_paths import is_weight

_COLOCATION_PREFIX = b"loc:@"


class Body:
    """The part of a function that a call runs, as the function stands now."""

    def __init__(self, function: Function, has_effect: Callable[[Node], bool]) -> None:
        self.function = function
        self.has_switches = any(function.with_op(*SWITCH_OPS, *ENTER_OPS))
        self._effects = [node for node in function if has_effect(node)]
        self._required = list(dict.fromkeys([*function.control_outputs, *self._effects]))
        # To wait for a node in a branch or a loop would put the call's outputs there too.
        nested = branch_depths(function) | loop_depths(function)
        self._awaited = [node for node in self._required if node not in nested]
        self._needed = reach([function.results, *self._awaited], Node.predecessors)
        ends = {*function.arguments, function.results}
        self._nodes = [node for node in function if node in self._needed and node not in ends]
        self._weights: dict[tuple[Node, Scope, str], Node] = {}

    def refusal(self) -> str | None:
        """Why a copy would not do what the function does."""
        if any(node not in self._needed for node in self._required):
            return "an effect in a branch or a loop of its function leads to no result"
        if any(port < 0 for node in self._needed for _, port in node.inputs):
            return "its function reads the outputs of an unknown op, whose order is not known"
        if any(node.attr("shared_name") == b"" for node in self._nodes):
            return "its function makes an unnamed resource, which copies would not share"
        return None

    def replace(self, call: Node, *, must_wait: bool) -> list[Node]:
        """Copy the body to a call, which then only hands on the results. Returns the copies.

        `must_wait` says that no copy may run before the call would have started: it may be inside
        a Switch/Merge branch or loop, or be passed a tensor that a write can change.
        """
        scope, function = call.scope, self.function
        must_wait |= self.has_switches
        copies = {
            node: self._shared(node, call)
            if is_weight(node) and not must_wait
            else _copy(node, call)
            for node in self._nodes
        }
        added = list(copies.values())
        passed = list(map(_receive, function.arguments, [call] * len(call.inputs), call.inputs))
        start = scope.add("NoOp", f"{call.name}/start", controls=[*passed, *call.controls])
        if must_wait:
            passed = [scope.add("Identity", n.name, [Tensor(n)], _type_of(n)) for n in passed]
            held_back = [*passed, *(copies[n] for n in self._nodes if not n.predecessors())]
        else:
            # Pure nodes may run early, which leaves constants free to be folded.
            held_back = [copies[node] for node in self._effects]
        copies.update(zip(function.arguments, passed, strict=True))

        def copied(tensors: Iterable[Tensor]) -> list[Tensor]:
            return [Tensor(copies[node], port) for node, port in tensors]

        for node in self._nodes:
            scope.set_inputs(copies[node], copied(node.inputs))
            for source in node.controls:
                scope.add_control(copies[node], copies[source])
            if "_class" in node.proto.attr:
                _rename_colocation(node, copies)
        for node in held_back:
            scope.add_control(node, start)
        _hand_on(call, copied(function.results.inputs))
        for source in list(call.controls):
            scope.remove_control(call, source)
        for source in (start, *(copies[node] for node in self._awaited)):
            scope.add_control(call, source)
        return added

    def _shared(self, weight: Node, call: Node) -> Node:
        key = weight, call.scope, call.device
        if key not in self._weights:
            self._weights[key] = _copy(weight, call)
        return self._weights[key]


def _copy(node: Node, call: Node) -> Node:
    name, device = f"{call.name}/{node.name}", node.device or call.device
    copy = call.scope.add(node.op, name, attrs=dict(node.proto.attr), device=device)
    if node.proto.HasField("experimental_type"):
        copy.proto.experimental_type.CopyFrom(node.proto.experimental_type)
    if node.op in ENTER_OPS:
        frame = copy.proto.attr["frame_name"]
        frame.s = f"{call.name}/".encode() + frame.s
    return copy


def _receive(argument: Node, call: Node, tensor: Tensor) -> Node:
    """An `Identity` of an input: unlike a `Switch` or a fed node, it can be waited for."""
    # A reference variable is read when the call starts, which is after its control inputs.
    may_be_reference = tensor.node.op_def is None or tensor.dtype != argument.attr("T")
    return call.scope.add(
        "Identity",
        f"{call.name}/{argument.name}",
        [tensor],
        _type_of(argument),
        controls=call.controls if may_be_reference else (),
        device="" if argument.attr("T") == DT_RESOURCE else tensor.node.device,
    )


def _type_of(node: Node) -> dict[str, AttrValue]:
    return {"T": node.proto.attr["T"]}


def _rename_colocation(node: Node, copies: dict[Node, Node]) -> None:
    groups = node.proto.attr["_class"].list.s
    names = (group.removeprefix(_COLOCATION_PREFIX).decode(errors="replace") for group in groups)
    peers = [copies[peer] for peer in map(node.scope.get, names) if peer in copies]
    attributes = copies[node].proto.attr
    attributes["_class"].list.s[:] = [_COLOCATION_PREFIX + peer.name.encode() for peer in peers]
    if not peers:
        del attributes["_class"]


def _hand_on(call: Node, results: list[Tensor]) -> None:
    dtypes = call.output_dtypes or []
    drop_call_attrs(call)
    if not results:
        call.scope.redefine(call, "NoOp", [], {})
    elif len(results) == 1:
        call.scope.redefine(call, "Identity", results, {"T": AttrValue(type=dtypes[0])})
    else:
        call.scope.redefine(call, "IdentityN", results, {"T": AttrValue(list={"type": dtypes})})
