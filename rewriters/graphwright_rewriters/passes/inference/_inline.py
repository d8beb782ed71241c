"""Replacing one call with a copy of its function's body."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tensorflow.core.framework.types_pb2 import DT_RESOURCE

from graphwright_rewriters.analysis.frames import nested_nodes
from graphwright_rewriters.graph import Function, Node, Scope, Tensor
from graphwright_rewriters.graph.exporter import COLOCATION_PREFIX, colocated_names
from graphwright_rewriters.graph.traits import ENTER_OPS, SWITCH_OPS
from graphwright_rewriters.graph.walk import reach
from graphwright_rewriters.passes.inference._call_paths import is_weight
from graphwright_rewriters.rewriting import Builder, New, Rewriter


class InlinableBody:
    """The part of a function that a call runs, as the function stands now."""

    def __init__(self, function: Function, has_effect: Callable[[Node], bool]) -> None:
        self.function = function
        self.has_switches = function.has_op(*SWITCH_OPS, *ENTER_OPS)
        self._effects = [node for node in function if has_effect(node)]
        self._required = list(dict.fromkeys([*function.control_outputs, *self._effects]))
        # To wait for a node in a branch or a loop would put the call's outputs there too.
        nested = nested_nodes(function)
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
        if any(not node.is_pure and node.attr("shared_name") == b"" for node in self._nodes):
            return "its function makes an unnamed resource, which copies would not share"
        return None

    def inline(self, call: Node, rewriter: Rewriter, *, must_wait: bool) -> list[Node]:
        """Copy the body to a call, which then only hands on the results. Returns the copies.

        `must_wait` says that no copy may run before the call would have started: it may be inside
        a Switch/Merge branch or loop, or be passed a tensor that a write can change.
        """
        scope, function, build = call.scope, self.function, Builder(call)
        must_wait |= self.has_switches
        copies = {
            node: self._shared(node, call, rewriter)
            if not must_wait and is_weight(node)
            else _copy(node, call, rewriter)
            for node in self._nodes
        }
        added = list(copies.values())
        received = map(_receive, function.arguments, [call] * len(call.inputs), call.inputs)
        passed = [rewriter.add(scope, new) for new in received]
        waits = [*passed, *call.controls]
        start = rewriter.add(scope, build.op("NoOp", role="start").on("").after(waits))
        if must_wait:
            held = (build.op("Identity", Tensor(node)).named(node.name).on("") for node in passed)
            passed = [rewriter.add(scope, new) for new in held]
            held_back = [*passed, *(copies[n] for n in self._nodes if not n.predecessors())]
        else:
            # Pure nodes may run early, which leaves constants free to be folded.
            held_back = [copies[node] for node in self._effects]
        copies.update(zip(function.arguments, passed, strict=True))

        def copied(tensors: Iterable[Tensor]) -> list[Tensor]:
            return [Tensor(copies[node], port) for node, port in tensors]

        for node in self._nodes:
            rewriter.set_inputs(copies[node], copied(node.inputs))
            for source in node.controls:
                rewriter.add_control(copies[node], copies[source])
            if "_class" in node.proto.attr:
                _rename_colocation(node, copies)
        for node in held_back:
            rewriter.add_control(node, start)
        results = build.forward(copied(function.results.inputs), call.output_dtypes or ())
        rewriter.reset(call, results.after([start, *(copies[node] for node in self._awaited)]))
        return added

    def _shared(self, weight: Node, call: Node, rewriter: Rewriter) -> Node:
        key = weight, call.scope, call.device
        if key not in self._weights:
            self._weights[key] = _copy(weight, call, rewriter)
        return self._weights[key]


def _copy(node: Node, call: Node, rewriter: Rewriter) -> Node:
    copy = rewriter.copy(node, f"{call.name}/{node.name}", call.scope)
    copy.proto.device = node.device or call.device
    copy.proto.ClearField("experimental_debug_info")
    if node in rewriter.graph.may_fuse:
        rewriter.graph.may_fuse.add(copy)
    if node.op in ENTER_OPS:
        frame = copy.edit_attrs()["frame_name"]
        frame.s = f"{call.name}/".encode() + frame.s
    return copy


def _receive(argument: Node, call: Node, tensor: Tensor) -> New:
    """An `Identity` of an input: unlike a `Switch` or a fed node, it can be waited for."""
    dtype = argument.attr("T")
    # A reference variable is read when the call starts, which is after its control inputs.
    may_be_reference = tensor.node.op_def is None or tensor.dtype != dtype
    received = Builder(call).op("Identity", tensor, role=argument.name, T=dtype)
    device = "" if dtype == DT_RESOURCE else tensor.node.device
    return received.on(device).after(call.controls if may_be_reference else ())


def _rename_colocation(node: Node, copies: dict[Node, Node]) -> None:
    peers = [copies[peer] for peer in map(node.scope.get, colocated_names(node)) if peer in copies]
    attributes = copies[node].edit_attrs()
    attributes["_class"].list.s[:] = [COLOCATION_PREFIX + peer.name.encode() for peer in peers]
    if not peers:
        del attributes["_class"]
