from __future__ import annotations

from dataclasses import dataclass

from graphwright_rewriters.analysis.effects import EffectAnalysis
from graphwright_rewriters.graph import Graph, Node, edits
from graphwright_rewriters.graph.walk import reach
from graphwright_rewriters.passes.base import GraphPass, Log
from graphwright_rewriters.passes.inference._prerequisites import FLOW_OPS, is_worth_waiting_for

_SILENT_OPS = ("Assert", "PrintV2")
_FORWARDING_OPS = ("CheckNumerics", "CheckNumericsV2", "Print")
_DEBUG_OPS = (*_SILENT_OPS, *_FORWARDING_OPS)


@dataclass(frozen=True)
class StripDebug(GraphPass):
    """Remove assertions, numeric checks and prints.

    `Assert` and `PrintV2` become `NoOp`, and `CheckNumerics` and `Print` become `Identity`. Follow
    the pass with `remove_identities` and `prune`, which remove those and what only they needed.
    The model then accepts inputs that it used to reject, so no preset includes this pass.
    """

    name = "strip_debug"

    def run(self, graph: Graph, log: Log) -> None:
        effects = EffectAnalysis(graph)

        def orders_others(node: Node) -> bool:
            return node.op in FLOW_OPS or is_worth_waiting_for(node, effects)

        for scope in graph.scopes():
            sources = (node for node in scope if node.op not in _DEBUG_OPS and orders_others(node))
            ordered = reach(sources, Node.successors)
            for node in scope.with_op(*_DEBUG_OPS):
                if not edits.is_well_formed(node):
                    log.declined(node, "it lacks inputs or attributes that its op takes")
                    continue
                log.changed(f"{node.op} nodes stripped")
                count = int(node.op in _FORWARDING_OPS)
                # An input that follows an effect, or is in a branch, lives on as a control edge.
                awaited = [tensor for tensor in node.inputs[count:] if tensor.node in ordered]
                scope.set_inputs(node, [*node.inputs[:count], *awaited])
                if count:
                    edits.become_identity(node, node.inputs[0])
                else:
                    edits.redefine(node, "NoOp", [], {})
