"""The shape of each tensor, and the contents of those that hold sizes."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Self

from tensorflow.core.framework.types_pb2 import DT_INT32, DT_INT64, DT_VARIANT

from graphwright_rewriters.analysis.incremental import IncrementalAnalysis
from graphwright_rewriters.analysis.shapes.captures import captured_shapes
from graphwright_rewriters.analysis.shapes.feeds import accepted_shapes, loosened
from graphwright_rewriters.analysis.shapes.rules import (
    FORWARDING_OPS,
    RULED_OPS,
    Sizes,
    ruled_shapes,
)
from graphwright_rewriters.analysis.shapes.sizes import MAX_SIZES, SIZE_OPS, ruled_sizes, sizes_in
from graphwright_rewriters.analysis.shapes.tf_inference import Operand, TensorFlowInference
from graphwright_rewriters.analysis.views import overwritten_nodes
from graphwright_rewriters.graph import Graph, Node, Tensor, tensors, traits
from graphwright_rewriters.graph.interface import fed_nodes
from graphwright_rewriters.graph.tensors import Shape
from graphwright_rewriters.graph.traits import Effect
from graphwright_rewriters.graph.values import constant_of, small_constant, spelled_out
from graphwright_rewriters.isolation.allowlist import is_allowed
from graphwright_rewriters.isolation.sanitize import forbidden_nodes

_Output = tuple[Shape | None, object]
"""A shape, and what is known of the contents: `Sizes`, the `Const` that has them, or nothing."""

_UNKNOWN: _Output = (None, None)
# Inference would take a loop's shapes from its first iteration.
_OPAQUE_OPS = traits.NEXT_ITERATION_OPS | traits.PLACEHOLDER_OPS | {"_Arg", "_Retval"}
# They state the shape that a feed must have.
_STATING_OPS = traits.PLACEHOLDER_OPS | {"Const"}
_READING_OPS = ("ReadVariableOp", "ResourceGather", "VariableShape")


class Shapes(IncrementalAnalysis[Sequence[_Output]]):
    """Shape inference, which follows the graph's edits.

    Ops that may not run, and nodes that TensorFlow rejects, have the shapes that the exporter
    recorded, if any. The rest of the graph is still analysed.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._tensorflow = TensorFlowInference(graph)
        self._ruled_ops = RULED_OPS - traits.MERGE_OPS - graph.functions.keys()
        self._changeable: set[Node] = set()
        """What callers feed or ops overwrite, so that no shape may rest on its present value."""
        self._fed: set[Node] = set()
        self._accepted: dict[Node, Sequence[Shape | None]] = {}
        self._forbidden: Collection[Node] | None = None
        self._captures = captured_shapes(graph)

    @classmethod
    def of(cls, graph: Graph) -> Self:
        shapes = super().of(graph)
        earlier, fed = shapes._changeable, fed_nodes(graph)
        shapes._changeable, shapes._forbidden = fed | overwritten_nodes(graph), None
        if inner := [node for node in fed - shapes._fed if node.op not in _STATING_OPS]:
            shapes._accepted |= accepted_shapes(graph, sorted(inner, key=lambda node: node.serial))
        shapes._fed = fed
        if changed := earlier ^ shapes._changeable:
            shapes.catch_up()
            shapes._revise(sorted(changed, key=lambda node: node.serial))
        return shapes

    def __getitem__(self, tensor: Tensor) -> Shape | None:
        node, port = tensor
        outputs = self.at(node)
        return outputs[port][0] if 0 <= port < len(outputs) else None

    def sizes(self, tensor: Tensor) -> Sizes | None:
        """The elements of a small tensor of integers, if anything is known of them."""
        node, port = tensor
        outputs = self.at(node)
        contents = outputs[port][1] if 0 <= port < len(outputs) else None
        return contents if isinstance(contents, tuple) else None

    def of_variable(self, handle: Tensor) -> Shape | None:
        node = handle.node
        is_own = node.op == "VarHandleOp" and node not in self._changeable
        return tensors.weight_shape(node.proto) if is_own else self._captures.get(node)

    def _sources(self, node: Node) -> Iterable[Node]:
        if node.op in traits.MERGE_OPS and not self._is_transparent(node):
            return ()
        return [tensor[0] for tensor in node.inputs]

    def _derive(self, node: Node) -> Sequence[_Output]:
        outputs = [_constant(node)] if node.op == "Const" else self._infer(node)
        if node not in self._changeable:
            return outputs
        shapes = [shape for shape, _ in outputs]
        if node in self._accepted:
            shapes = list(map(loosened, shapes, self._accepted[node]))
        return [(shape, None) for shape in shapes]

    def _infer(self, node: Node) -> Sequence[_Output]:
        op, known = node.op, self._known
        if op in _READING_OPS and (read := self._read_of_capture(node)):
            return [read]
        if op not in self._ruled_ops and not self._is_transparent(node):
            return [(shape, None) for shape in self._opaque(node)]
        inputs, shapes, sizes = [], [], list[Sizes | None]()
        for source, port in node.inputs:
            outputs = known[source]
            shape, contents = output = outputs[port] if 0 <= port < len(outputs) else _UNKNOWN
            inputs.append(output)
            shapes.append(shape)
            sizes.append(contents if type(contents) is tuple else None)
        if op in FORWARDING_OPS and len(inputs) == 1:
            return inputs
        if (found := ruled_shapes(node, shapes, sizes)) is None:
            return self._import(node)
        if op == "Switch" or (op == "Enter" and node.attr("is_constant")):
            return inputs[:1] * len(found)
        may_hold_sizes = op in traits.MEASURING_OPS or (op in SIZE_OPS and any(sizes))
        if may_hold_sizes and (elements := ruled_sizes(node, shapes, sizes, found)):
            return list(zip(found, elements, strict=True))
        return [(shape, None) for shape in found]

    def _read_of_capture(self, node: Node) -> _Output | None:
        shape = self._captures.get(node.inputs[0].node) if node.is_well_formed else None
        if shape is None:
            return None
        if node.op == "ReadVariableOp":
            return shape, None
        if node.op == "VariableShape":
            return (len(shape),), shape
        ids, _ = self._output(node.inputs[1])
        return None if ids is None or node.attr("batch_dims") else ((*ids, *shape[1:]), None)

    def _import(self, node: Node) -> Sequence[_Output]:
        found = self._tensorflow.shapes(node, self._operand, self._is_transparent)
        if found is None:
            found = tensors.recorded_shapes(node.proto)
        # TensorFlow knows more of a handle than its shape, so two are never taken for equal.
        has_handle = node.types.gives_handle or DT_VARIANT in (node.output_dtypes or ())
        return [(shape, object() if has_handle else None) for shape in found]

    def _is_transparent(self, node: Node) -> bool:
        """Whether the node's shapes may be worked out from its inputs."""
        op = node.op
        if op in traits.MERGE_OPS:
            return not any(source.op in traits.NEXT_ITERATION_OPS for source, _ in node.inputs)
        if op in _OPAQUE_OPS or op in self._graph.functions or not is_allowed(node):
            return False
        return traits.effect_of(op) == Effect.PURE or not node.named_functions

    def _opaque(self, node: Node) -> Sequence[Shape | None]:
        if node.op in traits.PLACEHOLDER_OPS:
            return [tensors.placeholder_shape(node.proto, self._graph.proto.versions.producer)]
        if not node.called_functions():
            return tensors.recorded_shapes(node.proto)
        if self._forbidden is None:
            self._forbidden = forbidden_nodes(self._graph)
        stated = list(map(tensors.shape_from_proto, node.attr("output_shapes", ())))
        if node in self._forbidden or (node.op in traits.WHILE_OPS and not stated):
            return tensors.recorded_shapes(node.proto)
        if node.op in self._graph.functions:
            return self._tensorflow.shapes_of_call(node, self._operand, self._forbidden)
        fits = node.op in traits.FUNCTIONAL_OPS and len(stated) == len(node.output_dtypes or ())
        return stated if fits else ()

    def _output(self, tensor: Tensor) -> _Output:
        node, port = tensor
        outputs = self._known.get(node, ())
        return outputs[port] if 0 <= port < len(outputs) else _UNKNOWN

    def _operand(self, tensor: Tensor) -> Operand:
        shape, contents = self._output(tensor)
        if isinstance(contents, Node):
            return Operand(shape, small_constant(Tensor(contents)))
        return Operand(shape, contents if isinstance(contents, tuple) else None)


def _constant(node: Node) -> _Output:
    known = constant_of(node)
    if known.elements is None:
        return known.shape, None
    if known.elements > MAX_SIZES or known.dtype not in (DT_INT32, DT_INT64):
        return known.shape, node
    value = spelled_out(node, MAX_SIZES)
    return known.shape, None if value is None else sizes_in(value)
