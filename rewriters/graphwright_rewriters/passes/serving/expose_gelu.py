from __future__ import annotations

from dataclasses import dataclass

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.traits import BINARY_OPS, UNARY_OPS
from graphwright_rewriters.passes.inference._products import fused_steps, unfused
from graphwright_rewriters.passes.serving._base import (
    ServingPass,
    is_tunable,
    only_reader,
)
from graphwright_rewriters.rewriting import Builder, Facts, Rewriter, Value

_GATES = ("Erf", "Erfc")
_ELEMENTWISE = UNARY_OPS | BINARY_OPS
_MAX_NODES = 16


@dataclass(frozen=True)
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
        facts = rewriter.facts
        for product in (n for scope in rewriter.scopes for n in scope.with_op("_FusedMatMul")):
            if fused_steps(product, facts) != ["BiasAdd"]:
                continue
            reader = only_reader(product, facts)
            reshape = reader if reader and reader.op == "Reshape" else None
            if not (gelu := _gelu_of(reshape or product, facts)):
                continue
            if reshape:
                rewriter.replace(gelu[-1], _before_reshape(gelu, reshape))
            rewriter.replace(product, unfused(product, facts, stays_apart=False))
            rewriter.changed("GELUs exposed")


def _gelu_of(source: Node, facts: Facts) -> list[Node]:
    """In order, the nodes that gate a tensor by a function of itself, if nothing else reads any."""
    inside = [source]
    for node in inside:
        for user in (user for user, _ in node.uses if len(node.uses) <= _MAX_NODES):
            is_next = (
                user not in inside
                and len(inside) <= _MAX_NODES
                and user.op in _ELEMENTWISE
                and is_tunable(user, facts)
                and not user.controls
                and all(t.node in inside or facts.constant_shape(t) == () for t in user.inputs)
            )
            if not is_next:
                continue
            inside.append(user)
            if _is_closed(inside) and len(source.uses) > 1:
                is_gelu = user.op == "Mul" and any(n.op in _GATES for n in inside)
                return inside[1:] if is_gelu else []
    return []


def _is_closed(nodes: list[Node]) -> bool:
    """Whether only the last of the nodes is noticed outside them."""
    return all(
        node not in node.scope.pinned
        and not node.control_users
        and all(user in nodes for user, _ in node.uses)
        for node in nodes[:-1]
    )


def _before_reshape(nodes: list[Node], reshape: Node) -> Value:
    data, sizes = reshape.inputs
    copies: dict[Tensor, Value] = {Tensor(reshape): data}
    for node in nodes:
        inputs = [copies.get(tensor, tensor) for tensor in node.inputs]
        copies[Tensor(node)] = Builder.like(node, *inputs, role="flat")
    return Builder.like(reshape, copies[Tensor(nodes[-1])], sizes)
