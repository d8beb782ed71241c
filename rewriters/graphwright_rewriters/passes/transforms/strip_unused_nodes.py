from __future__ import annotations

from dataclasses import dataclass

import tensorflow as tf

from graphwright_rewriters.analysis.rejection import rejection
from graphwright_rewriters.analysis.shapes import Shapes
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.tensors import (
    Shape,
    dtype_name,
    format_shape,
    merge_shapes,
    parse_shape,
    placeholder_shape,
    shape_to_proto,
)
from graphwright_rewriters.passes.inference.prune import Prune
from graphwright_rewriters.rewriting import Builder, GraphPass, Rewriter, option


@dataclass(frozen=True)
class StripUnusedNodes(GraphPass):
    """Do what `prune` does, and give the inputs that it cuts a shape.

    Each named input becomes a `Placeholder`, also one that was a constant or had a default. One
    that already is a `Placeholder` stays as it is, unless `name` asks for it.

    A dtype or a shape that the graph cannot take is declined, and the input keeps its own.
    Verification gives the original the same shapes.
    """

    name = "strip_unused_nodes"
    spelled_options = (("names", "name"),)

    type: str = option("", "The dtype of new placeholders, such as `float` or `int32`.")
    shape: str = option("", 'Their shape, such as `"1,299,299,3"`.')
    names: tuple[str, ...] = option((), "An input that has a dtype or a shape of its own.")
    type_for_name: tuple[str, ...] = option((), "The dtype for each `name`.")
    shape_for_name: tuple[str, ...] = option((), "The shape for each `name`.")

    def __post_init__(self) -> None:
        for key in ("type_for_name", "shape_for_name"):
            if len(getattr(self, key)) not in (0, len(self.names)):
                raise ValueError(f"give one {key} for each name, or none")
        for text in filter(None, (self.type, *self.type_for_name)):
            _parse_dtype(text)
        for text in (self.shape, *self.shape_for_name):
            parse_shape(text)

    def apply(self, rewriter: Rewriter) -> None:
        graph = rewriter.graph
        fed = [node for node, _ in graph.named_inputs]
        new = [node for node in dict.fromkeys(fed) if node.op != "Placeholder"]
        for node in new:
            if node.op in ("Const", "PlaceholderWithDefault"):
                _require_feeding(node, rewriter)
        Prune().apply(rewriter)
        wishes = dict.fromkeys(new, (self.type, self.shape or None))
        inputs = {tensor.name: tensor.node for tensor in graph.inputs}
        for index, name in enumerate(self.names):
            if (name := name.removesuffix(":0")) in inputs:
                node = inputs[name]
                dtype, shape = wishes.get(node, ("", None))
                dtype = self.type_for_name[index] if self.type_for_name else dtype
                wishes[node] = dtype, self.shape_for_name[index] if self.shape_for_name else shape
            else:
                rewriter.log.note(f"{name!r} is not an input, so nothing was set for it.")
        for node, (dtype, shape) in wishes.items():
            if node.op == "Placeholder" and (refusal := _narrow(node, dtype, shape, rewriter)):
                rewriter.declined(node, refusal)


def _parse_dtype(text: str) -> str:
    try:
        return str(tf.as_dtype(text).name)
    except TypeError:
        raise ValueError(f"{text!r} is not a dtype, such as float or int32") from None


def _require_feeding(node: Node, rewriter: Rewriter) -> None:
    graph, tensor = rewriter.graph, Tensor(node)
    if node.control_users or node.controls or tensor in graph.fed_by_loader or not tensor.dtype:
        rewriter.declined(node, "it has to run when it is not fed, so it keeps its value")
        return
    placeholder = Builder(node).op(
        "Placeholder", dtype=tensor.dtype, shape=Shapes.of(graph)[tensor]
    )
    rewriter.reset(node, placeholder)
    graph.findings.assumed.always_fed.append(node.name)
    rewriter.changed("inputs cut")


def _narrow(node: Node, dtype: str, text: str | None, rewriter: Rewriter) -> str | None:
    """Give a placeholder a shape, or say why not."""
    graph = rewriter.graph
    own, own_dtype = (
        placeholder_shape(node.proto, graph.proto.versions.producer),
        node.attr("dtype"),
    )
    if dtype and _parse_dtype(dtype) != dtype_name(own_dtype):
        return f"its readers take {dtype_name(own_dtype)} and not {dtype}, so it stays as it is"
    if text is None:
        return None
    shape = merge_shapes(own, wanted := parse_shape(text))
    if shape is None:
        return f"it is {format_shape(own)}, which {format_shape(wanted)} does not fit"
    if shape == own:
        return None
    _declare(node, shape)
    if reason := rejection(graph):
        _declare(node, own)
        if not rejection(graph):
            return f"TensorFlow refuses the graph with it as {format_shape(shape)}: {reason}"
        _declare(node, shape)
    graph.findings.assumed.shapes[node.name].sizes[:] = [-1 if n is None else n for n in shape]
    rewriter.changed("shapes fixed")
    return None


def _declare(placeholder: Node, shape: Shape | None) -> None:
    attributes = placeholder.edit_attrs()
    attributes["shape"].shape.CopyFrom(shape_to_proto(shape))
    attributes.pop("_output_shapes", None)
