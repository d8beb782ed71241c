"""Dead branch elimination: removing the branches that a `Switch` never takes."""

from __future__ import annotations

from collections.abc import Callable, Collection

from graphwright_rewriters.analysis.outputs import is_leftover
from graphwright_rewriters.graph import Node, Scope, Tensor
from graphwright_rewriters.graph.interface import fed_nodes
from graphwright_rewriters.graph.traits import MERGE_OPS, NEXT_ITERATION_OPS
from graphwright_rewriters.graph.walk import reach, topological_order
from graphwright_rewriters.passes.inference._selectors import ConditionValues
from graphwright_rewriters.rewriting import Builder, Rewriter

# Sparing some branches can bring up new obstacles. A bound on the rounds keeps the time linear.
_MAX_ROUNDS = 4


def taken_ports(scope: Scope, selectors: ConditionValues) -> dict[Node, int]:
    """The port that each `Switch` always takes, also where an earlier branch decides it."""
    paths = _Paths({}, fed_nodes(scope.graph))
    for node in topological_order(scope):
        paths.visit(node)
        selectors.evaluate(node)
        if node.op in ("Switch", "RefSwitch") and node.is_well_formed:
            value = selectors.value(node.inputs[1])
            if value is not None and value.dtype.kind == "b":
                paths.taken[node] = int(value)
        elif node.op == "Merge":
            live = [tensor for tensor in node.inputs if not paths.is_dead(tensor)]
            if len(live) == 1 and live[0].node.op not in NEXT_ITERATION_OPS:
                selectors.forward(node, live[0])
    return paths.taken


def resolve_switches(
    scope: Scope, taken: dict[Node, int], changes_state: Callable[[Node], bool], rewriter: Rewriter
) -> None:
    """Resolve each `Switch` in `taken`, which gives the port that its input always goes to."""
    for _ in range(_MAX_ROUNDS):
        if not taken:
            return
        branches = _DeadBranches(scope, taken)
        obstacles = branches.obstacles(changes_state)
        if not obstacles:
            branches.remove(rewriter)
            return
        for reason, nodes in obstacles.items():
            for node in reach(nodes, branches.causes):
                if taken.pop(node, None) is not None:
                    rewriter.declined(node, reason)
    for node in taken:
        rewriter.declined(node, "its branch is entangled with others that have to stay")


class _Paths:
    """The nodes that never run. It is shown them in topological order."""

    def __init__(self, taken: dict[Node, int], fed: Collection[Node] = ()) -> None:
        self.taken = taken
        self.dead: dict[Node, None] = {}
        self._fed = fed

    def visit(self, node: Node) -> None:
        if node.op in MERGE_OPS:
            entries = [t for t in node.inputs if t.node.op not in NEXT_ITERATION_OPS]
            never_runs = bool(entries) and all(map(self.is_dead, entries))
        else:
            never_runs = node.op != "ControlTrigger" and bool(self.causes(node))
        if never_runs and node not in self._fed:
            self.dead[node] = None

    def is_dead(self, tensor: Tensor) -> bool:
        node, port = tensor
        return node in self.dead or (self.taken.get(node, port) != port and node not in self._fed)

    def causes(self, node: Node) -> list[Node]:
        """The sources of the edges into a node that never deliver."""
        sources = [tensor.node for tensor in node.inputs if self.is_dead(tensor)]
        return [*sources, *(source for source in node.controls if source in self.dead)]


