from __future__ import annotations

import itertools

from tensorflow.core.framework.types_pb2 import DT_FLOAT

from graphwright_rewriters.graph import Node, Scope, Tensor
from graphwright_rewriters.graph.tensors import as_reshape_argument
from graphwright_rewriters.passes.serving._base import ServingPass, is_tunable, runs_on_cpu
from graphwright_rewriters.passes.serving._symbols import (
    Sizes,
    SymbolicShapes,
    SymbolicSize,
    identity_of,
)
from graphwright_rewriters.rewriting import Builder, Facts, New, Rewriter, Value
from graphwright_rewriters.targets import NOTHING

_MAX_STEPS = 64


class ShareSizes(ServingPass):
    """Measure each open size, such as the batch or the sequence length, where it first appears.

    Every layer of a transformer asks for the shape of its own input, and builds its reshapes and
    masks from that. The pass follows sizes through elementwise ops, products, transposes and
    reshapes, and takes each from the first tensor that has it. `merge_duplicates` then leaves one
    copy of the arithmetic, and of any mask that is made from sizes alone. A reshape with only one
    open size gets a constant shape, and a tensor that only `ZerosLike` needs is not computed.

    No value changes. Two sizes that are broadcast together are not taken to be equal.
    """

    name = "share_sizes"
    requires = NOTHING  # It is less work on any device.
    needs_guards = False
    needs_ops = ("Shape",)

    def apply(self, rewriter: Rewriter) -> None:
        for scope in (scope for scope in rewriter.scopes if scope.has_op("Shape")):
            symbols = SymbolicShapes(scope, rewriter.facts)
            # All is planned on the graph as it stands, whose shapes the edits do not change.
            fixed = _fixed_shapes(scope, symbols, rewriter.facts)
            shared = _zeros(scope, symbols, rewriter.facts) | _shared_sizes(symbols, rewriter.facts)
            for node, value in shared.items():
                if node.is_live:
                    rewriter.replace(node, value)
                    rewriter.changed("sizes taken from earlier tensors")
            for node, sizes in fixed.items():
                if node.is_live:
                    rewriter.replace(node, Builder(node).reshape(node.inputs[0], sizes))
                    rewriter.changed("reshapes given a constant shape")


def _fixed_shapes(scope: Scope, symbols: SymbolicShapes, facts: Facts) -> dict[Node, list[int]]:
    fixed = {}
    for node in scope.with_op("Reshape"):
        if facts.is_plain(node) and node.inputs[1] in symbols.contents and runs_on_cpu(node):
            shape = symbols.shape(Tensor(node))
            static = tuple(size if isinstance(size, int) else None for size in shape or ())
            if (sizes := as_reshape_argument(static)) and not facts.may_change(node.inputs[0]):
                fixed[node] = sizes
    return fixed


def _zeros(scope: Scope, symbols: SymbolicShapes, facts: Facts) -> dict[Node, Value]:
    """Keras runs a masked layer's cell once more, just for the shape of its output."""
    found: dict[Node, Value] = {}
    for node in scope.with_op("ZerosLike"):
        sizes = symbols.shape(Tensor(node)) if is_tunable(node, facts) else None
        if sizes is None or not node.inputs[0].node.has_single_use:
            continue
        open_sizes = [size for size in sizes if isinstance(size, SymbolicSize)]
        if all(
            size.factor == 1 and size.tensor != node.inputs[0] and not facts.may_change(size.tensor)
            for size in open_sizes
        ):
            build = Builder(node)
            found[node] = build.zeros([_scalar(size, build) for size in sizes], DT_FLOAT)
    return found


def _shared_sizes(symbols: SymbolicShapes, facts: Facts) -> dict[Node, Value]:
    """The last nodes of each computation of sizes, the latest first, with what replaces them."""
    arithmetic = {tensor.node for tensor in symbols.contents}
    shared: dict[Node, Value] = {}
    for tensor, sizes in reversed(symbols.contents.items()):
        node, open_sizes = tensor.node, [size for size in sizes if isinstance(size, SymbolicSize)]
        is_last = node in node.scope.pinned or any(user not in arithmetic for user, _ in node.uses)
        if not is_last or node.op == "Unpack" or not runs_on_cpu(node):
            continue
        if any(size.factor != 1 or facts.may_change(size.tensor) for size in open_sizes):
            continue
        build, whole = (
            Builder(node),
            _tensor_shaped(sizes, symbols) if facts.shape(tensor) else None,
        )
        measured = _measured_for(node, symbols)
        if whole and (measured != {whole} or node.op != "Shape"):
            shared[node] = build.op("Shape", whole)
        elif not whole and sizes and measured != {size.tensor for size in open_sizes}:
            scalars = [_scalar(size, build) for size in sizes]
            shared[node] = build.op("Pack", *scalars) if facts.shape(tensor) else scalars[0]
    return shared


def _measured_for(last: Node, symbols: SymbolicShapes) -> set[Tensor]:
    """The tensors whose shapes a computation reads. A long one gives only some, and is replaced."""
    steps = [last]
    for node in itertools.islice(steps, _MAX_STEPS):
        steps += [t.node for t in node.inputs if t in symbols.contents and node.op != "Shape"]
    return {node.inputs[0] for node in steps if node.op == "Shape"}


def _tensor_shaped(sizes: Sizes, symbols: SymbolicShapes) -> Tensor | None:
    wanted = list(map(identity_of, sizes))
    owners = (size.tensor for size in sizes if isinstance(size, SymbolicSize))
    return next(
        (t for t in owners if list(map(identity_of, symbols.shape(t) or ())) == wanted), None
    )


def _scalar(size: int | SymbolicSize, build: Builder) -> New:
    if isinstance(size, int):
        return build.integers(size, "size")
    return build.size(size.tensor, size.axis)
