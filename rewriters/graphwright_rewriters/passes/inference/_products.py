"""A fused matrix product, as the standard ops that it stands for."""

from __future__ import annotations

import numpy as np

from graphwright_rewriters.graph import Node
from graphwright_rewriters.rewriting import Builder, Facts, New

FUSED_ACTIVATIONS = ("Relu", "Relu6", "Elu", "LeakyRelu")
"""What the fused kernels take with oneDNN and without it, in every TensorFlow from 2.13 on."""


def fused_steps(node: Node, facts: Facts) -> list[str]:
    """`BiasAdd` and any activation, if the node is a product as `fuse_kernels` makes them."""
    if node.op != "_FusedMatMul" or not facts.is_plain(node) or len(node.inputs) != 3:
        return []
    steps = [step.decode(errors="replace") for step in node.attr("fused_ops", [])]
    is_known = steps in (["BiasAdd"], *(["BiasAdd", name] for name in FUSED_ACTIVATIONS))
    return steps if is_known and not facts.reads_reference(node) else []


def unfused(node: Node, facts: Facts, *, stays_apart: bool) -> New:
    """TensorFlow fuses the ops again as it loads them, unless they are to stay apart."""
    build, (data, weights, bias) = Builder(node), node.inputs
    flags = {name: node.attr(name) for name in ("transpose_a", "transpose_b")}
    result = build.op("MatMul", data, weights, **flags)
    value = facts.constant(bias)
    if value is None or value.any() or not np.signbit(value).all():
        result = build.op("BiasAdd", build.guard(result) if stays_apart else result, bias)
    for name in fused_steps(node, facts)[1:]:
        slope = {"alpha": node.attr("leakyrelu_alpha")} if name == "LeakyRelu" else {}
        result = build.op(name, result, **slope)
    return result