class _DeadBranches(_Paths):
    def __init__(self, scope: Scope, taken: dict[Node, int]) -> None:
        super().__init__(dict(taken))
        self._scope = scope
        self._order = topological_order(scope)
        for node in self._order:
            self.visit(node)
        self._joins = [node for node in self._order if node not in self.dead and self.causes(node)]

    def obstacles(self, changes_state: Callable[[Node], bool]) -> dict[str, list[Node]]:
        """For each reason against the removal, the nodes whose dead sources must stay."""
        found = {
            "an input or an output is in the branch that is not taken": [
                node for node in self.dead if node in self._scope.pinned and not _is_spare(node)
            ],
            "a node that joins its branches cannot do without the one that is not taken": [
                node for node in self._joins if not self._can_narrow(node)
            ],
            "a write before it runs only for the sake of the branch that is not taken": (
                self._joins_that_keep_writes(changes_state)
            ),
        }
        return {reason: nodes for reason, nodes in found.items() if nodes}

    def remove(self, rewriter: Rewriter) -> None:
        for merge in self._joins:
            self._narrow(merge, rewriter)
        graph = self._scope.graph
        if self._scope is graph.main:
            graph.outputs = [tensor for tensor in graph.outputs if tensor.node not in self.dead]
        for node in self.dead:
            self._scope.pinned.pop(node, None)
        rewriter.remove(self.dead)
        rewriter.changed("dead nodes removed", len(self.dead))
        for node in self._order:
            if node in self.taken and node not in self.dead:
                rewriter.replace_all_uses(Tensor(node, 1), Tensor(node))
                _forward(node, rewriter)
        rewriter.changed("switches resolved", len(self.taken))

    def _live_slots(self, node: Node) -> list[int]:
        return [slot for slot, tensor in enumerate(node.inputs) if not self.is_dead(tensor)]

    def _live_predecessors(self, node: Node) -> list[Node]:
        sources = [node.inputs[slot].node for slot in self._live_slots(node)]
        return [*sources, *(source for source in node.controls if source not in self.dead)]

    def _can_narrow(self, node: Node) -> bool:
        if node.op not in ("Merge", "RefMerge") or not node.is_well_formed:
            return False
        if any(tensor.node.op in NEXT_ITERATION_OPS for tensor in node.inputs):
            return False
        index, graph = Tensor(node, 1), self._scope.graph
        if node in self._scope.pinned and index in (*graph.inputs, *graph.outputs):
            return False
        return not index.uses or len(self._live_slots(node)) == 1

    def _joins_that_keep_writes(self, changes_state: Callable[[Node], bool]) -> list[Node]:
        """The joins through whose dead inputs alone an output makes a live write run."""
        sources = (source for node in self._joins for source in self.causes(node))
        upstream = reach(sources, Node.predecessors)
        writes = [node for node in upstream if node not in self.dead and changes_state(node)]
        if not writes:
            return []
        lost: dict[Node, None] = {}
        for root in self._scope.pinned:
            before = reach([root], Node.predecessors)
            after = reach([root], self._live_predecessors)
            lost.update((node, None) for node in writes if node in before and node not in after)
        downstream = reach(lost, Node.successors)
        return [node for node in self._joins if node in downstream]

    def _narrow(self, merge: Node, rewriter: Rewriter) -> None:
        build, slots = Builder(merge), self._live_slots(merge)
        if Tensor(merge, 1).uses:
            index = rewriter.add(self._scope, build.integers(slots[0], "index").after([merge]))
            rewriter.replace_all_uses(Tensor(merge, 1), Tensor(index))
        for source in [source for source in merge.controls if source in self.dead]:
            rewriter.remove_control(merge, source)
        rewriter.set_inputs(merge, [merge.inputs[slot] for slot in slots])
        merge.edit_attrs()["N"].i = len(slots)
        # Unlike an Identity, a Merge runs even if a node that it waits for does not.
        if len(slots) == 1 and not merge.controls:
            _forward(merge, rewriter)


def _is_spare(node: Node) -> bool:
    """`tf.cond` leaves a pivot in each branch, which is an output only if none are named."""
    return node in node.scope.graph.spare_outputs and is_leftover(node)


def _forward(node: Node, rewriter: Rewriter) -> None:
    op = "RefIdentity" if node.op.startswith("Ref") else "Identity"
    rewriter.replace(node, Builder(node).op(op, node.inputs[0], T=node.attr("T")))
