"""What the steps of `prepare_cpu_parallelism` need to know about an instruction."""

from __future__ import annotations

from graphwright_rewriters.graph.walk import reach
from graphwright_rewriters.hlo import Instruction

PREFIX = "pp_"
"""Starts the name of everything that the pass adds."""

_ADDED_OPCODES = ("call", "copy", "tuple", "get-tuple-element")
_VIEWS = ("tuple", "bitcast", "get-tuple-element")
_IN_PLACE_OPCODES = ("dynamic-update-slice", "scatter")


def is_added(instruction: Instruction) -> bool:
    """Whether an earlier run of the pass made it, so that this run must leave it alone."""
    return instruction.name.startswith(PREFIX) and instruction.opcode in _ADDED_OPCODES


def is_loop_fusion(instruction: Instruction) -> bool:
    return instruction.opcode == "fusion" and instruction.proto.fusion_kind == "kLoop"


def may_be_in_place(instruction: Instruction) -> bool:
    """Whether it may write into an operand's buffer, and so touch only a part of its output."""
    if instruction.opcode != "fusion":
        return instruction.opcode in _IN_PLACE_OPCODES
    results = reach(
        [instruction.callees[0].root], lambda i: i.operands if i.opcode in _VIEWS else ()
    )
    updates = any(result.opcode in _IN_PLACE_OPCODES for result in results)
    return updates or bool(instruction.proto.output_operand_aliasing)
