from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.types_pb2 import DT_INT32, DT_INT64

from graphwright_rewriters.analysis.shapes.rules import whole
from graphwright_rewriters.analysis.shapes.sizes import SIZE_OPS
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.traits import MEASURING_OPS
from graphwright_rewriters.graph.values import Array, spelled_out, stored_bytes
from graphwright_rewriters.isolation.allowlist import is_listed
from graphwright_rewriters.isolation.kernels import run_node
from graphwright_rewriters.isolation.session import RunError
from graphwright_rewriters.passes.inference._constant_regions import ConstantRegions
from graphwright_rewriters.passes.inference._exact import exact_result
from graphwright_rewriters.passes.inference._output_size import output_bytes
from graphwright_rewriters.rewriting import Builder, GraphPass, Rewriter, option
from graphwright_rewriters.rewriting.copies import NODE_BYTES
from graphwright_rewriters.rewriting.facts import CONSTANT_OR_FORWARDING, SMALL_ELEMENTS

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
_INTEGERS = {DT_INT32: np.int32, DT_INT64: np.int64}
_MAX_GROWTH = 1 << 16
_TOTAL_GROWTH_FACTOR = 1024
# Under a limit on size: what a tensor on the way to a result may add, and what all folds may.
_WORKING_BYTES, _TOTAL_BYTES = 64 << 20, 1 << 30
_TOO_LARGE = "its result is larger than max_constant_size_in_bytes"


@dataclass(frozen=True)
class FoldConstants(GraphPass):
    """Constant folding: replace ops whose results are known in advance with constants.

    An op that reads only constants is run once, to the same bits as on the CPU. `Shape`, `Size`
    and `Rank` become constants where the shape is static, and so do slices and gathers that take
    only the known sizes of a partly known shape. A `Reshape` to a shape with one unknown size gets
    a constant with -1. A result stays in its loop or branch.

    The size of a result is bounded before the op runs, so a small graph that asks for a huge
    tensor costs nothing. Inputs that nothing else reads count against the growth, so a weight of
    any size can be transposed. So do those whose readers are all folded, so it can be normalized
    or sliced into parts too. All folds together may add 1024 times `max_growth`. Unless that
    is raised, folds of shared weights may [add only a little](deployment.md#size) to the model.

    `max_constant_size_in_bytes` limits each new constant in place of that, as in the Graph
    Transform Tool. All folds together may then add 1 GiB.

    It leaves ops that fail, have effects or are unknown, tensors that can be fed, lists and
    resources, and quantized tensors and `FakeQuant` ops, which converters need to see.
    """

    name = "fold_constants"
    needs_constants_in_recipe = True
    needs_guards = True

    max_growth: int = option(_MAX_GROWTH, "The most bytes that folding one op may add.", minimum=0)
    max_constant_size_in_bytes: int = option(
        -1, "The largest constant to write. -1 leaves the limit to `max_growth`.", minimum=-1
    )
    exclude_op: tuple[str, ...] = option((), "An op to leave.")
    exclude_node: tuple[str, ...] = option((), "A node to leave.")

    def apply(self, rewriter: Rewriter) -> None:
        folder = _ConstantFolder(rewriter, self.max_growth, self.max_constant_size_in_bytes)
        ops, names = set(self.exclude_op), set(self.exclude_node)
        for node in rewriter.visit(None):
            if node.op in ops or node.name in names:
                folder.write_operands(node)
            elif node.inputs:
                folder.visit(node)


