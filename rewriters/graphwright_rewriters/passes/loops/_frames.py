"""Functionalization: a Switch/Merge loop becomes a `While`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.types_pb2 import DT_BOOL

from graphwright_rewriters.graph import Function, Node, Tensor
from graphwright_rewriters.graph.attrs import is_handle
from graphwright_rewriters.graph.walk import reach
from graphwright_rewriters.rewriting import Builder, Facts, Rewriter
from graphwright_rewriters.rewriting.functions import LOWERED_ATTR, copy_nodes, naming, new_function


@dataclass
class Frame:
    """A loop with no other inside. Its variables are its `Merge` and constant `Enter` nodes."""

    loop_cond: Node
    switches: dict[Node, Node]
    """With the `Merge` that each one reads."""
    nodes: dict[Node, None] = field(default_factory=dict)

    @classmethod
    def of(cls, loop_cond: Node) -> Frame:
        frame = cls(loop_cond, {user: user.inputs[0].node for user, _ in loop_cond.uses})
        frame.nodes = reach(
            [loop_cond, *frame.switches], lambda n: () if n.op == "Enter" else n.predecessors()
        )
        return frame

    @property
    def merges(self) -> list[Node]:
        return [node for node in self.nodes if _is_variable(node)]

    @property
    def constants(self) -> list[Node]:
        return [node for node in self.nodes if node.op == "Enter" and node.attr("is_constant")]

    @property
    def exits(self) -> list[Node]:
        return [user for switch in self.switches for user, _ in Tensor(switch).uses]

    def refusal(self, facts: Facts) -> str | None:
        nodes, merges, exits = self.nodes, self.merges, self.exits
        dtypes = {dtype for node in nodes for dtype in node.output_dtypes or ()}
        if any(map(is_handle, dtypes)):
            return "it uses a variable, a table or another resource"
        if not all(facts.is_plain(node) and node not in node.scope.pinned for node in nodes):
            return "a node inside it is fed, fetched or unknown"
        is_regular = (
            merges
            and all(
                sorted(t.node.op for t in m.inputs) == ["Enter", "NextIteration"] for m in merges
            )
            and all(s.op == "Switch" and merge in merges for s, merge in self.switches.items())
            and all(node.op == "Exit" and node.is_well_formed for node in exits)
            and not any(node.controls for node in (*merges, *self.switches, *exits))
            and not any(Tensor(merge, 1).uses for merge in merges)
            and sum(node.op == "LoopCond" for node in nodes) == 1
            and sum(node.op == "Enter" for node in nodes) == len(merges) + len(self.constants)
            and all(user in nodes or user in exits for node in nodes for user in node.successors())
        )
        if not is_regular:
            return "it is not laid out as `tf.while_loop` does it"
        if not all(node.is_pure for node in self.behind([self.loop_cond]) if node.op != "LoopCond"):
            return "its condition has effects"
        return None

    def behind(self, roots: list[Node]) -> dict[Node, None]:
        """What one iteration runs for these nodes."""

        def inner(node: Node) -> list[Node]:
            sources = (n for n in node.predecessors() if n not in self.switches)
            return [n for n in sources if n.op != "Enter" and not _is_variable(n)]

        return reach(roots, inner)


def functionalize(frame: Frame, rewriter: Rewriter) -> None:
    merges, constants = frame.merges, frame.constants
    enters = [*(_source(merge, "Enter") for merge in merges), *constants]
    slots = {node: slot for slot, node in enumerate([*merges, *constants])}
    slots |= {switch: slots[merge] for switch, merge in frame.switches.items()}
    dtypes, unknown = [enter.attr("T") for enter in enters], [None] * len(enters)

    cond = new_function("loop_cond", dtypes, unknown, [DT_BOOL], rewriter)
    rewriter.set_inputs(cond.results, _copy_into(cond, [frame.loop_cond], frame, slots, rewriter))
    body = new_function("loop_body", dtypes, unknown, dtypes, rewriter)
    nexts = [_source(merge, "NextIteration") for merge in merges]
    results = _copy_into(body, nexts, frame, slots, rewriter)
    rewriter.set_inputs(body.results, [*results, *map(Tensor, body.arguments[len(merges) :])])
    body.proto.signature.is_stateful = any(node.op_def.is_stateful for node in frame.nodes)

    starts = (enter.inputs[0] for enter in enters)
    attrs: dict[str, Any] = {"cond": naming(cond), "body": naming(body), LOWERED_ATTR: True}
    attrs["parallel_iterations"] = enters[0].attr("parallel_iterations")
    new = Builder(frame.loop_cond).op("While", *starts, output_shapes=unknown, **attrs)
    waits = dict.fromkeys(source for enter in enters for source in enter.controls)
    loop = rewriter.add(frame.loop_cond.scope, new.after(waits))
    for node in frame.exits:
        result = Tensor(loop, slots[node.inputs[0].node])
        rewriter.reset(node, Builder(node).op("Identity", result))
    rewriter.remove(frame.nodes)


def _copy_into(
    function: Function,
    ends: list[Node],
    frame: Frame,
    slots: Mapping[Node, int],
    rewriter: Rewriter,
) -> list[Tensor]:
    given = {t: Tensor(function.arguments[slot]) for n, slot in slots.items() for t in n.outputs}
    copied = copy_nodes(frame.behind(ends), function, given, rewriter)
    results = [copied(Tensor(node)) for node in ends]
    for result in results:
        dtype = AttrValue(type=result.dtype)
        rewriter.redefine(result.node, "Identity", result.node.inputs, {"T": dtype})
    return results


def _is_variable(node: Node) -> bool:
    return node.op == "Merge" and any(source.op == "NextIteration" for source, _ in node.inputs)


def _source(merge: Node, op: str) -> Node:
    return next(source for source, _ in merge.inputs if source.op == op)
