"""The shapes of common ops, as TensorFlow infers them, without the cost of an import.

A rule takes a node, its inputs' shapes and what is known of their contents. It gives None for
anything unusual, which leaves the node to TensorFlow.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

from graphwright_rewriters.graph import Node, traits
from graphwright_rewriters.graph.tensors import Shape, merge_shapes, weight_shape

Sizes = tuple[int | None, ...]
"""The elements of a small tensor of integers, in order. An unknown one is None."""

Contents = Sequence[Sizes | None]
_Rule = Callable[[Node, list[Shape], Contents], Shape | list[Shape] | None]

FORWARDING_OPS = frozenset({"Identity", "StopGradient", "Exit"})
"""They keep their one input's shape and contents."""

_KEEPING_SHAPE = traits.UNARY_OPS | {"ZerosLike", "OnesLike", "LogicalNot", "Ceil", "Round"}
_FIXED_RANKS = {"Conv2D": 4, "DepthwiseConv2dNative": 4, "MaxPool": 4, "AvgPool": 4, "MatMul": 2}
_MAX_RANK = 254
_MAX_SIZE = 2**62
_RULES: dict[str, _Rule] = {}


def ruled_shapes(
    node: Node, shapes: Sequence[Shape | None], contents: Contents
) -> Sequence[Shape | None] | None:
    """The shape of each output, or None if no rule tells."""
    op = node.op
    if op in _KEEPING_SHAPE:
        return shapes if len(shapes) == 1 else None
    if shapes and shapes[0] is None and op in _FIXED_RANKS:
        shapes = [(None,) * _FIXED_RANKS[op], *shapes[1:]]
    if None in shapes:
        return _with_unknown_rank(node, shapes)
    if op in traits.BINARY_OPS and len(shapes) == 2 and shapes[1] in (shapes[0], ()):
        return shapes[:1]
    if op not in _RULES or not node.is_well_formed:
        return None
    found = _RULES[op](node, cast("list[Shape]", shapes), contents)
    if found is None:
        return None
    outputs = found if isinstance(found, list) else [found]
    for shape in outputs:
        if len(shape) > _MAX_RANK or math.prod(filter(None, shape)) > _MAX_SIZE:
            return None
    return outputs


def _with_unknown_rank(node: Node, shapes: Sequence[Shape | None]) -> list[Shape | None] | None:
    """The commonest nodes of a Switch/Merge loop, where few shapes are known."""
    if node.op == "Enter" or (node.op in traits.BINARY_OPS and len(shapes) == 2):
        return [None]
    if node.op == "Shape" and len(shapes) == 1:
        return [(None,)]
    return [shapes[0]] * 2 if node.op == "Switch" and shapes[1:] in ([()], [None]) else None


