"""Convolutions and products that are fused with a neighbour that their kernel cannot take.

Constant scales between the two are looked through, since the loader folds them into the weights.
"""

from __future__ import annotations

from collections.abc import Iterator

from graphwright_rewriters.graph import Graph, Node, Tensor, Use
from graphwright_rewriters.graph.tensors import element_count
from graphwright_rewriters.graph.traits import ADD_OPS, BATCH_NORM_OPS
from graphwright_rewriters.passes.inference._hazards.hazard import Hazard, Scaled, hazard
from graphwright_rewriters.passes.inference._hazards.view import LoadedGraph
from graphwright_rewriters.passes.inference._linear import is_one_group, may_convolve_padding_alone
from graphwright_rewriters.rewriting import Match, Pattern
from graphwright_rewriters.rewriting.patterns import edge, op, optional

_RESIDUAL_OPS = ADD_OPS | {"AddN"}
_BIAS_OPS = BATCH_NORM_OPS | {"BiasAdd"}


def _biased(layer: Pattern, ops: frozenset[str] = _BIAS_OPS | ADD_OPS) -> Pattern:
    """A bias or a batch norm goes into the kernel before it, whatever that kernel supports."""
    return op(ops, edge("edge", Scaled(layer)), "bias", ...)


def _squeezed(layer: Pattern) -> Pattern:
    return op("Squeeze", Scaled(layer), name="squeeze")


padded_depthwise = Hazard("biases", _biased(op("DepthwiseConv2dNative", ..., padding="EXPLICIT")))
"""The process aborts."""


@hazard("biases", _biased(op("MatMul", ..., name="product")))
def unfit_product(match: Match, graph: LoadedGraph) -> Iterator[Use]:
    if any(graph.readers(match.root, _RESIDUAL_OPS)) and _transposes_data(match.product, graph):
        yield match.edge  # The residual addition would be fused too, and there is no such kernel.
    elif match.root.op in ADD_OPS:
        # Only oneDNN takes an addition for a bias. It has groups, but drops the bias's rank.
        if len(graph.shape(match.bias) or ()) > 2:
            yield match.edge
    elif _may_sum_nothing(match.product, graph):
        yield match.edge  # The fused kernel then leaves out the bias.


@hazard("biases", _biased(_squeezed(op(("Conv2D", "Conv3D"), "x", "filter")), _BIAS_OPS))
def squeezed_channel(match: Match, graph: LoadedGraph) -> Iterator[Use]:
    """The bias moves before the `Squeeze`, and so to another axis if that takes the channels."""
    channels, axes = (graph.shape(match.filter) or (None,))[-1], match.squeeze.attr("squeeze_dims")
    if channels in (1, None) and (not axes or -1 in axes):
        yield match.edge


@hazard("biases", _biased(optional(_squeezed(op("Conv2D", ..., name="layer"))), _BIAS_OPS))
def unfit_convolution(match: Match, graph: LoadedGraph) -> Iterator[Use]:
    """Without oneDNN, the fused kernel takes neither groups nor an empty image."""
    layer = match.layer
    if not is_one_group(layer, graph.shape) or may_convolve_padding_alone(layer, graph.shape):
        yield match.edge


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


_PAD = op("Pad", "x", "amounts", name="pad")


@hazard("paddings", op(("Conv2D", "_FusedConv2D", "Conv3D"), edge("edge", Scaled(_PAD)), ...))
def unfit_padding(match: Match, graph: LoadedGraph) -> Iterator[Use]:
    """oneDNN takes a `Pad` for the convolution's own padding, and reads its spatial part alone."""
    convolution, amounts = match.root, graph.value(match.amounts)
    channel = 1 if convolution.attr("data_format", b"").startswith(b"NC") else -1
    if convolution.attr("padding") != b"VALID":
        fits = convolution.op != "Conv3D"  # Only that one is fused though it pads too.
    else:
        fits = amounts is not None and amounts.shape[:1] > (1,) and not amounts[[0, channel]].any()
    # What waits for the pad would come to wait for the convolution, though that may need it.
    if not fits or match.pad.control_users:
        yield match.edge


_PRODUCT = op("BatchMatMulV2", Scaled("operand", "earlier_factors"), ..., name="product")


@hazard("batched products", op(ADD_OPS, edge("edge", Scaled(_PRODUCT, "factors")), "addend"))
def unfit_addend(match: Match, graph: LoadedGraph) -> Iterator[Use]:
    """oneDNN joins a batch of products, a scale before or after it, and an addition.

    It reads port 0 of the scaled operand and of the addend, and keeps the shape of the product.
    """
    scales = match.factors + match.earlier_factors
    if scales and (
        not graph.is_first_output(match.addend)
        or (not match.factors and not graph.is_first_output(match.operand))
        or any(graph.shape(scale) != () for scale in scales)
        or _may_broadcast(match.root, match.addend, Tensor(match.product), graph)
    ):
        yield match.edge


def fused_addends(graph: Graph) -> Iterator[Node]:
    """The additions that the loader joins with a batch of products as the graph stands."""
    loaded = LoadedGraph(graph)
    for scope in graph.all_scopes():
        for node in scope.with_op(*ADD_OPS) if scope.has_op("BatchMatMulV2") else ():
            matches = loaded.matches(unfit_addend.pattern, node)
            if any(match.factors or match.earlier_factors for match in matches):
                yield node


def _may_broadcast(addition: Node, addend: Tensor, product: Tensor, graph: LoadedGraph) -> bool:
    """An unknown size may be 1, which counts unless the original took the same risk."""
    ones = (1,) if addition in addition.scope.graph.may_fuse else (1, None)
    sizes = zip((graph.shape(product) or ())[::-1], (graph.shape(addend) or ())[::-1], strict=False)
    return any(own in ones and other != 1 for own, other in sizes)
