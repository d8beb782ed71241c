"""Unsharing: signatures get their own copies of shared nodes, so one session can run both."""

from __future__ import annotations

import copy

from graphwright_rewriters.graph import Graph, Node, Tensor, edits
from graphwright_rewriters.graph.ir import SignatureTensors
from graphwright_rewriters.graph.walk import ancestors, in_order, reach


def separate_twins(graph: Graph) -> None:
    """Only what depends on the inputs is copied. In TensorFlow 2's layout that is one call."""
    for twin in graph.shared_signatures:
        _separate(twin)
    graph.shared_signatures = []


def _separate(twin: SignatureTensors) -> None:
    inputs = [n for n, _ in twin.inputs if n.is_live and n.op == "PlaceholderWithDefault"]
    outputs = dict.fromkeys(node for node, _ in twin.outputs if node.is_live)
    needed, ends = ancestors(outputs), {*inputs, *outputs}
    shared = in_order(n for n in reach(inputs, Node.successors) if n in needed and n not in ends)
    copies = {node: edits.copy_node(node, f"{node.name}/twin") for node in shared}
    own = dict.fromkeys([*copies.values(), *outputs])
    for node in own:
        edits.set_inputs(node, [Tensor(copies.get(n, n), port) for n, port in node.inputs])
        for source in [source for source in node.controls if source in copies]:
            edits.remove_control(node, source)
            edits.add_control(node, copies[source])
    for node in inputs:
        [default] = node.inputs
        for use in [use for use in node.uses if use.node not in own]:
            edits.set_input(use, default)
        for user in [user for user in node.control_users if user not in own]:
            edits.remove_control(user, node)
            edits.add_control(user, default.node)
        edits.redefine(node, "Placeholder", [], copy.copy(node.proto).attr)
