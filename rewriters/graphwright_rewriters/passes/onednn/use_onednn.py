from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, replace

from graphwright_rewriters.graph import Scope, Tensor
from graphwright_rewriters.options import Options
from graphwright_rewriters.passes.onednn import _attention, _layers, _norms
from graphwright_rewriters.passes.onednn._kernels import PRODUCT, SWISH, kernel
from graphwright_rewriters.passes.serving._base import ServingPass, is_tunable
from graphwright_rewriters.passes.serving._symbols import SymbolicShapes
from graphwright_rewriters.rewriting import (
    Builder,
    DeclinedError,
    Facts,
    GraphView,
    Pass,
    Rewriter,
    option,
)
from graphwright_rewriters.rewriting.patterns import op, single_use
from graphwright_rewriters.support.sample_messages import SampleError, read_npz
from graphwright_rewriters.targets import Feature

# Up to here, TensorFlow's own elementwise ops stay on one thread. oneDNN's norm wakes all three
# times.
_SMALL_ELEMENTS = 1 << 16
_SWISH = op("Mul", "x", single_use(op("Sigmoid", "x")))


@dataclass(frozen=True)
class UseOneDnn(ServingPass):
    """Name oneDNN's kernels directly, instead of leaving them to TensorFlow's loader.

    They then run whether or not oneDNN is switched on, and lay their weights out once, though
    those stay in the checkpoint.

    | Kernel | What it takes in |
    | --- | --- |
    | Product | A bias, and a residual or GELU, `Relu`, `Relu6`, `LeakyRelu`, `Elu` or `Tanh` |
    | Convolution | A `Pad`, a bias, a residual, and a rectifier, `Elu`, swish, hard swish or mish |
    | Depthwise convolution | A bias, and `Relu`, `Relu6`, `Elu` or hard swish |
    | Attention | The scale and the mask of its scores, and its softmax |
    | Layer norm, swish | All their ops |

    A residual is taken in only where both sides are sure to have one shape. These kernels' own
    rectifiers turn NaN into 0, so they are used only behind `forward_nans`. Any other `Relu`
    between wide layers becomes a `LeakyRelu` with a slope of 1e-38, which keeps NaN. If such a
    layer overflows to minus infinity, the result is NaN.

    A layer norm of a small request stays as ops that wake no thread. Every form is right for all
    shapes. The pass needs an x86 [target](targets.md), and `serving` leaves it out under any other.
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
        if self.input_elements:
            return self
        sizes = [math.prod(filter(None, shape)) for shape in options.check.shapes.values()]
        for sample in () if sizes else options.check.samples:
            with contextlib.suppress(SampleError):  # The check says what is wrong with it.
                sizes += [value.size for value in read_npz(sample.npz).values()]
        return replace(self, input_elements=max(sizes, default=0))

    def apply(self, rewriter: Rewriter) -> None:
        view = GraphView(rewriter.facts, is_tunable)
        for scope in rewriter.scopes:
            # The nodes that stay keep their shapes, so these hold throughout.
            symbols = SymbolicShapes(scope, rewriter.facts)
            self._fuse_layers(scope, symbols, view, rewriter)
            self._fuse_attention(scope, symbols, view, rewriter)
            self._fuse_elementwise(scope, view, rewriter)

    def _fuse_layers(
        self, scope: Scope, symbols: SymbolicShapes, view: GraphView, rewriter: Rewriter
    ) -> None:
        for head in scope.with_op(*_layers.KERNELS):
            try:
                layer = _layers.find_layer(head, view, symbols)
            except DeclinedError as error:
                rewriter.declined(head, str(error))
                continue
            if layer:
                rewriter.replace(layer.match.root, _layers.fused(layer, view, keeps_layout=True))
                rewriter.changed("products fused" if layer.op == PRODUCT else "convolutions fused")

    def _fuse_attention(
        self, scope: Scope, symbols: SymbolicShapes, view: GraphView, rewriter: Rewriter
    ) -> None:
        for softmax in scope.with_op("Softmax"):
            if new := _attention.softmax_kernel(softmax, view):
                rewriter.replace(softmax, new)
                rewriter.changed("softmaxes replaced")
        for product in scope.with_op("BatchMatMulV2"):
            if found := _attention.fused_product(product, view, symbols):
                rewriter.replace(*found)
                rewriter.changed("batches of products fused")

    def _fuse_elementwise(self, scope: Scope, view: GraphView, rewriter: Rewriter) -> None:
        for node in scope.with_op("Mul", "RealDiv"):
            if not node.is_live:
                continue
            if norm := _norms.find_norm(node, view):
                if self._is_small(norm.x, view.facts):
                    rewriter.declined(node, "a norm this small is quicker on one thread")
                else:
                    rewriter.replace(norm.root, _norms.norm_kernel(norm))
                    rewriter.changed("layer norms fused")
            elif (swish := view.find(_SWISH, node)) and view.facts.shape(swish.x):
                rewriter.replace(node, kernel(Builder(node), SWISH, swish.x))
                rewriter.changed("swishes fused")

    def _is_small(self, tensor: Tensor, facts: Facts) -> bool:
        """In a typical request. A tensor with open sizes is taken to grow as the inputs do."""
        shape = facts.shape(tensor) or ()
        elements = float(math.prod(filter(None, shape)))
        if None in shape:
            inputs = (facts.shape(fed) or () for fed in facts.graph.inputs)
            least = max((math.prod(filter(None, s)) for s in inputs if None in s), default=1)
            elements *= self.input_elements / least or math.inf
        return elements <= _SMALL_ELEMENTS
