"""Whether one tensor can stand for a list, and what its dtype and shape then are."""

from __future__ import annotations

import functools

from tensorflow.core.framework import types_pb2

from graphwright_rewriters.analysis.shapes.feeds import loosened
from graphwright_rewriters.analysis.tensor_lists import WRITING_OP, TensorList
from graphwright_rewriters.graph import Node
from graphwright_rewriters.graph.tensors import Shape, dtype_name, merge_shapes, recorded_shape
from graphwright_rewriters.passes.lite._dense import DenseList
from graphwright_rewriters.rewriting import DeclinedError, Facts

PICKING_OPS = ("TensorListGetItem", "TensorListGather")
_STACKING_OP = "TensorListStack"
_KNOWN_OPS = (WRITING_OP, *PICKING_OPS, _STACKING_OP, "TensorListLength")
_WRITABLE_DTYPES = (
    *(types_pb2.DT_FLOAT, types_pb2.DT_HALF, types_pb2.DT_BFLOAT16),
    *(types_pb2.DT_INT32, types_pb2.DT_INT64, types_pb2.DT_BOOL),
)


def is_only_read(found: TensorList) -> bool:
    """Whether it is just a view of the rows of a tensor."""
    is_unstacked = all(maker.op == "TensorListFromTensor" for maker in found.makers)
    return is_unstacked and not any(user.op == WRITING_OP for user in found.users)


def checked_dtype(found: TensorList) -> int:
    if found.escapes:
        raise DeclinedError("it is fed or fetched, or meets a list of unknown origin")
    for user in found.users:
        if user.op not in _KNOWN_OPS or not user.is_well_formed:
            raise DeclinedError(f"it is given to {user.op}")
    dtypes = {node.attr("element_dtype") for node in (*found.makers, *found.users)} - {None}
    if len(dtypes) != 1 or types_pb2.DT_VARIANT in dtypes:
        raise DeclinedError("it holds lists, or is held by one")
    dtype: int = dtypes.pop()
    return dtype


def layout_of(found: TensorList, facts: Facts) -> DenseList:
    """For a list that is reserved or written."""
    dtype = checked_dtype(found)
    if dtype not in _WRITABLE_DTYPES:
        raise DeclinedError(f"LiteRT cannot update a tensor of {dtype_name(dtype)}")
    writes = [user for user in found.users if user.op == WRITING_OP]
    grows = any(write.attr("resize_if_index_out_of_bounds") for write in writes)
    lengths = {_length(maker, facts) for maker in found.makers}
    length = None if grows or len(lengths) > 1 else lengths.pop()
    dense = DenseList(dtype, length, _element_shape(found, writes, facts), grows)
    is_in_frame = any(node.op == "NextIteration" for node, _ in found.tensors)
    if is_in_frame and (grows or None in dense.element):
        raise DeclinedError("its shape would change in a Switch/Merge loop")
    return dense


def _element_shape(found: TensorList, writes: list[Node], facts: Facts) -> Shape:
    if len(stated := {_stated_shape(maker, facts) for maker in found.makers}) > 1:
        raise DeclinedError("it meets a list whose elements have another shape")
    own = stated.pop()
    shapes = [_merged([own, facts.shape(write.inputs[2])]) for write in writes]
    shapes += [own] * (not writes or any(n.op == "TensorListFromTensor" for n in found.makers))
    element = functools.reduce(loosened, shapes)
    if (element is None or None in element) and any(u.op in PICKING_OPS for u in found.users):
        raise DeclinedError("it is read by index, and its elements may differ in shape")
    # A stack fails unless all elements have the shape that it states.
    stacks = [user for user in found.users if user.op == _STACKING_OP]
    element = _merged([element, *(_stated_shape(stack, facts) for stack in stacks)])
    if element is None:
        recorded = (recorded_shape(stack.proto) for stack in stacks)
        element = _merged([shape[1:] for shape in recorded if shape])
    if element is None:
        raise DeclinedError("the rank of its elements is not known")
    return element


def _stated_shape(node: Node, facts: Facts) -> Shape | None:
    """What a maker or a stack says of the elements."""
    sizes = facts.constant(node.inputs[node.op != "TensorListReserve"])
    if sizes is None or sizes.ndim > 1:
        raise DeclinedError("the shape of its elements is computed")
    stated = tuple(None if size < 0 else size for size in sizes.tolist()) if sizes.ndim else None
    rows = facts.shape(node.inputs[0]) if node.op == "TensorListFromTensor" else None
    return _merged([stated, rows[1:]]) if rows else stated


def _length(maker: Node, facts: Facts) -> int | None:
    if maker.op == "TensorListFromTensor":
        return (facts.shape(maker.inputs[0]) or (None,))[0]
    return (facts.sizes(maker.inputs[-1]) or (None,))[0]


def _merged(shapes: list[Shape | None]) -> Shape | None:
    merged = merge_shapes(*shapes)
    if merged is None and any(shape is not None for shape in shapes):
        raise DeclinedError("its elements differ in shape")
    return merged
