"""Light loops: recurrences whose ops are so small that scheduling them takes much of the time."""

from __future__ import annotations

from tensorflow.python.framework.dtypes import as_dtype

from graphwright_rewriters.analysis.loops import Loop
from graphwright_rewriters.graph import Node, traits
from graphwright_rewriters.graph.tensors import element_count
from graphwright_rewriters.graph.walk import reach
from graphwright_rewriters.passes.inference._products import fused_steps, unfused
from graphwright_rewriters.passes.loops._base import RARE_ATTR
from graphwright_rewriters.passes.serving._base import runs_on_cpu
from graphwright_rewriters.rewriting import Facts, Rewriter
from graphwright_rewriters.targets import Feature

PRODUCTS = ("MatMul", "_FusedMatMul", "_MklMatMul")
_OTHERS = """
    _Arg _Retval Const NoOp BiasAdd Select SelectV2 LogicalNot Split SplitV Tile Fill ZerosLike AddN
    ClipByValue PreventGradient BlockLSTMV2 GRUBlockCell TensorListGetItem TensorListSetItem
    TensorListPushBack TensorListPopBack ReadVariableOp RandomUniform
"""
_LIGHT_OPS = frozenset(_OTHERS.split()).union(
    *(traits.UNARY_OPS, traits.BINARY_OPS, traits.COMPARISON_OPS, traits.RESHAPE_OPS),
    *(traits.SHAPE_ARITHMETIC_OPS, traits.REDUCTION_OPS, PRODUCTS),
)
_MAX_NODES, _MAX_WEIGHTS = 256, 1 << 19
_MAX_XLA_WEIGHTS = 1 << 16


def is_light(loop: Loop, facts: Facts, max_weights: int = _MAX_WEIGHTS) -> bool:
    """Its iterations cannot overlap, since each product needs a state from the one before."""
    body = loop.body
    if len(body) > _MAX_NODES or not _LIGHT_OPS.issuperset([*body.ops(), *loop.cond.ops()]):
        return False
    states = (
        argument
        for slot, argument in enumerate(body.arguments)
        if as_dtype(argument.attr("T")).is_floating and not loop.is_invariant(slot)
    )
    recurrent, weights = reach(states, Node.successors), weight_count(loop, facts)
    return (
        bool(recurrent)
        and all(node in recurrent for node in body.with_op(*PRODUCTS))
        and weights is not None
        and weights <= max_weights
        and all(runs_on_cpu(node) or node.op == "_MklMatMul" for node in (loop.node, *body))
    )


def weight_count(loop: Loop, facts: Facts) -> int | None:
    """That of the products in its body."""
    weights = {node.inputs[1] for node in loop.body.with_op(*PRODUCTS) if node.is_well_formed}
    sizes = [element_count(facts.shape(tensor)) for tensor in weights]
    return None if None in sizes else sum(filter(None, sizes))


def is_for_xla(loop: Loop, facts: Facts) -> bool:
    """Whether the target has it, and it would gain."""
    is_wanted = (
        facts.graph.context.target.has(Feature.XLA) and RARE_ATTR not in loop.node.proto.attr
    )
    return is_wanted and is_light(loop, facts, _MAX_XLA_WEIGHTS)


def unfuse_products(loop: Loop, rewriter: Rewriter) -> None:
    for node in loop.body.with_op("_FusedMatMul"):
        if fused_steps(node, rewriter.facts):
            rewriter.replace(node, unfused(node, rewriter.facts, stays_apart=False))
