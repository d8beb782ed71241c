from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from tensorflow.core.framework.types_pb2 import DT_INT32

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.analysis.savers import checkpoint_strings
from graphwright_rewriters.graph import Function, Node, Scope, Tensor, Use
from graphwright_rewriters.graph.devices import parse_device
from graphwright_rewriters.graph.interface import fed_nodes
from graphwright_rewriters.graph.tensors import element_count, weight_shape
from graphwright_rewriters.graph.traits import IN_PLACE_OPS
from graphwright_rewriters.rewriting import GraphPass, Rewriter, option


@dataclass(frozen=True)
class CloneConstants(GraphPass):
    """Give each use of a small host constant its own copy.

    A constant that many nodes share ties otherwise separate XLA clusters together. A constant
    qualifies if it is small, and is int32 or placed on a CPU. Each use gets a clone named
    `<name>/clone_<n>`, except that the last keeps the original. Being an output counts as a use.

    Inputs are never cloned, nor are strings that reach a save or restore op, since a clone would
    ignore what is fed. A graph with `InplaceUpdate`, `InplaceAdd` or `InplaceSub` is left alone,
    since it may write to a constant's buffer.

    This follows TensorFlow's `CloneConstantsForBetterClusteringPass`, and is tested against that
    pass's own output on random graphs. It departs from it in three ways: it runs whether or not JIT
    is on, it works in function bodies, and it makes no clone for a control edge, so a second run
    changes nothing.

    It matters only to a runtime that clusters without cloning for itself. With JIT on, TensorFlow
    does clone, and its optimizers merge equal constants again unless they are off.
    """

    name = "clone_constants"

    max_elements: int = option(15, "The most elements that a cloned constant has.", minimum=0)
    default_device: str = option("CPU", "The device type of a node that is not placed.")

    def __post_init__(self) -> None:
        if not self.default_device.isidentifier():
            raise ValueError("default_device must be a device type, such as CPU or GPU")

    def apply(self, rewriter: Rewriter) -> None:
        graph = rewriter.graph
        if writer := next(graph.with_op(*IN_PLACE_OPS), None):
            rewriter.declined(
                writer, "nothing is cloned, since an in-place op may write to a constant"
            )
            return
        feedable = dict.fromkeys(checkpoint_strings(graph), "a saver may feed it")
        feedable |= dict.fromkeys(fed_nodes(graph), "it is an input")
        numbers = itertools.count()
        for scope in graph.scopes():
            shared = set()
            for constant in scope.with_op("Const"):
                refusal = self._refusal(constant) or feedable.get(constant)
                if constant.uses and _edge_count(constant) > 1:
                    if refusal:
                        rewriter.declined(constant, refusal)
                    else:
                        shared.add(constant)
            if shared:
                rewriter.changed(
                    "constants cloned", _clone_for_uses(scope, shared, numbers, rewriter)
                )

    def _refusal(self, constant: Node) -> str | None:
        elements = element_count(weight_shape(constant.proto))
        if elements is None:
            raise InvalidInputError(
                ErrorReason.INVALID_NODE,
                f"The constant {constant.label!r} has no value, or one with an unknown dimension. "
                "Give its `value` a full shape.",
            )
        device = parse_device(constant.device)
        if device is None:
            raise InvalidInputError(
                ErrorReason.INVALID_NODE,
                f"The constant {constant.label!r} is on {constant.device!r}, which is not a device "
                "name. Spell it like '/device:CPU:0', or clear it.",
            )
        if elements > self.max_elements:
            return f"it has more than {self.max_elements} elements"
        device_type = device.type or self.default_device.upper()
        if device_type != "CPU" and constant.attr("dtype") != DT_INT32:
            return "it does not live on the host"
        return None


def _edge_count(constant: Node) -> int:
    return len(constant.uses) + len(constant.control_users) + (constant in constant.scope.pinned)


def _clone_for_uses(
    scope: Scope, shared: set[Node], numbers: Iterator[int], rewriter: Rewriter
) -> int:
    # A function's results come last, so a constant that is returned keeps its name.
    results = scope.results if isinstance(scope, Function) else None
    cloned = 0
    for node in sorted(scope, key=lambda node: node is results):
        for slot, (constant, _) in enumerate(node.inputs):
            if constant in shared and _edge_count(constant) > 1:
                names = (f"{constant.name}/clone_{number}" for number in numbers)
                name = next(name for name in names if scope.fresh_name(name) == name)
                rewriter.reroute([Use(node, slot)], Tensor(rewriter.copy(constant, name)))
                cloned += 1
    return cloned
