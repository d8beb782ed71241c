"""A `TensorArray` as a tensor list. Its flow orders its writes, and so can carry its contents."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_VARIANT

from graphwright_rewriters.analysis.shapes.rules import whole
from graphwright_rewriters.graph import Node, Tensor, Use
from graphwright_rewriters.graph.tensors import shape_from_proto
from graphwright_rewriters.graph.traits import HANDLE_CARRYING_OPS, SWITCH_OPS
from graphwright_rewriters.graph.values import constant, small_constant
from graphwright_rewriters.graph.walk import behind_identities, reach
from graphwright_rewriters.passes.inference._retype import retype
from graphwright_rewriters.rewriting import Builder, Facts, GraphView, New, Rewriter
from graphwright_rewriters.rewriting.patterns import op

_WRITE, _SCATTER = "TensorArrayWriteV3", "TensorArrayScatterV3"
_READ, _GATHER, _SIZE = "TensorArrayReadV3", "TensorArrayGatherV3", "TensorArraySizeV3"
_UP_TO_SIZE = op(_GATHER, "array", op("Range", "start", op(_SIZE, "array", "flow"), ...), "flow")
_MAX_INDICES = 1 << 20


class TensorArray(NamedTuple):
    maker: Node
    handles: list[Node]
    """The nodes that hand its handle on."""
    flows: list[Node]
    """Those that hand its flow on."""
    users: list[Node]
    """Each takes the handle first, and the flow last."""

    @classmethod
    def of(cls, maker: Node) -> TensorArray:
        handles = _onward(Tensor(maker), HANDLE_CARRYING_OPS)
        flows = _onward(Tensor(maker, 1), HANDLE_CARRYING_OPS | {_WRITE, _SCATTER})
        users = _readers([*Tensor(maker).uses, *(use for node in handles for use in node.uses)])
        carriers = [node for node in flows if node.op in HANDLE_CARRYING_OPS]
        return cls(maker, handles, carriers, users)

    @property
    def writes(self) -> list[Node]:
        return [user for user in self.users if user.op in (_WRITE, _SCATTER)]

    @property
    def tensors(self) -> list[Tensor]:
        """Those that are its flow."""
        ports = ((n, range(2 if n.op in SWITCH_OPS else 1)) for n in (*self.flows, *self.writes))
        return [Tensor(self.maker, 1), *(Tensor(n, port) for n, some in ports for port in some)]

    def refusal(self, facts: Facts) -> str | None:
        flows, writes = set(self.tensors), self.writes
        readers = _readers(use for tensor in flows for use in tensor.uses)
        for node in (*self.users, *readers):
            if node.op not in (_WRITE, _SCATTER, _READ, _GATHER, _SIZE):
                return f"it is given to {node.op}"
        carriers = (self.maker, *self.handles, *self.flows, *writes)
        if any(node in node.scope.pinned for node in carriers):
            return "it is fed or fetched"
        if not all(map(facts.is_plain, (*carriers, *self.users))):
            return "one of its nodes is fed or malformed"
        sources = [
            t for node in self.flows for t in node.inputs[: 1 if node.op == "Switch" else None]
        ]
        # The array is changed in place, so a write could also be seen by way of a control edge.
        if (
            set(readers) != set(self.users)
            or not flows.issuperset([*sources, *(user.inputs[-1] for user in self.users)])
            or len({write.inputs[-1] for write in writes}) < len(writes)
            or any(node.control_users for node in (self.maker, *self.handles, *writes))
        ):
            return "its flow does not order all its writes"
        scatters = [write for write in writes if write.op == _SCATTER]
        if scatters and not (
            len(writes) == 1
            and Tensor(self.maker, 1).uses == [(scatters[0], 3)]
            and _is_range(scatters[0].inputs[1])
            and all(user.op != _SIZE for user in self.users)
        ):
            return "a scatter does more to it than unstack a tensor"
        return None


def to_list(array: TensorArray, rewriter: Rewriter) -> None:
    maker, build, dtype = array.maker, Builder(array.maker), array.maker.attr("dtype")
    stated, grows = maker.attr("element_shape"), bool(maker.attr("dynamic_size"))
    stacks = {user for user in array.users if _takes_all(user, maker, rewriter.facts)}
    retype(
        [tensor for tensor in array.tensors if tensor.node in array.flows], DT_VARIANT, (), rewriter
    )
    for user in array.users:  # Or they would wait for the handle, and so keep it.
        rewriter.set_inputs(user, user.inputs[1:])
    rewriter.remove(array.handles)
    rewriter.replace_all_uses(Tensor(maker, 1), Tensor(maker))
    sizes = _sizes(stated, build)
    rewriter.replace(
        maker, build.op("TensorListReserve", sizes, *maker.inputs, element_dtype=dtype)
    )
    for node in (maker, *array.writes):
        node.edit_attrs().pop("_output_shapes", None)
    for user in array.users:
        if user.is_live:
            rewriter.replace(
                user, _as_list_op(user, dtype, stated, grows=grows, stacks=user in stacks)
            )


def _as_list_op(user: Node, dtype: int, stated: Any, *, grows: bool, stacks: bool) -> New:
    build, (*given, flow) = Builder(user), user.inputs
    sizes = _sizes(user.attr("element_shape", stated), build)
    if user.op == _WRITE:
        return build.op("TensorListSetItem", flow, *given, resize_if_index_out_of_bounds=grows)
    if user.op == _SCATTER:
        return build.op("TensorListFromTensor", given[1], sizes)
    if user.op == _READ:
        return build.op("TensorListGetItem", flow, *given, sizes, element_dtype=dtype)
    if user.op == _SIZE:
        return build.op("TensorListLength", flow)
    stack = build.op("TensorListStack", flow, sizes, element_dtype=dtype)
    return stack if stacks else build.gather(stack, given[0], Tparams=dtype)


def _sizes(stated: Any, build: Builder) -> New:
    shape = shape_from_proto(stated)
    sizes = -1 if shape is None else [-1 if size is None else size for size in shape]
    return build.integers(sizes, "element_shape")


def _onward(tensor: Tensor, ops: frozenset[str]) -> list[Node]:
    def step(node: Node) -> list[Node]:
        return [user for user, _ in node.uses if user.op in ops]

    return list(reach((user for user, _ in tensor.uses if user.op in ops), step))


def _readers(uses: Iterable[Use]) -> list[Node]:
    return list({user: None for user, _ in uses if user.op not in HANDLE_CARRYING_OPS})


def _takes_all(gather: Node, maker: Node, facts: Facts) -> bool:
    if gather.op != _GATHER or not _is_range(indices := gather.inputs[1]):
        return False
    size, known = maker.inputs[0], whole(facts.sizes(maker.inputs[0]))
    is_as_made = indices.node.inputs[1:2] == [size] or (known and known == facts.shape(indices))
    is_fixed = is_as_made and not maker.attr("dynamic_size")
    return bool(is_fixed or GraphView(facts).find(_UP_TO_SIZE, gather))


def _is_range(indices: Tensor) -> bool:
    """Whether they are 0, 1, 2 and so on."""
    node = behind_identities(indices).node
    if node.op == "Range" and node.is_well_formed:
        start, _, step = (small_constant(behind_identities(tensor)) for tensor in node.inputs)
        return bool(start == 0 and step == 1)
    value = constant(Tensor(node), _MAX_INDICES)
    return value is not None and np.array_equal(value, np.arange(value.size))
