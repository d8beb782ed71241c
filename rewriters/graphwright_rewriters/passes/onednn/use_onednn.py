from __future__ import annotations

from dataclasses import dataclass, replace

from graphwright_rewriters.analysis.loops import own_loops
from graphwright_rewriters.graph import Scope
from graphwright_rewriters.options import Options
from graphwright_rewriters.passes.loops._light import is_light
from graphwright_rewriters.passes.onednn import _attention, _layers, _norms, _transposes
from graphwright_rewriters.passes.onednn._caches import arrange_weights
from graphwright_rewriters.passes.onednn._kernels import LAYERS, PRODUCT, SWISH, kernel
from graphwright_rewriters.passes.onednn._rectifiers import Rectifiers
from graphwright_rewriters.passes.onednn._sizes import Sizes, largest_input
from graphwright_rewriters.passes.serving._base import ServingPass, is_tunable
from graphwright_rewriters.passes.serving._symbols import SymbolicShapes
from graphwright_rewriters.rewriting import (
    Builder,
    DeclinedError,
    GraphView,
    Pass,
    Rewriter,
    option,
)
from graphwright_rewriters.rewriting.patterns import edge, op, single_use
from graphwright_rewriters.targets import Feature

# Up to these numbers of elements, TensorFlow's own ops are quicker, since they wake no thread.
_SMALL_SWISH, _SMALL_NORM, _SMALL_TRANSPOSE = 4096, 65_536, 160_000
_SWISH = op("Mul", "x", edge("gate", single_use(op("Sigmoid", "x"))))


@dataclass(frozen=True)
class UseOneDnn(ServingPass):
    """Name oneDNN's kernels directly, instead of leaving them to TensorFlow's loader.

    They then run whether or not oneDNN is switched on, and lay their weights out once, though
    those stay in the checkpoint. That takes a copy in memory, which shared weights do not get, nor
    those of products past the first 128 MiB. The kernels have no gradients, and no converter takes
    them.

    | Kernel | What it takes in |
    | --- | --- |
    | Product | A bias, and a residual or GELU, `Relu`, `Relu6`, `LeakyRelu`, `Elu` or `Tanh` |
    | Convolution | A `Pad`, a bias, a residual, and a rectifier, `Elu`, swish, hard swish or mish |
    | Depthwise convolution | A bias, and any of those activations |
    | Attention | The scale and the mask of its scores, and its softmax |
    | Layer norm, swish | All their ops |

    A residual is taken in only where both sides are sure to have one shape. These kernels' own
    rectifiers turn NaN into 0, so they are used only behind `forward_nans`. Any other `Relu`
    between wide layers becomes a `LeakyRelu` with a slope of 1e-38, which keeps NaN. That is not
    done after a mask, or where a later op could tell so small a value from 0. The exact GELU is
    taken in only in the same places. After such a layer, an infinity may turn into NaN where the
    original's does not.

    Waking threads is much of a small request's time. So where `input_elements` makes them small,
    layer norms, swishes, transposes and pointwise convolutions get forms that stay on one thread.
    So do the norms and the attention of a decoder's step, which has one position. Small recurrences
    are left to `pin_loops`. Every form is right for all shapes. The pass needs an x86
    [target](targets.md), and `serving` leaves it out under any other.
    """

    name = "use_onednn"
    requires = Feature.TENSORFLOW | Feature.CPU | Feature.ONEDNN
    needs_constants = True

    input_elements: int = option(
        0,
        "The size of a typical request's largest input, such as 32 for one row of 32 tokens. By "
        "default that of the shapes or samples that are given, or else a large one.",
        minimum=0,
    )

    def for_request(self, options: Options) -> Pass:
        return replace(self, input_elements=self.input_elements or largest_input(options.check))

    def apply(self, rewriter: Rewriter) -> None:
        view = GraphView(rewriter.facts, is_tunable)
        sizes = Sizes(rewriter.facts, self.input_elements)
        given = set(rewriter.graph.with_op(*LAYERS))
        loops = own_loops(rewriter.graph)
        light = {loop.body for loop in loops if is_light(loop, rewriter.facts)}
        for scope in (scope for scope in rewriter.scopes if scope not in light):
            # The nodes that stay keep their shapes, so these hold throughout.
            symbols = SymbolicShapes(scope, rewriter.facts)
            _fuse_layers(scope, symbols, sizes, view, rewriter)
            _fuse_attention(scope, symbols, view, rewriter)
            _fuse_elementwise(scope, sizes, view, rewriter)
            _hide_small_transposes(scope, sizes, view, rewriter)
        arrange_weights([n for n in rewriter.graph.with_op(*LAYERS) if n not in given], rewriter)


def _fuse_layers(
    scope: Scope, symbols: SymbolicShapes, sizes: Sizes, view: GraphView, rewriter: Rewriter
) -> None:
    rectifiers = Rectifiers(scope, rewriter.facts)
    for head in scope.with_op(*_layers.KERNELS):
        try:
            layer = _layers.find_layer(head, view, symbols, sizes, rectifiers)
        except DeclinedError as error:
            rewriter.declined(head, str(error))
            continue
        if layer:
            rewriter.replace(layer.match.root, _layers.fused(layer, view))
            rewriter.changed("products fused" if layer.op == PRODUCT else "convolutions fused")


def _fuse_attention(
    scope: Scope, symbols: SymbolicShapes, view: GraphView, rewriter: Rewriter
) -> None:
    for node in scope.with_op("Softmax", "BatchMatMulV2"):
        if new := _attention.small_form(node, view):
            rewriter.replace(node, new)
            rewriter.changed("small ops kept on one thread")
    for softmax in scope.with_op("Softmax"):
        if new := _attention.softmax_kernel(softmax, view):
            rewriter.replace(softmax, new)
            rewriter.changed("softmaxes replaced")
    for product in scope.with_op("BatchMatMulV2"):
        if found := _attention.fused_product(product, view, symbols):
            rewriter.replace(*found)
            rewriter.changed("batches of products fused")


def _fuse_elementwise(scope: Scope, sizes: Sizes, view: GraphView, rewriter: Rewriter) -> None:
    for node in scope.with_op("Mul", "RealDiv"):
        if not node.is_live:
            continue
        if norm := _norms.find_norm(node, view):
            if sizes.elements(norm.x) <= _SMALL_NORM:
                rewriter.declined(node, "a norm this small is quicker on one thread")
            else:
                rewriter.replace(norm.root, _norms.norm_kernel(norm))
                rewriter.changed("layer norms fused")
        elif (swish := view.find(_SWISH, node)) and view.facts.shape(swish.x):
            if sizes.elements(swish.x) <= _SMALL_SWISH:
                rewriter.reroute([swish.gate], Builder(node).guard(swish.gate.tensor))
                rewriter.changed("small ops kept on one thread")
            else:
                rewriter.replace(node, kernel(Builder(node), SWISH, swish.x))
                rewriter.changed("swishes fused")


def _hide_small_transposes(scope: Scope, sizes: Sizes, view: GraphView, rewriter: Rewriter) -> None:
    matches = (view.find(_transposes.ROW_TRANSPOSE, node) for node in scope.with_op("Transpose"))
    small = {m.root: None for m in matches if m and sizes.elements(m.x) <= _SMALL_TRANSPOSE}
    if small and not _transposes.would_hide_gradient(small, scope):
        for node in small:
            rewriter.replace(node, _transposes.as_integers(node))
        rewriter.changed("small ops kept on one thread", len(small))
