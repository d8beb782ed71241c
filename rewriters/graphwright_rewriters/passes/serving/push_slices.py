from __future__ import annotations

from collections import defaultdict

from tensorflow.core.framework.types_pb2 import DT_FLOAT

from graphwright_rewriters.graph import Node, Scope, Tensor
from graphwright_rewriters.passes.serving._base import ServingPass, runs_on_cpu
from graphwright_rewriters.passes.serving._positions import one_position
from graphwright_rewriters.passes.serving._slices import AxisSlice, axis_slice
from graphwright_rewriters.passes.serving._symbols import SymbolicShapes
from graphwright_rewriters.rewriting import Builder, Facts, Rewriter, Value
from graphwright_rewriters.targets import NOTHING


class PushSlices(ServingPass):
    """Take a slice before the work that it would throw away.

    - A generator reads the scores of its last position alone, and a classifier those of its first
      token. The products, norms and attention before such a slice then compute that position only.
    - A slice that takes one operand of a `ConcatV2` is that operand, also through a `Pack`. So a
      decoder's cache is no longer put together just to be taken apart.
    - Slices that cut a tensor into equal parts become one `Split`.

    Results change by rounding at most, since a product of fewer rows may have another kernel.
    """

    name = "push_slices"
    requires = NOTHING  # It is less work on any device.
    needs_ops = ("StridedSlice",)

    def apply(self, rewriter: Rewriter) -> None:
        for scope in (scope for scope in rewriter.scopes if scope.has_op("StridedSlice")):
            _split_evenly(scope, rewriter)
            symbols = None
            for node, part in _slices_in(scope, rewriter.facts).items():
                if not node.is_live:
                    continue
                if operand := _operand_taken(node.inputs[0], part, rewriter.facts):
                    rewriter.replace(node, operand)
                    rewriter.changed("slices of concatenations removed")
                elif part.axis and node.inputs[0].dtype == DT_FLOAT:
                    symbols = symbols or SymbolicShapes(scope, rewriter.facts)
                    if value := one_position(node, part, symbols, rewriter.facts):
                        rewriter.replace(node, value)
                        rewriter.changed("layers cut to one position")


def _slices_in(scope: Scope, facts: Facts) -> dict[Node, AxisSlice]:
    nodes = (n for n in scope.with_op("StridedSlice") if runs_on_cpu(n))
    parts = {n: axis_slice(n, facts) for n in nodes if not facts.reads_reference(n)}
    return {node: part for node, part in parts.items() if part}


def _split_evenly(scope: Scope, rewriter: Rewriter) -> None:
    facts, groups = rewriter.facts, defaultdict(list)
    for node, part in _slices_in(scope, facts).items():
        shape = facts.shape(node.inputs[0]) or ()
        size = shape[part.axis] if 0 < part.axis < len(shape) else None
        if size and not (part.shrinks or node.controls):
            groups[node.inputs[0], part.axis, size].append(
                (range(size)[part.start : part.stop], node)
            )
    for (data, axis, size), parts in groups.items():
        parts.sort(key=lambda part: part[0].start)
        width = size // len(parts)
        even = [range(start, start + width) for start in range(0, size, width or 1)]
        if parts[1:] and width and [taken for taken, _ in parts] == even and not size % width:
            build = Builder(parts[0][1])
            split = build.op("Split", build.integers(axis, "axis"), data, num_split=len(parts))
            rewriter.replace_all({Tensor(n): split.output(i) for i, (_, n) in enumerate(parts)})
            rewriter.changed("slices joined into splits", len(parts))


def _operand_taken(
    data: Tensor, part: AxisSlice, facts: Facts, *, is_packed: bool = False
) -> Value | None:
    node, shape = data.node, facts.shape(data)
    if part.shrinks or not shape or not facts.is_plain(node) or facts.reads_reference(node):
        return None
    if node.op == "Pack" and not is_packed and node.attr("axis") == 0 < part.axis:
        inner = part._replace(axis=part.axis - 1)
        found = [_operand_taken(t, inner, facts, is_packed=True) for t in node.inputs]
        operands = [value for value in found if isinstance(value, Tensor)]
        return _packed(node, operands, facts) if len(operands) == len(found) else None
    axis = facts.constant(node.inputs[-1]) if node.op == "ConcatV2" else None
    if axis is None or axis.ndim or axis % len(shape) != part.axis or not shape[part.axis]:
        return None
    wanted, start = range(shape[part.axis] or 0)[part.start : part.stop], 0
    for operand in node.inputs[:-1]:
        own = facts.shape(operand) or ()
        if len(own) != len(shape) or (size := own[part.axis]) is None:
            return None
        if size and range(start, start + size) == wanted:
            return operand
        start += size
    return None


def _packed(pack: Node, operands: list[Tensor], facts: Facts) -> Value:
    source = operands[0].node
    is_whole = source.op == "Unpack" and source.attr("axis") == 0 and operands == source.outputs
    if is_whole and facts.is_plain(source) and not facts.reads_reference(source):
        return source.inputs[0]
    return Builder.like(pack, *operands, role="part")
