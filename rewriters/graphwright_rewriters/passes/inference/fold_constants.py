from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf
from tensorflow.core.framework.types_pb2 import DT_INT32, DT_INT64

from graphwright_rewriters.execution.allowlist import family_of
from graphwright_rewriters.execution.kernels import run_node
from graphwright_rewriters.execution.runtime import RunError
from graphwright_rewriters.graph import Graph, Node, Tensor, Use, edits
from graphwright_rewriters.graph.values import Array, write_constant
from graphwright_rewriters.passes._facts import CONSTANT_OR_FORWARDING, Facts, replace
from graphwright_rewriters.passes.base import GraphPass, Log, option
from graphwright_rewriters.passes.inference._exact import exact_result
from graphwright_rewriters.passes.inference._output_size import output_bytes
from graphwright_rewriters.passes.inference._partial_shapes import SHAPE_OPS, PartialShapes

# Inputs, buffers that are meant to be written, and the marks that quantizing converters read.
_NEVER_FOLDED = (
    *("Placeholder", "FakeParam", "Empty", "Inplace", "ParallelConcat", "_"),
    *("FakeQuant", "QuantizeAndDequantize"),
)
_PLAIN_DTYPES = frozenset(
    tf.as_dtype(name).as_datatype_enum
    for name in (
        *("bool", "string", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
        *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    )
)
# Shape inference sees through these by itself, so folding one tells it nothing.
_INFERRED_OPS = (*SHAPE_OPS, "StridedSlice", "Pack", "ConcatV2")
_MAX_GROWTH = 1 << 16
_TOTAL_GROWTH_FACTOR = 1024
# Folding can reveal shapes, which can allow more folding. Each round is a walk over the graph.
_MAX_ROUNDS = 4


@dataclass(frozen=True)
class FoldConstants(GraphPass):
    """Replace ops whose results are known in advance with constants.

    An op that reads only constants is run once, to the same bits as on the CPU. `Shape`, `Size`
    and `Rank` become constants where the shape is static, and so do slices and gathers that take
    only the known sizes of a partly known shape. A `Reshape` to a shape with one unknown size gets
    a constant with -1. A result stays in its loop or branch.

    The size of a result is bounded before the op runs, so a small graph that asks for a huge
    tensor costs nothing. Inputs that nothing else reads count against the growth, so a weight of
    any size can be transposed. All folds together may add 1024 times `max_growth`. Unless that
    is raised, folds of shared weights may [add an eighth](deployment.md#size) to the model.

    It leaves ops that fail, have effects or are unknown, tensors that can be fed, lists and
    resources, and quantized tensors and `FakeQuant` ops, which converters need to see.
    """

    name = "fold_constants"
    keeps_shapes = True

    max_growth: int = option(_MAX_GROWTH, "The most bytes that folding one op may add.", minimum=0)

    def run(self, graph: Graph, log: Log) -> None:
        folder = _Folder(self.max_growth, log)
        for _ in range(_MAX_ROUNDS):
            progress = [folder.fold_scope(facts) for facts in Facts.of_scopes(graph)]
            if not any(progress):
                break
        for node, reason in folder.refusals.items():
            log.declined(node, reason)


class _Folder:
    def __init__(self, max_growth: int, log: Log) -> None:
        self.refusals: dict[Node, str] = {}
        self._max_growth = max_growth
        self._log = log

    def fold_scope(self, facts: Facts) -> bool:
        """Fold what can be folded, and say whether another round might find more."""
        partial = PartialShapes(facts)
        news = []
        for node in facts.order:
            is_needed = node.inputs and (node.uses or node in facts.scope.pinned)
            if not is_needed or node in self.refusals:
                continue
            if (outputs := partial.outputs(node)) and not self._is_fetched_by_port(node):
                self._log.changed("shapes folded")
                is_news = node.op not in _INFERRED_OPS
            elif _is_foldable(node, facts) and (outputs := self._evaluate(node, facts)):
                self._log.changed("ops folded")
                is_news = outputs[0].dtype.kind == "i" and any(map(_is_out_of_sight, node.inputs))
            else:
                if (sizes := partial.reshape_argument(node)) is not None:
                    news.append(_give_constant_shape(node, sizes, facts))
                    self._log.changed("reshapes given a constant shape")
                continue
            if is_news:
                news.append(node)
            _become_constants(node, outputs, facts)
        if not facts.may_learn_from(news):
            return False
        facts.scope.inferred = None
        return any(node.uses for node in facts.scope.with_op(*SHAPE_OPS))

    def _is_fetched_by_port(self, node: Node) -> bool:
        if node in node.scope.pinned and len(node.output_dtypes or ()) > 1:
            self.refusals[node] = "callers name it, and one constant cannot give all its outputs"
        return node in self.refusals

    def _evaluate(self, node: Node, facts: Facts) -> list[Array] | None:
        if self._is_fetched_by_port(node):
            return None
        outcome = self._run_within_limits(node, facts)
        if isinstance(outcome, str):
            self.refusals[node] = outcome
            return None
        return outcome

    def _run_within_limits(self, node: Node, facts: Facts) -> list[Array] | str:
        """The node's outputs, or the reason to leave it."""
        decoded = {tensor: facts.weights(tensor) for tensor in node.inputs}
        inputs = [value for tensor in node.inputs if (value := decoded[tensor]) is not None]
        if len(inputs) < len(node.inputs):
            return "an input is damaged, or is a huge tensor that the file does not spell out"
        size = output_bytes(node, inputs)
        if size is None:
            return "the size of its result cannot be bounded without running it"
        growth = size - sum(map(facts.stored_bytes, filter(facts.is_sole_reader, decoded)))
        added = facts.scope.graph.added_bytes
        room = self._max_growth * _TOTAL_GROWTH_FACTOR - added[FoldConstants.name]
        if growth > min(self._max_growth, room):
            return "its result would make the graph grow by more than max_growth allows"
        shared = sum(facts.stored_bytes(t) for t in decoded if not facts.is_sole_reader(t))
        if self._max_growth <= _MAX_GROWTH and not facts.copies.take(min(growth, shared)):
            return "it reads a shared weight, and a copy for each reader would add too much"
        exact = exact_result(node, inputs)
        try:
            outputs = run_node(node, inputs) if exact is None else [exact]
        except RunError:
            return "its kernel fails on these inputs, or does not run on a CPU"
        added[FoldConstants.name] += max(growth, 0)
        return outputs


def _is_foldable(node: Node, facts: Facts) -> bool:
    return bool(
        node.inputs[0].node.op in CONSTANT_OR_FORWARDING
        and all(map(facts.constant_path, node.inputs))
        and node.op not in ("Identity", "IdentityN")  # These would only copy a weight.
        and family_of(node.op) == "pure"
        and not node.op.startswith(_NEVER_FOLDED)
        and facts.is_plain(node)
        and not node.op_def.is_stateful
        and _PLAIN_DTYPES.issuperset([*(node.input_dtypes or ()), *(node.output_dtypes or ())])
    )


def _is_out_of_sight(tensor: Tensor) -> bool:
    """Whether shape inference may not have had this constant's value."""
    return tensor.node.op != "Const" or Tensor(tensor.node).dtype not in (DT_INT32, DT_INT64)


def _give_constant_shape(reshape: Node, sizes: Array, facts: Facts) -> Node:
    data, computed = reshape.inputs
    # With nothing else to wait for, the data is what keeps the constant in its loop.
    waits = facts.waits([computed]) or facts.waits([data])
    name, dtype = f"{reshape.name}/argument", computed.dtype or DT_INT32
    constant = edits.add_constant(reshape, name, sizes, dtype, waits)
    reshape.scope.set_input(Use(reshape, 1), constant)
    return constant.node


def _become_constants(node: Node, outputs: Sequence[Array], facts: Facts) -> None:
    dtypes = node.output_dtypes or []
    waits = [*node.controls, *facts.waits(node.inputs)]
    others: dict[int, Tensor] = {}
    for use in list(node.uses):
        if port := use.tensor.port:
            if port not in others:
                name = f"{node.name}/output_{port}"
                others[port] = edits.add_constant(node, name, outputs[port], dtypes[port], waits)
            node.scope.set_input(use, others[port])
    replace(node, "Const", [], {}, waits)
    write_constant(node, outputs[0], dtypes[0])
