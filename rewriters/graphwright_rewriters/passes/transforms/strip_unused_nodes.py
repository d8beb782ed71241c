from __future__ import annotations

from dataclasses import dataclass

import tensorflow as tf

from graphwright_rewriters.analysis.import_error import import_error
from graphwright_rewriters.analysis.shapes import Shapes
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.tensors import (
    Shape,
    dtype_name,
    format_shape,
    merge_shapes,
    parse_shape,
    placeholder_shape,
)
from graphwright_rewriters.graph.walk import reach
from graphwright_rewriters.options import Check
from graphwright_rewriters.passes.inference.prune import Prune
from graphwright_rewriters.rewriting import Builder, GraphPass, Rewriter, option


@dataclass(frozen=True)
class StripUnusedNodes(GraphPass):
    """Do what `prune` does, and give the inputs that it cuts a shape.

    Each named input becomes a `Placeholder`, also one that was a constant or had a default. One
    that already is a `Placeholder` stays as it is, unless `name` asks for it.

    A dtype or a shape that the graph cannot take is declined, and the input keeps its own.
    Verification gives the original the same shapes. A `-1` opens a size that was fixed, if this is
    the first pass to change the graph. Only the old size can then be verified.
    """

    name = "strip_unused_nodes"
    needs_guards = True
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
        is_first = not graph.edits
        for node in dict.fromkeys(node for node, _ in graph.named_inputs):
            if node.op in ("Const", "PlaceholderWithDefault"):
                _require_feeding(node, rewriter)
        Prune().apply(rewriter)
        new = (tensor for tensor in graph.inputs if tensor.node.name in graph.context.cut_inputs)
        requested = dict.fromkeys(new, (self.type, self.shape or None))
        inputs = {tensor.name: tensor for tensor in graph.inputs}
        for index, name in enumerate(self.names):
            if tensor := inputs.get(name.removesuffix(":0")):
                dtype, shape = requested.get(tensor, ("", None))
                dtype = self.type_for_name[index] if self.type_for_name else dtype
                requested[tensor] = (
                    dtype,
                    self.shape_for_name[index] if self.shape_for_name else shape,
                )
            else:
                rewriter.log.note(f"{name!r} is not an input, so nothing was set for it.")
        for tensor, (dtype, shape) in requested.items():
            if refusal := _respecify(tensor, dtype, shape, rewriter, is_first):
                rewriter.declined(tensor.node, refusal)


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
    graph.context.cut_inputs.add(node.name)
    graph.context.assume(Check(always_fed=[node.name]))
    rewriter.changed("inputs cut")


def _respecify(
    tensor: Tensor, dtype: str, text: str | None, rewriter: Rewriter, is_first: bool
) -> str | None:
    """Give an input's placeholder a shape, or say why not."""
    graph, node = rewriter.graph, tensor.node
    if node.op == "IdentityN" and node.name in graph.context.cut_inputs:
        node = node.inputs[tensor.port].node
    if node.op != "Placeholder":
        return None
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
    if shape != own:
        rewriter.declare_shape(node, shape)
        if reason := import_error(graph):
            rewriter.declare_shape(node, own)
            if not import_error(graph):
                return f"TensorFlow refuses the graph with it as {format_shape(shape)}: {reason}"
            rewriter.declare_shape(node, shape)
        graph.context.assume(Check(shapes={tensor.name: shape}))
        rewriter.changed("shapes fixed")
    return None if shape == wanted else _widen(node, shape, wanted, rewriter, is_first)


def _widen(
    node: Node, shape: Shape, wanted: Shape, rewriter: Rewriter, is_first: bool
) -> str | None:
    """Open sizes that were fixed, unless something that follows may have them written into it."""
    stays = f"it stays {format_shape(shape)}, since"
    if not is_first:
        return f"{stays} earlier passes may have relied on that. Put strip_unused_nodes first"
    following = reach([node], Node.successors)
    if any(later.called_functions() for later in following):
        return f"{stays} the functions that follow it were traced for that shape"
    for later in following:
        if "_output_shapes" in later.proto.attr:
            del later.edit_attrs()["_output_shapes"]
    rewriter.declare_shape(node, wanted)
    rewriter.changed("shapes opened")
    rewriter.log.note(
        f"{node.name!r} now takes {format_shape(wanted)}, and is verified as "
        f"{format_shape(shape)}. Try other sizes yourself: a Reshape may still hold the old one."
    )
    return None