class _ConstantFolder:
    def __init__(self, rewriter: Rewriter, max_growth: int, max_size: int) -> None:
        self._rewriter, self._facts = rewriter, rewriter.facts
        self._max_growth, self._max_total = max_growth, max_growth * _TOTAL_GROWTH_FACTOR
        self._max_size = max_size if max_size >= 0 else None
        if max_size >= 0:
            self._max_growth, self._max_total = max(max_size, _WORKING_BYTES), _TOTAL_BYTES
        self._has_sizes = rewriter.graph.has_op(*MEASURING_OPS)
        self._unwritten: dict[Node, tuple[Array, int]] = {}
        """Results, with their sizes, that become constants only if their one reader does not."""
        self._oversized: dict[Node, int] = {}
        """Those that are too large for that, each with the folds to count if its reader folds."""

    @functools.cached_property
    def _regions(self) -> ConstantRegions:
        return ConstantRegions(self._facts, self._can_fold, self._max_growth)

    def visit(self, node: Node) -> None:
        first, unwritten = node.inputs[0].node, self._unwritten
        may_fold = first.op in CONSTANT_OR_FORWARDING or first in unwritten
        if not node.uses and node not in node.scope.pinned:
            pass
        elif may_fold and self._is_foldable(node):
            if not self._is_fetched_by_port(node) and self._evaluate(node):
                return
        elif self._has_sizes and node.op in SIZE_OPS and _may_take_sizes(node):
            self.write_operands(node)
            self._fold_sizes(node)
        if unwritten:
            self.write_operands(node)

    def _is_foldable(self, node: Node) -> bool:
        facts, unwritten = self._facts, self._unwritten
        for tensor in node.inputs:
            if tensor.node not in unwritten and not facts.constant_path(tensor):
                return False
        return self._can_fold(node)

    def _can_fold(self, node: Node) -> bool:
        inputs, outputs, _ = node.types
        return (
            _can_run(node.op)
            and node.is_pure
            and self._facts.is_plain(node)
            and _PLAIN_DTYPES.issuperset(inputs or ())
            and _PLAIN_DTYPES.issuperset(outputs or ())
        )

    def _is_fetched_by_port(self, node: Node) -> bool:
        is_fetched = node in node.scope.pinned and len(node.output_dtypes or ()) > 1
        if is_fetched:
            reason = "callers name it, and one constant cannot give all its outputs"
            self._rewriter.declined(node, reason)
        return is_fetched

    def _evaluate(self, node: Node) -> bool:
        outcome = self._run_within_limits(node)
        if isinstance(outcome, str):
            # Static shapes may still tell the size of a constant that is too large to read.
            if not (node.op in MEASURING_OPS and self._fold_sizes(node)):
                self._rewriter.declined(node, outcome)
            return False
        outputs, size = outcome
        is_free = not node.controls and not self._facts.is_ordered(node)
        may_wait = is_free and node.has_single_use and len(outputs) == 1
        is_oversized = self._is_oversized(outputs)
        if is_oversized and not may_wait:
            self._rewriter.declined(node, _TOO_LARGE)
            return False
        folds = 0
        for source in dict.fromkeys(source for source, _ in node.inputs):
            unwritten = self._unwritten.pop(source, None)
            if source in self._oversized:
                folds += self._oversized.pop(source)
            elif unwritten and is_oversized:  # This node may stay, and would read it.
                self._write(source, [unwritten[0]])
        if is_oversized:
            self._oversized[node] = folds + 1
        else:
            self._rewriter.changed("shapes folded" if node.op in MEASURING_OPS else "ops folded")
            self._rewriter.changed("ops folded", folds)
        if may_wait:
            self._unwritten[node] = outputs[0], size
            self._rewriter.visit_later(node.successors()[0])
        else:
            self._write(node, outputs)
        return True

    def _is_oversized(self, outputs: list[Array]) -> bool:
        return self._max_size is not None and max(map(_bytes, outputs), default=0) > self._max_size

    def _run_within_limits(self, node: Node) -> tuple[list[Array], int] | str:
        """The node's outputs and a bound on their bytes, or the reason to leave it."""
        facts, added = self._facts, self._rewriter.graph.added_bytes
        decoded: dict[Tensor, Array] = {}
        freed = shared = 0
        for tensor in dict.fromkeys(node.inputs):
            if tensor.node in self._unwritten:
                decoded[tensor], stored = self._unwritten[tensor.node]
                freed += stored
                continue
            source = tensor.node if tensor.node.op == "Const" else facts.constant_path(tensor)[-1]
            if (value := spelled_out(source, SMALL_ELEMENTS)) is None:
                return "an input is damaged, or is a huge tensor that the file does not spell out"
            if source.has_single_use and (source is tensor.node or facts.is_sole_reader(tensor)):
                decoded[tensor], freed = value, freed + stored_bytes(source)
            else:
                decoded[tensor], shared = value, shared + stored_bytes(source)
        inputs = [decoded[tensor] for tensor in node.inputs]
        size = output_bytes(node, inputs)
        if size is None:
            return "the size of its result cannot be bounded without running it"
        growth = size - freed
        if growth > NODE_BYTES and self._max_size is None and size <= self._regions.limit(node):
            growth = shared = 0
        room = self._max_total - added[FoldConstants.name]
        if growth > min(self._max_growth, room):
            if self._max_size is None:
                return "its result would make the graph grow by more than max_growth allows"
            return _TOO_LARGE if growth > self._max_growth else "folding has added 1 GiB already"
        if (
            shared
            and self._max_growth <= _MAX_GROWTH
            and not facts.copies.take(min(growth, shared))
        ):
            return "it reads a shared weight, and a copy for each reader would add too much"
        exact = exact_result(node, inputs)
        try:
            outputs = run_node(node, inputs) if exact is None else [exact]
        except RunError:
            return "its kernel fails on these inputs, or does not run on a CPU"
        added[FoldConstants.name] += max(growth, 0)
        return outputs, size

    def _fold_sizes(self, node: Node) -> bool:
        """Fold what static shapes decide: all of the node's outputs, or a `Reshape`'s argument."""
        facts = self._facts
        if not facts.is_plain(node):
            return False
        if (outputs := self._known_sizes(node)) and not self._is_fetched_by_port(node):
            self._write(node, outputs)
            self._rewriter.changed("shapes folded")
            return True
        if node.op == "Reshape" and not facts.constant_path(computed := node.inputs[1]):
            sizes = facts.sizes(computed) or ()
            # Beside a size of 0, the number of elements does not tell what -1 stands for.
            is_enough = sizes.count(None) == 1 and all(n is None or n > 0 for n in sizes)
            if is_enough and facts.shape(computed) == (len(sizes),):
                build, dtype = Builder(node), computed.dtype or DT_INT32
                argument = build.constant(np.array([n or -1 for n in sizes]), dtype, "argument")
                self._rewriter.replace(node, build.like(node, node.inputs[0], argument))
                self._rewriter.changed("reshapes given a constant shape")
        return False

    def _known_sizes(self, node: Node) -> list[Array] | None:
        facts, outputs = self._facts, []
        if node.op in MEASURING_OPS and None in map(facts.shape, node.inputs):
            return None
        for port, dtype in enumerate(node.output_dtypes or ()):
            sizes = whole(facts.sizes(Tensor(node, port))) if dtype in _INTEGERS else None
            if sizes is None:
                return None
            shape = whole(facts.shape(Tensor(node, port)))
            outputs.append(np.array(sizes, _INTEGERS[dtype]).reshape(shape))
        return None if self._is_oversized(outputs) else outputs

    def write_operands(self, node: Node) -> None:
        for source, _ in node.inputs:
            if self._oversized.pop(source, None):
                del self._unwritten[source]
                self._rewriter.declined(source, _TOO_LARGE)
            elif source in self._unwritten:
                self._write(source, [self._unwritten.pop(source)[0]])

    def _write(self, node: Node, outputs: list[Array]) -> None:
        build, dtypes = Builder(node), node.output_dtypes or ()
        self._rewriter.replace_all(
            {
                Tensor(node, port): build.constant(value, dtypes[port], f"output_{port}")
                for port, value in enumerate(outputs)
            }
        )


def _bytes(value: Array) -> int:
    return sum(map(len, value.flat)) if value.dtype.kind == "O" else value.nbytes


def _may_take_sizes(node: Node) -> bool:
    return node.op == "Reshape" or (node.output_dtypes or [0])[0] in _INTEGERS


@functools.lru_cache(maxsize=4096)
def _can_run(op: str) -> bool:
    # An identity would only copy a weight.
    return (
        is_listed(op) and op not in ("Identity", "IdentityN") and not op.startswith(_NEVER_FOLDED)
    )
