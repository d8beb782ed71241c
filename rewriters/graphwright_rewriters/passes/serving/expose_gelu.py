from __future__ import annotations

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.traits import BINARY_OPS, UNARY_OPS
from graphwright_rewriters.passes.inference._products import unfused
from graphwright_rewriters.passes.serving._base import ServingPass, is_tunable
from graphwright_rewriters.rewriting import Builder, Facts, GraphView, Rewriter
from graphwright_rewriters.rewriting.patterns import PREVIOUS, chain, op, optional, region

_GATES = ("Erf", "Erfc")
_ELEMENTWISE = UNARY_OPS | BINARY_OPS


def _is_elementwise(node: Node, facts: Facts) -> bool:
    """Whether it does the same in any shape."""
    has_scalars = not any(map(facts.constant_shape, node.inputs))
    return node.op in _ELEMENTWISE and has_scalars and not node.controls


_GATED_LAYER = chain(
    op("_FusedMatMul", "x", "w", "bias", fused_ops=[b"BiasAdd"]),
    optional(op("Reshape", PREVIOUS, "sizes", name="reshape")),
    region(op("Mul", ...), name="gelu", where=_is_elementwise),
)


class ExposeGelu(ServingPass):
    """Put a GELU straight after its layer's product and bias, where oneDNN fuses all three.

    No file can ask for that kernel, since it does not run without oneDNN. TensorFlow picks it while
    loading, but not after a `_FusedMatMul`, and not across the reshape of a layer of rank 3. So the
    product is spelled out again, and the reshape moves after the GELU, where the next layer's own
    reshape undoes it. The GELU keeps its spelling, and no value changes.

    It leaves the approximation by `Tanh`, which TensorFlow does not reliably recognise. Run it
    after `fuse_kernels`.
    """

    name = "expose_gelu"
    needs_ops = _GATES

    def apply(self, rewriter: Rewriter) -> None:
        view = GraphView(rewriter.facts, is_tunable)
        for product in rewriter.nodes("_FusedMatMul"):
            match = view.find(_GATED_LAYER, product)
            if not match or not any(node.op in _GATES for node in match.gelu):
                continue
            if reshape := match.reshape:
                flat = Builder.clone(match.gelu, Tensor(reshape), Tensor(product), "flat")
                rewriter.replace(match.root, Builder.like(reshape, flat, match.sizes))
            rewriter.replace(product, unfused(product, rewriter.facts, stays_apart=False))
            rewriter.changed("GELUs exposed")
