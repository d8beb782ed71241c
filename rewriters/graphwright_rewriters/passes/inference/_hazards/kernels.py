"""Convolutions and products that are fused with a neighbour that their kernel cannot take.

Constant scales between the two are looked through, since the loader folds them into the weights.
"""

from __future__ import annotations

from collections.abc import Iterator

from graphwright_rewriters.graph import Graph, Node, Tensor, Use
from graphwright_rewriters.graph.tensors import element_count
from graphwright_rewriters.graph.traits import ADD_OPS
from graphwright_rewriters.passes.inference._hazards.view import LoadedGraph
from graphwright_rewriters.passes.inference._linear import is_one_group, may_convolve_padding_alone

_RESIDUAL_OPS = ADD_OPS | {"AddN"}


def unfit_bias(node: Node, graph: LoadedGraph) -> Iterator[Use]:
    """A bias or a batch norm goes into the kernel before it, whatever that kernel supports."""
    for slot in (0, 1) if node.op in ADD_OPS else (0,):
        layer = graph.unscaled(node.inputs[slot])[0].node
        if _cannot_take(layer, Use(node, slot), graph):
            yield Use(node, slot)


def _cannot_take(layer: Node, use: Use, graph: LoadedGraph) -> bool:
    reader = use.node
    if layer.op == "DepthwiseConv2dNative":
        return bool(layer.attr("padding") == b"EXPLICIT")  # The process aborts.
    has_residual = layer.op == "MatMul" and any(graph.chain(reader, _RESIDUAL_OPS))
    if has_residual and _transposes_data(layer, graph):
        return True  # The residual addition would be fused too, and there is no such kernel.
    if reader.op in ADD_OPS:
        # Only oneDNN takes an addition for a bias. It has groups, but drops the bias's rank.
        return layer.op == "MatMul" and len(graph.shape(reader.inputs[1 - use.slot]) or ()) > 2
    if layer.op == "MatMul":
        return _may_sum_nothing(layer, graph)  # The fused kernel then leaves out the bias.
    if layer.op == "Squeeze" and layer.inputs:
        squeezed, layer = layer.attr("squeeze_dims"), graph.unscaled(layer.inputs[0])[0].node
        if layer.op in ("Conv2D", "Conv3D") and len(layer.inputs) == 2:
            channels = (graph.shape(layer.inputs[1]) or (None,))[-1]
            if channels in (1, None) and (not squeezed or -1 in squeezed):
                return True
    return layer.op == "Conv2D" and (
        not is_one_group(layer, graph.shape) or may_convolve_padding_alone(layer, graph.shape)
    )


def _may_sum_nothing(product: Node, graph: LoadedGraph) -> bool:
    if product.inputs and element_count(graph.shape(product.inputs[-1])):
        return False
    axes = not product.attr("transpose_a"), bool(product.attr("transpose_b"))
    shapes = zip(map(graph.shape, product.inputs), axes, strict=False)
    depths = [shape[axis] for shape, axis in shapes if shape and len(shape) == 2]
    return 0 in depths or depths == [None, None]


def _transposes_data(product: Node, graph: LoadedGraph) -> bool:
    sources = (graph.source(tensor).node.op for tensor in product.inputs[:1])
    return bool(product.attr("transpose_a")) or "Transpose" in sources


def unfit_padding(convolution: Node, graph: LoadedGraph) -> Iterator[Use]:
    """oneDNN takes a `Pad` for the convolution's own padding, and reads its spatial part alone."""
    pad = graph.unscaled(convolution.inputs[0])[0].node
    if pad.op != "Pad" or len(pad.inputs) != 2:
        return
    amounts = graph.value(pad.inputs[1])
    channel = 1 if convolution.attr("data_format", b"").startswith(b"NC") else -1
    if convolution.attr("padding") != b"VALID":
        fits = convolution.op != "Conv3D"  # Only that one is fused though it pads too.
    else:
        fits = amounts is not None and amounts.shape[:1] > (1,) and not amounts[[0, channel]].any()
    # What waits for the pad would come to wait for the convolution, though that may need it.
    if not fits or pad.control_users:
        yield Use(convolution, 0)


def unfit_addend(addition: Node, graph: LoadedGraph) -> Iterator[Use]:
    """oneDNN joins a batch of products, a scale before or after it, and an addition.

    It reads port 0 of the scaled operand and of the addend, and keeps the shape of the product.
    """
    for slot, product, factors, earlier_factors in _scaled_products(addition, graph):
        operand, addend = graph.unscaled(product.node.inputs[0])[0], addition.inputs[1 - slot]
        if (
            not graph.is_first_output(addend)
            or (not factors and not graph.is_first_output(operand))
            or any(graph.shape(scale) != () for scale in (*factors, *earlier_factors))
            or _may_broadcast(addition, addend, product, graph)
        ):
            yield Use(addition, slot)


def fused_addends(graph: Graph) -> Iterator[Node]:
    """The additions that the loader joins with a batch of products as the graph stands."""
    loaded = LoadedGraph(graph)
    for scope in graph.all_scopes():
        for node in scope.with_op(*ADD_OPS) if scope.has_op("BatchMatMulV2") else ():
            if node.is_well_formed and any(_scaled_products(node, loaded)):
                yield node


def _scaled_products(
    addition: Node, graph: LoadedGraph
) -> Iterator[tuple[int, Tensor, list[Tensor], list[Tensor]]]:
    """Each with its slot, the scales after it, and those of its first operand."""
    for slot, tensor in enumerate(addition.inputs):
        product, factors = graph.unscaled(tensor)
        if product.node.op == "BatchMatMulV2" and product.node.inputs:
            earlier_factors = graph.unscaled(product.node.inputs[0])[1]
            if factors or earlier_factors:
                yield slot, product, factors, earlier_factors


def _may_broadcast(addition: Node, addend: Tensor, product: Tensor, graph: LoadedGraph) -> bool:
    """An unknown size may be 1, which counts unless the original took the same risk."""
    ones = (1,) if addition in addition.scope.graph.may_fuse else (1, None)
    sizes = zip((graph.shape(product) or ())[::-1], (graph.shape(addend) or ())[::-1], strict=False)
    return any(own in ones and other != 1 for own, other in sizes)
