"""The object through which every pass edits a graph."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from tensorflow.core.framework.function_pb2 import FunctionDef

from graphwright_rewriters.analysis.frames import LoopDepths
from graphwright_rewriters.graph import Graph, Node, Scope, Tensor, Use, edits, importer, marks
from graphwright_rewriters.graph.attrs import REF_OFFSET
from graphwright_rewriters.graph.tensors import Shape, shape_to_proto
from graphwright_rewriters.rewriting import materialize
from graphwright_rewriters.rewriting.builder import Builder, New, Value
from graphwright_rewriters.rewriting.control_deps import anchor, inherited_controls, is_removable
from graphwright_rewriters.rewriting.facts import Facts
from graphwright_rewriters.rewriting.log import Log
from graphwright_rewriters.rewriting.worklist import Worklist
from graphwright_rewriters.support.limits import MAX_REPEATS


class Rewriter:
    """Looks after control edges, frames, devices, pinned names, dead nodes and stale facts.

    `replace`, `reroute`, `bypass` and `merge` keep what the graph computes, if the values that they
    are given equal the old ones. The other edits are for passes whose subject is the structure.
    """

    def __init__(
        self,
        graph: Graph,
        log: Log | None = None,
        *,
        owner: Hashable = None,
        scopes: Sequence[Scope] | None = None,
        sweeps: bool = True,
    ) -> None:
        """If it `sweeps`, it removes the pure nodes that an edit leaves unused."""
        self.graph = graph
        self.log = log or Log()
        self.scopes = graph.scopes() if scopes is None else scopes
        self._owner, self._sweeps = owner, sweeps
        self._worklist: Worklist | None = None

    @cached_property
    def facts(self) -> Facts:
        return Facts(self.graph)

    # Finding work, and saying what came of it

    def nodes(self, *ops: str) -> Iterator[Node]:
        """The nodes with these ops that the pass may edit, once each, in the order of the file."""
        return (node for scope in self.scopes for node in scope.with_op(*ops))

    def visit(self, ops: Collection[str] | None, depth: int = 1) -> Iterator[Node]:
        """The nodes with these ops, in order, and again those near an edit, until none is left.

        `depth` is how many nodes before it the pass reads. When the pass next runs, it is given
        only the nodes for which something has changed.
        """
        derived = self.graph.analyses
        if self._owner not in derived:
            derived[self._owner] = Worklist(self.graph, ops, depth)
        return self._visit(derived[self._owner])

    def visit_with_controlled(self, ops: Collection[str]) -> Iterator[Node]:
        """Also each node with control inputs. Those reach far, so every run is given them all."""
        return self._visit(Worklist(self.graph, ops, 0, takes_controlled=True))

    def visit_later(self, node: Node) -> None:
        """Make sure of a visit to a user of the present node, though nothing has been edited."""
        assert self._worklist
        self._worklist.push(node)

    def changed(self, what: str, count: int = 1) -> None:
        """Count changes of one kind. `what` is a plural and a participle: "constants cloned"."""
        self.log.changed(what, count)

    def declined(self, node: Node, reason: str) -> None:
        """Say why a node was left alone."""
        if self._worklist and (visited := self._worklist.visited):
            self._worklist.declined.setdefault(visited, {})[node] = reason
        else:
            self.log.declined(node, reason)

    def finish(self) -> None:
        if self._worklist is None:
            return
        standing = (found for node, found in self._worklist.declined.items() if node.is_live)
        for node, reason in {n: r for found in standing for n, r in found.items()}.items():
            if node.is_live:
                self.log.declined(node, reason)
        if not self._worklist.is_settled:
            self.log.note(f"It has gone round {MAX_REPEATS} times, and there may be more to do.")

    # Edits that keep what the graph computes

    def replace(self, node: Node, value: Value) -> None:
        """Have a node give an equal value in another way.

        It keeps its name, its device and its place in the order of effects. A new node with several
        outputs stands for all of the old one's.
        """
        self.replace_all({Tensor(node): value})

    def replace_all(self, values: Mapping[Tensor, Value]) -> None:
        """`replace` for values that share new nodes, and for each output of a node by itself.

        All come to wait for what any of them did, so none may be waited for on the way to another.
        """
        roots = {
            node: value if isinstance(value, New) and not value.node else _identity(node, value)
            for (node, port), value in values.items()
            if not port
        }
        others = {tensor: value for tensor, value in values.items() if tensor.port and tensor.uses}
        order, read = materialize.unmade([*roots.values(), *others.values()])
        waits = inherited_controls(roots, read, self.facts, may_die=self._sweeps)
        direct = [
            n for n, new in roots.items() if not any(map(materialize.unmade_node, new.inputs))
        ]
        if len(order) > len(roots):
            # A variable must be read no sooner than it was, and every output waits as its node did.
            is_early = others or any(map(self.facts.may_change, read))
            own = [source for node in roots for source in node.controls] if is_early else []
            in_place = set(roots.values())
            inner = [new for new in order if new not in in_place]
            self._make(inner, next(iter(roots)), [*own, *waits], read)
        for tensor, value in others.items():
            edits.replace_all_uses(tensor, materialize.tensor_of(value))
        for node in direct if waits else ():
            for source in waits:
                edits.add_control(node, source)
        dropped = [source for node in roots for source, _ in node.inputs]
        for node, new in roots.items():
            materialize.make_in_place_of(node, new)
        self._sweep([*roots, *dropped] if others else dropped, next(iter(roots)))

    def reroute(self, uses: Sequence[Use], value: Value) -> None:
        """Have some readers of a tensor read a copy of it, or of its node."""
        reader = uses[0].node
        order, read = materialize.unmade([value])
        # What takes a reference variable's buffer must do so no sooner than its reader.
        is_reference = any((tensor.dtype or 0) > REF_OFFSET for tensor in read)
        self._make(order, reader, list(reader.controls) if is_reference else [], read)
        for use in uses:
            edits.set_input(use, materialize.tensor_of(value))

    def bypass(
        self, node: Node, for_readers: Sequence[Node], for_control_users: Sequence[Node]
    ) -> None:
        """Remove a node that hands its inputs on. Its users wait for the given nodes instead."""
        for source, _ in node.inputs:
            self.graph.trace(node, "bypassed", source)
        for use in list(node.uses):
            edits.set_input(use, node.inputs[use.tensor.port])
            for source in for_readers:
                edits.add_control(use.node, source)
        for user in list(node.control_users):
            edits.remove_control(user, node)
            for source in for_control_users:
                edits.add_control(user, source)
        edits.remove_node(node)

    def merge(self, node: Node, twin: Node) -> None:
        """Remove a node, whose users and control users turn to one that does just the same."""
        self.graph.trace(node, "merged", twin)
        for use in list(node.uses):
            edits.set_input(use, Tensor(twin, use.tensor.port))
        for user in list(node.control_users):
            edits.remove_control(user, node)
            edits.add_control(user, twin)
        edits.remove_node(node)

    # Edits of structure

    def reset(self, node: Node, new: New) -> None:
        """Give a name another meaning. The node lets go of all its inputs, and waits for none."""
        order, _ = materialize.unmade([new])
        for part in order[:-1]:
            materialize.make(part, node.scope, ())
        edits.clear_controls(node)
        marks.drop_private_attrs(node)
        if new.op == "Const":  # Its value gives its shape, which need not be the recorded one.
            node.edit_attrs().pop("_output_shapes", None)
        materialize.make_in_place_of(node, new)

    def add(self, scope: Scope, new: New) -> Node:
        """Add nodes that wait for nothing but what they say."""
        for part in materialize.unmade([new])[0]:
            materialize.make(part, scope, ())
        return materialize.tensor_of(new).node

    def tensor(self, scope: Scope, value: Value) -> Tensor:
        """`add` for any value, of which some or all nodes may have been made."""
        if new := materialize.unmade_node(value):
            self.add(scope, new)
        return materialize.tensor_of(value)

    def remove(self, nodes: Iterable[Node]) -> None:
        """Remove nodes that nothing outside them uses."""
        for node in list(nodes):
            edits.remove_node(node)

    def add_function(self, function: FunctionDef) -> None:
        importer.add_function(self.graph, function)

    def remove_functions(self, names: Iterable[str]) -> None:
        edits.remove_functions(self.graph, names)

    def set_device(self, node: Node, device: str) -> None:
        node.proto.device = device
        self.graph.edits.append(node)

    @staticmethod
    def declare_shape(placeholder: Node, shape: Shape | None) -> None:
        attrs = placeholder.edit_attrs()
        attrs["shape"].shape.CopyFrom(shape_to_proto(shape))
        attrs.pop("_output_shapes", None)

    copy = staticmethod(edits.copy_node)
    redefine = staticmethod(edits.redefine)
    rename = staticmethod(edits.rename_nodes)
    reorder = staticmethod(edits.reorder_nodes)
    set_inputs = staticmethod(edits.set_inputs)
    replace_all_uses = staticmethod(edits.replace_all_uses)
    add_control = staticmethod(edits.add_control)
    drop_control_outputs = staticmethod(edits.drop_control_outputs)
    remove_control = staticmethod(edits.remove_control)

    def _visit(self, worklist: Worklist) -> Iterator[Node]:
        self._worklist = worklist
        return worklist.visit(self.scopes)

    def _make(
        self, order: list[New], place: Node, waits: list[Node], read: Collection[Tensor]
    ) -> None:
        """Make nodes for `place`. Those that read no other new node do the waiting for all."""
        first_layer = {new for new in order if not any(map(materialize.unmade_node, new.inputs))}
        for new in order:
            controls = waits if new in first_layer else []
            if not controls and not new.inputs and LoopDepths.of(self.graph)[place]:
                # Nothing else would keep a constant in its loop.
                nearby = next(iter(read or place.inputs), None)
                controls = [anchor(nearby, self.facts)] if nearby else list(place.controls)
            materialize.make(new, place.scope, controls)

    def _sweep(self, pending: list[Node], heir: Node) -> None:
        while pending and self._sweeps:
            node = pending.pop()
            if not node.uses and node.is_live and is_removable(node):
                pending += node.predecessors()
                self.graph.trace(node, "absorbed", heir)
                edits.remove_node(node)


def _identity(node: Node, value: Value) -> New:
    return Builder(node).forward([value], [Tensor(node).base_dtype])
