from __future__ import annotations

from collections.abc import Hashable

from graphwright_rewriters.analysis.savers import checkpoint_strings
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.attrs import REF_OFFSET
from graphwright_rewriters.graph.exporter import colocated_names
from graphwright_rewriters.graph.traits import IN_PLACE_OPS, PLACEHOLDER_OPS
from graphwright_rewriters.graph.values import constant_of, small_constant
from graphwright_rewriters.graph.walk import topological_order
from graphwright_rewriters.rewriting import GraphPass, Rewriter

# Their attributes and inputs do not decide their values.
_OPEN_OPS = PLACEHOLDER_OPS | {"_Arg", "_Retval", "Empty"}
# Converters take each of these for the output of one loop.
_NEW_LIST_OPS = ("TensorListReserve", "EmptyTensorList")
# The input by which one of these is known to be part of a loop.
_LOOP_SOURCES = {"Switch": "LoopCond", "Merge": "NextIteration"}
_PLACE_ATTRS = ("_output_shapes", "_class")
_SAMPLED_BYTES = 256


class MergeDuplicates(GraphPass):
    """Keep one of each set of equal constants, and of pure nodes that compute the same thing.

    This is common subexpression elimination. Nodes are equal when their ops, attributes, inputs,
    control inputs and devices are, so those in different branches or loops are not. Equal `Switch`
    nodes of one condition merge too, and with them the pivots, constants and `Merge` nodes of their
    branches. Constants are compared by their bits: 0.0 is not -0.0.

    It never merges inputs, outputs, a saver's strings, random, stateful or unknown ops, new tensor
    lists, or reads of a reference variable. It leaves a graph alone that writes to tensors in
    place.
    """

    name = "merge_duplicates"
    precedes_guards = True

    def apply(self, rewriter: Rewriter) -> None:
        graph = rewriter.graph
        if writers := list(graph.with_op(*IN_PLACE_OPS)):
            for node in writers:
                rewriter.declined(
                    node, "it writes to a tensor in place, so no tensors may be shared"
                )
            return
        saver_strings = checkpoint_strings(graph)
        for scope in graph.scopes():
            originals = _ValueNumbering()
            for node in topological_order(scope):
                if node in scope.pinned or node in saver_strings:
                    continue
                if kept := originals.equal_to(node):
                    rewriter.changed("constants merged" if node.op == "Const" else "nodes merged")
                    rewriter.merge(node, kept)


class _ValueNumbering:
    """The nodes seen so far. Only those that look alike at a glance are compared in full."""

    def __init__(self) -> None:
        self._unexamined: dict[Hashable, Node | None] = {}
        self._by_identity: dict[Hashable, Node] = {}

    def equal_to(self, node: Node) -> Node | None:
        """An earlier node that computes the same thing, if there is one."""
        key = _quick_key(node)
        first = self._unexamined.setdefault(key, node)
        if first is node or not _is_pure(node):
            return None
        if first and _is_pure(first):
            self._by_identity[_identity_of(first)] = first
        self._unexamined[key] = None
        kept = self._by_identity.setdefault(_identity_of(node), node)
        return None if kept is node else kept


def _quick_key(node: Node) -> Hashable:
    if node.op != "Const":
        return node.op, *node.inputs
    if (small := _small_value(node)) is not None:
        return hash(small)
    stored = node.proto.attr.get("value")
    content = b"" if stored is None else stored.tensor.tensor_content
    return content[:: len(content) // _SAMPLED_BYTES | 1]


def _is_pure(node: Node) -> bool:
    return (
        (node.is_pure or _is_branching(node))
        and node.op not in _OPEN_OPS
        and node.op not in _NEW_LIST_OPS
        and node.is_well_formed
        and not any(map(_may_be_reference, node.inputs))
    )


def _is_branching(node: Node) -> bool:
    """Whether it is a `Switch` or a `Merge`, and not one of those that make up a loop."""
    if node.op not in _LOOP_SOURCES or node.op in node.scope.graph.functions:
        return False
    return all(source.op != _LOOP_SOURCES[node.op] for source, _ in node.inputs)


def _may_be_reference(tensor: Tensor) -> bool:
    return tensor.node.output_dtypes is None or (tensor.dtype or 0) > REF_OFFSET


def _identity_of(node: Node) -> Hashable:
    stored = node.proto.attr
    small = _small_value(node) if node.op == "Const" else None
    skipped = _PLACE_ATTRS if small is None else (*_PLACE_ATTRS, "dtype", "value")
    names = sorted(name for name in stored if name not in skipped)
    attributes = [(name, stored[name].SerializeToString(deterministic=True)) for name in names]
    place = node.device, _anchors(node) if "_class" in stored else frozenset()
    return node.op, place, small, tuple(node.inputs), frozenset(node.controls), *attributes


def _anchors(node: Node) -> frozenset[Node]:
    """The nodes that it has to be placed with. A constant that is free to follow it is none."""
    found = filter(None, map(node.scope.get, colocated_names(node)))
    return frozenset(n for n in found if n.op != "Const" or n.device or _is_colocated(n))


def _is_colocated(node: Node) -> bool:
    return any(name != node.name for name in colocated_names(node))


def _small_value(node: Node) -> Hashable:
    """One value has several encodings, and small constants are cheap to decode."""
    known, value = constant_of(node), small_constant(Tensor(node))
    is_numbers = value is not None and value.dtype.kind != "O"
    return (known.dtype, known.shape, value.tobytes()) if value is not None and is_numbers else None
