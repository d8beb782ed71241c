"""Holds the program in an `XlaCallModule`, as `jax2tf` makes one, against the HLO allowlist."""

from __future__ import annotations

import functools
from importlib.util import find_spec
from typing import Any

from graphwright_rewriters.graph import Node
from graphwright_rewriters.isolation.allowlist import ALLOWED_CUSTOM_CALLS, ALLOWED_OPCODES

MODULE_OP = "XlaCallModule"

# StableHLO's names for allowed opcodes, where they differ by more than `_` for `-`.
_OPCODES = {
    "broadcast_in_dim": "broadcast",
    "dynamic_broadcast_in_dim": "broadcast",
    "case": "conditional",
    "if": "conditional",
    "composite": "call",
    "dot_general": "dot",
    "dynamic_conv": "convolution",
    "dynamic_gather": "gather",
    "dynamic_iota": "iota",
    "dynamic_pad": "pad",
    "real_dynamic_slice": "dynamic-slice",
    "optimization_barrier": "opt-barrier",
}
_STRUCTURE = ("builtin.module", "func.func", "func.call", "func.return", "stablehlo.return")
# Once the sizes are known, each of these becomes an allowed opcode or nothing.
_RESOLVED_CALLS = (
    *("shape_assertion", "mhlo.erf", "mhlo.tan", "mhlo.topk", "stablehlo.dynamic_top_k"),
    *("stablehlo.dynamic_reduce_window", "stablehlo.dynamic_rng_bit_generator"),
)


def obstacle_in(node: Node) -> str | None:
    """Why an `XlaCallModule` may not run. Reading one can crash, so only a checker asks."""
    if node.op in node.scope.graph.functions or node.named_functions:
        return "calls back into TensorFlow"
    if not find_spec("jax"):
        return "can only be read with the `jax` extra"
    return _obstacle(node.attr("module", b""))


@functools.lru_cache(maxsize=4)
def _obstacle(content: bytes) -> str | None:
    from jax.extend.mlir import deserialize_portable_artifact, ir
    from jax.interpreters.mlir import make_ir_context

    refused: list[str] = []

    def visit(operation: Any) -> Any:
        refused.extend(filter(None, [_refused_name(operation)]))
        return ir.WalkResult.ADVANCE

    with make_ir_context() as context:
        try:
            module = deserialize_portable_artifact(content, context)
        except (RuntimeError, ValueError):
            return "holds no program that this jaxlib can read"
        module.operation.walk(visit)
    return f"holds {refused[0]!r:.80}, which is never run" if refused else None


def _refused_name(operation: Any) -> str | None:
    name: str = operation.name
    if name == "stablehlo.custom_call":
        target: str = operation.attributes["call_target_name"].value
        return None if target in (*ALLOWED_CUSTOM_CALLS, *_RESOLVED_CALLS) else target
    dialect, _, own = name.partition(".")
    opcode = _OPCODES.get(own, own.replace("_", "-"))
    return (
        None
        if name in _STRUCTURE or (dialect == "stablehlo" and opcode in ALLOWED_OPCODES)
        else name
    )