def _rule(*ops: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def whole(sizes: Sizes | None) -> tuple[int, ...] | None:
    """The sizes, if all are known."""
    return None if sizes is None or None in sizes else cast("tuple[int, ...]", sizes)


def axis_in(rank: int, shape: Shape, sizes: Sizes | None) -> int | None:
    """The axis that a scalar operand names, counted from the front."""
    known = whole(sizes)
    return known[0] % rank if known and shape == () and -rank <= known[0] < rank else None


def _broadcast(first: Shape, second: Shape) -> Shape | None:
    if first[len(first) - len(second) :] == second:
        return first
    sizes = []
    for a, b in itertools.zip_longest(reversed(first), reversed(second), fillvalue=1):
        if a == b or b == 1 or (b is None and a and a > 1):
            sizes.append(a)
        elif a == 1 or (a is None and b and b > 1):
            sizes.append(b)
        else:
            return None
    return tuple(reversed(sizes))


# Elementwise ops and layers


@_rule(*traits.BINARY_OPS, *traits.COMPARISON_OPS, "Pow")
def _binary(node: Node, shapes: list[Shape], _: Contents) -> Shape | None:
    may_be_scalar = node.op.endswith("Equal") and not node.attr("incompatible_shape_error", True)
    return None if may_be_scalar else _broadcast(*shapes)


@_rule("TensorListPopBack")
def _popped(node: Node, shapes: list[Shape], contents: Contents) -> list[Shape] | None:
    """TensorFlow knows it only from the list, which a loop's body does not see being made."""
    stated = whole(contents[1]) if len(shapes[1]) == 1 else None
    return None if stated is None else [(), tuple(None if n < 0 else n for n in stated)]


@_rule("AddN")
def _sum(node: Node, shapes: list[Shape], _: Contents) -> Shape | None:
    return merge_shapes(*shapes)


@_rule("Softmax", "LogSoftmax")
def _softmax(node: Node, shapes: list[Shape], _: Contents) -> Shape | None:
    return shapes[0] or None


@_rule("BiasAdd")
def _bias(node: Node, shapes: list[Shape], _: Contents) -> Shape | None:
    data, bias = shapes
    fits = len(data) > 1 and data[-1:] == bias and node.attr("data_format") == b"NHWC"
    return data if fits else None


@_rule(*traits.BATCH_NORM_OPS)
def _batch_norm(node: Node, shapes: list[Shape], _: Contents) -> list[Shape] | None:
    data, *vectors = shapes
    if len(data) != 4 or node.attr("data_format") != b"NHWC" or set(vectors) != {data[3:]}:
        return None
    return [data, *vectors]  # A sixth output has no known shape.


@_rule(*traits.PRODUCT_OPS, "_FusedMatMul", "_MklNativeFusedMatMul")
def _product(node: Node, shapes: list[Shape], _: Contents) -> Shape | None:
    first, second = shapes[:2]
    is_batch = node.op in traits.BATCH_PRODUCT_OPS
    if min(len(first), len(second)) < 2 or not (is_batch or len(first) == len(second) == 2):
        return None
    flags = ("adj_x", "adj_y") if is_batch else ("transpose_a", "transpose_b")
    rows, inner = first[:-3:-1] if node.attr(flags[0]) else first[-2:]
    depth, columns = second[:-3:-1] if node.attr(flags[1]) else second[-2:]
    batches = first[:-2], second[:-2]
    batch = merge_shapes(*batches) if node.op == "BatchMatMul" else _broadcast(*batches)
    fits = inner == depth or inner is None or depth is None
    return (*batch, rows, columns) if fits and batch is not None else None


@_rule("Conv2D", "_FusedConv2D", "_MklNativeFusedConv2D", "DepthwiseConv2dNative")
def _convolution(node: Node, shapes: list[Shape], _: Contents) -> Shape | None:
    data, weights = shapes[0], whole(shapes[1])
    if not weights or not len(data) == len(weights) == 4 or data[3] not in (None, weights[2]):
        return None
    channels = weights[3] * (weights[2] if node.op == "DepthwiseConv2dNative" else 1)
    image = _windows(node, data, (1, *weights[:2], 1), node.attr("dilations", ()))
    return (*image, channels) if image and all(weights) else None


@_rule("MaxPool", "AvgPool")
def _pool(node: Node, shapes: list[Shape], _: Contents) -> Shape | None:
    image = _windows(node, shapes[0], node.attr("ksize", ()), (1, 1, 1, 1))
    return image and (*image, shapes[0][3])


def _windows(
    node: Node, data: Shape, window: Sequence[int], dilations: Sequence[int]
) -> Shape | None:
    """The batch, and how many windows fit down and across an NHWC image."""
    strides, padding = node.attr("strides", ()), node.attr("padding")
    for steps in (window, strides, dilations):
        if len(steps) != 4 or not steps[0] == steps[3] == min(steps) == 1:
            return None
    if len(data) != 4 or node.attr("data_format") != b"NHWC" or padding not in (b"SAME", b"VALID"):
        return None
    sizes = [data[0]]
    for axis in (1, 2):
        size, span = data[axis], (window[axis] - 1) * dilations[axis] * (padding == b"VALID")
        if size is not None and size <= span:
            return None
        sizes.append(None if size is None else -((span - size) // strides[axis]))
    return tuple(sizes)


@_rule(*traits.REDUCTION_OPS)
def _reduction(node: Node, shapes: list[Shape], contents: Contents) -> Shape | None:
    data, axes = shapes[0], whole(contents[1])
    if axes is None or len(shapes[1]) > 1 or not all(-len(data) <= a < len(data) for a in axes):
        return None
    reduced = {axis % len(data) for axis in axes}
    if len(reduced) < len(axes):
        return None
    if node.attr("keep_dims"):
        return tuple(1 if axis in reduced else size for axis, size in enumerate(data))
    return tuple(size for axis, size in enumerate(data) if axis not in reduced)


# Sources and control flow


@_rule(*traits.MEASURING_OPS)
def _measure(node: Node, shapes: list[Shape], _: Contents) -> list[Shape]:
    return [() if node.op in ("Size", "Rank") else (len(shape),) for shape in shapes]


@_rule("Fill")
def _fill(node: Node, shapes: list[Shape], contents: Contents) -> Shape | None:
    sizes = contents[0]
    fits = sizes is not None and len(shapes[0]) == 1 and shapes[1] == ()
    return sizes if fits and all(size is None or size >= 0 for size in sizes or ()) else None


@_rule("ReadVariableOp")
def _read(node: Node, shapes: list[Shape], _: Contents) -> Shape | None:
    variable = node.inputs[0].node
    is_direct = variable.op == "VarHandleOp" and variable.attr("dtype") == node.attr("dtype")
    return weight_shape(variable.proto) if is_direct else None


@_rule("Switch")
def _switch(node: Node, shapes: list[Shape], _: Contents) -> list[Shape] | None:
    return [shapes[0]] * 2 if shapes[1] == () else None


@_rule("Merge")
def _merge(node: Node, shapes: list[Shape], _: Contents) -> list[Shape] | None:
    return [shapes[0], ()] if len(set(shapes)) == 1 else None


@_rule("Enter")
def _enter(node: Node, shapes: list[Shape], _: Contents) -> list[Shape]:
    return shapes if node.attr("is_constant") else []


# Ops that move elements


@_rule("Reshape")
def _reshape(node: Node, shapes: list[Shape], contents: Contents) -> Shape | None:
    data, sizes = shapes[0], contents[1]
    if sizes is None or len(shapes[1]) != 1 or 0 in data or sizes.count(-1) > 1:
        return None
    if any(size is not None and size < 1 and size != -1 for size in sizes):
        return None
    target = tuple(None if size == -1 else size for size in sizes)
    given, wanted = (math.prod(filter(None, shape)) for shape in (data, target))
    if None not in data:
        if target.count(None) == 1 and not given % wanted:
            return tuple(size or given // wanted for size in target)
        return target if target.count(None) > 1 or given == wanted else None
    return target if None in target or not wanted % given else None


@_rule("Squeeze")
def _squeeze(node: Node, shapes: list[Shape], _: Contents) -> Shape | None:
    data, axes = shapes[0], node.attr("squeeze_dims", ())
    if not axes:
        return None if None in data else tuple(size for size in data if size != 1)
    if not all(-len(data) <= axis < len(data) and data[axis] in (1, None) for axis in axes):
        return None
    dropped = {axis % len(data) for axis in axes}
    return tuple(size for axis, size in enumerate(data) if axis not in dropped)


@_rule("ExpandDims")
def _expand(node: Node, shapes: list[Shape], contents: Contents) -> Shape | None:
    data = shapes[0]
    axis = axis_in(len(data) + 1, shapes[1], contents[1])
    return None if axis is None else (*data[:axis], 1, *data[axis:])


@_rule("Transpose")
def _transpose(node: Node, shapes: list[Shape], contents: Contents) -> Shape | None:
    data, order = shapes[0], whole(contents[1])
    if order is None or len(shapes[1]) != 1 or sorted(order) != list(range(len(data))):
        return None
    return tuple(data[axis] for axis in order)


@_rule("Pad", "PadV2")
def _pad(node: Node, shapes: list[Shape], contents: Contents) -> Shape | None:
    data, amounts = shapes[0], whole(contents[1])
    if not amounts or shapes[1] != (len(data), 2) or min(amounts) < 0 or any(shapes[2:]):
        return None
    added = map(sum, zip(amounts[::2], amounts[1::2], strict=True))
    return tuple(None if size is None else size + n for size, n in zip(data, added, strict=True))


@_rule("ConcatV2")
def _concatenate(node: Node, shapes: list[Shape], contents: Contents) -> Shape | None:
    parts = shapes[:-1]
    axis = axis_in(len(parts[0]), shapes[-1], contents[-1]) if len(parts) > 1 else None
    if axis is None or any(len(part) != len(parts[0]) for part in parts):
        return None
    rest = merge_shapes(*[part[:axis] + part[axis + 1 :] for part in parts])
    lengths = whole(tuple(part[axis] for part in parts))
    total = None if lengths is None else sum(lengths)
    return None if rest is None else (*rest[:axis], total, *rest[axis:])


@_rule("Pack")
def _pack(node: Node, shapes: list[Shape], _: Contents) -> Shape | None:
    part = merge_shapes(*shapes)
    axis = None if part is None else axis_in(len(part) + 1, (), (node.attr("axis"),))
    return None if part is None or axis is None else (*part[:axis], len(shapes), *part[axis:])


@_rule("Unpack")
def _unpack(node: Node, shapes: list[Shape], _: Contents) -> list[Shape] | None:
    data, count = shapes[0], len(node.output_dtypes or ())
    axis = axis_in(len(data), (), (node.attr("axis"),))
    if axis is None or data[axis] not in (count, None):
        return None
    return [data[:axis] + data[axis + 1 :]] * count


@_rule("Split")
def _split(node: Node, shapes: list[Shape], contents: Contents) -> list[Shape] | None:
    data, count = shapes[1], len(node.output_dtypes or ())
    axis = axis_in(len(data), shapes[0], contents[0])
    if axis is None or not count or (data[axis] or 0) % count:
        return None
    size = data[axis]
    return [(*data[:axis], size and size // count, *data[axis + 1 :])] * count


@_rule("Gather", "GatherV2")
def _gather(node: Node, shapes: list[Shape], contents: Contents) -> Shape | None:
    data, indices, scalar = [*shapes, ()][:3]
    axis = axis_in(len(data), scalar, (0,) if node.op == "Gather" else contents[2])
    if axis is None or node.attr("batch_dims"):
        return None
    return (*data[:axis], *indices, *data[axis + 1 :])


@_rule("Slice")
def _slice(node: Node, shapes: list[Shape], contents: Contents) -> Shape | None:
    data, starts, lengths = shapes[0], whole(contents[1]), whole(contents[2])
    if starts is None or lengths is None or not shapes[1] == shapes[2] == (len(data),):
        return None
    sizes = []
    for size, start, length in zip(data, starts, lengths, strict=True):
        if start < 0 or length < -1 or (size is not None and start + max(length, 0) > size):
            return None
        sizes.append(length if length >= 0 else None if size is None else size - start)
    return tuple(sizes)


@_rule("StridedSlice")
def _strided_slice(node: Node, shapes: list[Shape], contents: Contents) -> Shape | None:
    index, data = subscript(node, shapes, contents), list(shapes[0])
    if index is None:
        return None
    spare = len(data) - sum(isinstance(item, int | slice) for item in index)
    if spare < 0:
        return None
    sizes: list[int | None] = []
    for item in index:
        if item is None:
            sizes.append(1)
        elif item is Ellipsis:
            sizes, data = sizes + data[:spare], data[spare:]
        elif isinstance(item, slice):
            size = data.pop(0)
            sizes.append(None if size is None else len(range(size)[item]))
        elif (size := data.pop(0)) is not None and not -size <= item < size:
            return None
    return (*sizes, *data)


def subscript(node: Node, shapes: Sequence[Shape | None], contents: Contents) -> list[Any] | None:
    """What a `StridedSlice` would be in Python's square brackets."""
    starts, ends, steps = map(whole, contents[1:])
    if not (starts and ends and steps) or set(shapes[1:]) != {(len(starts),)} or 0 in steps:
        return None
    masks = [
        node.attr(f"{name}_mask", 0)
        for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    ]
    if min(masks) < 0 or max(masks) >> len(starts) or masks[2].bit_count() > 1:
        return None
    index: list[Any] = []
    for bit, (start, end, step) in enumerate(zip(starts, ends, steps, strict=True)):
        from_first, to_last, is_ellipsis, is_new, shrinks = (mask >> bit & 1 for mask in masks)
        if is_ellipsis + is_new + shrinks > 1 or (shrinks and (step != 1 or from_first or to_last)):
            return None
        if is_ellipsis or is_new or shrinks:
            index.append(Ellipsis if is_ellipsis else None if is_new else start)
        else:
            index.append(slice(None if from_first else start, None if to_last else end, step))
    return index


RULED_OPS = frozenset({*_RULES, *_KEEPING_SHAPE, *FORWARDING_OPS})
