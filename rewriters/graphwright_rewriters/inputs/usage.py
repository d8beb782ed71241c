"""Usage analysis: what a model does with an input, which decides the values that suit it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from graphwright_rewriters.analysis.shapes import Shapes
from graphwright_rewriters.graph import Function, Graph, Node, Tensor, Use, traits
from graphwright_rewriters.graph.calls import Call, calls_of
from graphwright_rewriters.graph.check import output_count
from graphwright_rewriters.graph.handles import call_sites
from graphwright_rewriters.graph.tensors import Shape
from graphwright_rewriters.graph.values import small_constant

_CARRYING_OPS = frozenset(
    {"Identity", "StopGradient", "PlaceholderWithDefault", "EnsureShape", "Cast", "CheckNumerics"}
    | {*traits.SWITCH_OPS, *traits.ENTER_OPS, *traits.MERGE_OPS}
)
_REARRANGING_OPS = _CARRYING_OPS | {
    *("Reshape", "ExpandDims", "Squeeze", "Transpose", "StridedSlice", "Slice", "Unpack", "Tile"),
    *("Pack", "ConcatV2", "Unique", "Select", "SelectV2"),
}
_ELEMENTWISE_OPS = _CARRYING_OPS | {"Add", "AddV2", "Sub", "Mul", "RealDiv", "Relu", "Tanh"}
_IMAGE_OPS = frozenset(
    {"ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic", "ResizeArea", "ScaleAndTranslate"}
    | {"MaxPool", "MaxPoolV2", "AvgPool", "LRN"}
)
"""These take a batch of images, and keep their channels."""
_SHAPE_OPS = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})
_SIZE_ARGUMENTS = frozenset(
    {"shape", "dims", "size", "multiples", "start", "limit", "delta", "num", "paddings", "depth"}
    | {"num_elements", "num_segments", "output_shape", "dense_shape", "crop_size", "num_samples"}
)
_COLOURS = 3
_MAX_STEPS_TO_A_LAYER = 6


@dataclass(frozen=True)
class Usage:
    """What a model does with one input."""

    index_bound: int | None = None
    """Values must be below this, since they index something."""
    sets_sizes: bool = False
    """Large values would ask for large tensors."""
    steers_loop: bool = False
    """Some values may make a loop run for ever."""
    splits_rows: bool = False
    """It is used as the row splits of a ragged tensor are."""
    is_only_passed_on: bool = False
    is_convolved: bool = False
    is_max_pooled: bool = False
    """What max pooling makes of NaN depends on the order of its inputs, so no answer is wrong."""
    is_base64: bool = False
    parser: Node | None = None
    """The node that decodes a string input, after any base64."""
    likely_shape: Shape | None = None


class UsageAnalysis:
    """A forward walk over the uses of a tensor, through calls, branches and loops."""

    def __init__(self, graph: Graph) -> None:
        self._shapes = Shapes.of(graph)
        self._callers = call_sites(graph)

    def static_shape(self, tensor: Tensor) -> Shape | None:
        return self._shapes[tensor]

    def of(self, tensor: Tensor) -> Usage:
        rearranged = list(self.follow(tensor, _REARRANGING_OPS.__contains__))
        influenced = list(self.follow(tensor, lambda op: op not in _SHAPE_OPS))
        carried = list(self.follow(tensor, _CARRYING_OPS.__contains__))
        parsers = [node for node, slot in influenced if not slot and _is_parser(node)]
        ops = {use.node.op for use in influenced}
        return Usage(
            index_bound=min(filter(None, map(self._index_bound, rearranged)), default=None),
            sets_sizes=any(_argument_name(use) in _SIZE_ARGUMENTS for use in influenced),
            steers_loop=any(self._is_loop_condition(use.node) for use in influenced),
            splits_rows=any(map(_takes_row_splits, carried)),
            is_only_passed_on=all(map(_ignores_values, carried)),
            is_convolved=any(op.startswith(("Conv", "DepthwiseConv")) for op in ops),
            is_max_pooled=any(op.startswith("MaxPool") for op in ops),
            is_base64=bool(parsers) and parsers[0].op == "DecodeBase64",
            parser=next((node for node in parsers if node.op != "DecodeBase64"), None),
            likely_shape=self._likely_shape(tensor),
        )

    def follow(self, start: Tensor, passes_through: Callable[[str], bool]) -> Iterator[Use]:
        """The uses of a tensor, nearest first, through functions and ops that pass it on."""
        tensors, seen = [start], {start}
        for tensor in tensors:
            for use in tensor.uses:
                yield use
                onward = [t for t in self._onward(use, passes_through) if t not in seen]
                seen.update(onward)
                tensors += onward

    def _onward(self, use: Use, passes_through: Callable[[str], bool]) -> list[Tensor]:
        node, slot = use
        if call := calls_of(node):
            return _arguments(call, slot - (len(node.inputs) - len(call.arguments)))
        if isinstance(node.scope, Function) and node is node.scope.results:
            onward = []
            for caller, call in self._callers[node.scope]:
                if node.scope in call.returning:
                    onward += [Tensor(caller, slot), *(_arguments(call, slot) * call.is_loop)]
            return onward
        if node.op == "IdentityN":
            return [Tensor(node, slot)]
        if not passes_through(node.op) or (node.op in traits.SWITCH_OPS and slot):
            return []
        return [Tensor(node, port) for port in range(output_count(node) or 0)]

    def _is_loop_condition(self, node: Node) -> bool:
        calls = (call for _, call in self._callers[node.scope]) if node.op == "_Retval" else ()
        return node.op == "LoopCond" or any(node.scope not in call.returning for call in calls)

    def _index_bound(self, use: Use) -> int | None:
        node, slot = use
        if node.op == "OneHot" and slot == 0:
            depth = small_constant(node.inputs[1])
            return None if depth is None else int(depth.max(initial=0))
        if slot != 1:
            return None
        shape, axis = self.static_shape(node.inputs[0]), 0
        if node.op == "ResourceGather":
            shape = self._variable_shape(node.inputs[0])
        elif node.op == "GatherV2":
            given = small_constant(node.inputs[2])
            if given is None or given.size != 1:
                return None
            axis = int(given.item())
        elif node.op in ("SparseSoftmaxCrossEntropyWithLogits", "InTopK", "InTopKV2"):
            axis = -1
        elif node.op == "GatherNd":
            return min(filter(None, shape or ()), default=None)
        elif not node.op.startswith(("Gather", "SparseSegment", "Scatter")):
            return None
        return shape[axis] if shape and -len(shape) <= axis < len(shape) else None

    def _variable_shape(self, handle: Tensor) -> Shape | None:
        for _ in range(1000):
            node = handle.node
            if node.op == "VarHandleOp":
                return tuple(dim.size for dim in node.attr("shape").dim)
            if isinstance(node.scope, Function) and node.op == "_Arg" and self._callers[node.scope]:
                _, call = self._callers[node.scope][0]
                handle = call.arguments[node.scope.arguments.index(node)]
            elif node.op in _CARRYING_OPS:
                handle = node.inputs[0]
            else:
                break
        return None

    def _likely_shape(self, tensor: Tensor, depth: int = 0) -> Shape | None:
        if depth > _MAX_STEPS_TO_A_LAYER:
            return None
        uses = self.follow(tensor, _ELEMENTWISE_OPS.__contains__)
        return next(filter(None, (self._shape_taken(use, depth + 1) for use in uses)), None)

    def _shape_taken(self, use: Use, depth: int) -> Shape | None:
        node, slot = use
        if slot == 0 and node.op in _IMAGE_OPS:
            later = self._likely_shape(Tensor(node), depth) or ()
            return (None, None, None, (later[3] if len(later) == 4 else None) or _COLOURS)
        if slot != 0 or len(node.inputs) < 2:
            return None
        if node.op == "ExpandDims":
            axis, sizes = small_constant(node.inputs[1]), self._likely_shape(Tensor(node), depth)
            if axis is None or axis.size != 1 or not sizes:
                return None
            return tuple(s for index, s in enumerate(sizes) if index != axis.item() % len(sizes))
        if node.op == "Reshape":
            return self.static_shape(Tensor(node))
        weights = self.static_shape(node.inputs[1]) or ()
        if node.op == "MatMul" and len(weights) == 2 and not node.attr("transpose_a"):
            return (None, weights[node.attr("transpose_b", False)])
        if node.op in ("Conv2D", "Conv3D", "DepthwiseConv2dNative") and len(weights) > 2:
            return (*[None] * (len(weights) - 1), weights[-2])
        return None


def _arguments(call: Call, index: int) -> list[Tensor]:
    return [Tensor(f.arguments[index]) for f in call.functions if 0 <= index < len(f.arguments)]


def _takes_row_splits(use: Use) -> bool:
    """Outside the ragged kernels, their mark is `splits[1:]`, from which row lengths are made."""
    node, slot = use
    if node.op == "StridedSlice" and slot == 0 and len(node.inputs) == 4:
        begin = small_constant(node.inputs[1])
        return begin is not None and begin.tolist() == [1] and node.attr("end_mask") == 1
    name = _argument_name(use)
    return node.op != "SplitV" and ("splits" in name or name == "row_partition_tensors")


def _ignores_values(use: Use) -> bool:
    node = use.node
    passes_on = node.op in _CARRYING_OPS or node.op in ("IdentityN", "_Retval")
    return passes_on or node.op in _SHAPE_OPS or calls_of(node) is not None


def _is_parser(node: Node) -> bool:
    return node.op.startswith(("Decode", "Parse", "StringToNumber"))


def _argument_name(use: Use) -> str:
    node, slot = use
    for argument in node.op_def.input_arg if node.op_def else ():
        listed = node.attr(argument.type_list_attr, ()) if argument.type_list_attr else [None]
        slot -= node.attr(argument.number_attr, 1) if argument.number_attr else len(listed)
        if slot < 0:
            return str(argument.name)
    return ""
