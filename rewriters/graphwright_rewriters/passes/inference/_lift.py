"""For `store_weights`: constants move from loops and branches to the top level."""

from __future__ import annotations

from graphwright_rewriters.analysis.frames import is_nested
from graphwright_rewriters.analysis.loops import loop_of
from graphwright_rewriters.graph import Function, Graph, Node, Scope, Tensor
from graphwright_rewriters.graph.calls import calls_of, externally_called, is_call
from graphwright_rewriters.graph.handles import call_sites
from graphwright_rewriters.graph.marks import is_compiled
from graphwright_rewriters.graph.traits import FUNCTIONAL_OPS
from graphwright_rewriters.rewriting import Builder, Rewriter
from graphwright_rewriters.rewriting.functions import free_constants, pass_to_branches
from graphwright_rewriters.rewriting.loops import add_variables


def lift_constants(rewriter: Rewriter, max_bytes: int) -> None:
    """Those that are larger. One that the outer scope has already is not added again."""
    graph, facts = rewriter.graph, rewriter.facts
    known: dict[Scope, dict[bytes, Tensor]] = {}
    for node, function in reversed(_nested_functions(graph)):
        if not (constants := free_constants(function, max_bytes, facts)):
            continue
        if node.scope not in known:
            own = free_constants(node.scope, max_bytes, facts)
            known[node.scope] = {_value_of(each): Tensor(each) for each in own}
        outer, tensors = known[node.scope], []
        for constant in constants:
            if (value := _value_of(constant)) not in outer:
                outer[value] = rewriter.tensor(
                    node.scope, Builder.like(constant).named(constant.name)
                )
            tensors.append(outer[value])
        loop = loop_of(node)
        arguments = (
            add_variables(loop, tensors, rewriter)
            if loop
            else pass_to_branches(node, tensors)[function]
        )
        for constant, argument in zip(constants, arguments, strict=True):
            rewriter.replace_all_uses(Tensor(constant), argument)
        rewriter.remove(constants)
        rewriter.changed("weights moved out of loops and branches", len(constants))


def _nested_functions(graph: Graph) -> list[tuple[Node, Function]]:
    """The bodies and branches that only one node runs, each after the one that holds that node."""
    if not graph.main.has_op(*FUNCTIONAL_OPS):
        return []
    sites, shared = call_sites(graph), externally_called(graph)
    scopes, found = [graph.main], []
    for scope in scopes:
        for node in scope.with_op(*FUNCTIONAL_OPS):
            call = calls_of(node)
            if not call or is_call(node) or is_compiled(node.proto) or is_nested(node):
                continue
            fits = node.is_well_formed and (loop_of(node) or not call.is_loop)
            if fits and all(len(sites[f]) == 1 and f.name not in shared for f in call.functions):
                own = [function for function in call.returning if not function.is_template]
                found += [(node, function) for function in own]
                scopes += own
    return found


def _value_of(constant: Node) -> bytes:
    """That of a weight is a digest."""
    return bytes(constant.proto.attr["value"].SerializeToString(deterministic=True))
