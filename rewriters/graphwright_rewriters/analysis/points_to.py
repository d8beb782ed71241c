"""Tuple points-to analysis: which instruction defines the buffer at each part of a value."""

from __future__ import annotations

from typing import NamedTuple

from graphwright_rewriters.hlo import Instruction
from graphwright_rewriters.hlo.shapes import Index

# These give their first operand's buffers under another name.
_FORWARDING_OPCODES = frozenset({"bitcast", "domain", "add-dependency", "opt-barrier"})


class Buffer(NamedTuple):
    """The buffer that an instruction defines at one part of its output."""

    instruction: Instruction
    part: Index


def points_to(instruction: Instruction, part: Index = ()) -> Buffer:
    """The buffer at one part of an instruction's output. As in XLA, it stays in the computation."""
    buffer = Buffer(instruction, part)
    while source := _forwarded_from(buffer):
        buffer = source
    return buffer


def defines_buffer(instruction: Instruction, part: Index = ()) -> bool:
    return _forwarded_from(Buffer(instruction, part)) is None


def _forwarded_from(buffer: Buffer) -> Buffer | None:
    instruction, part = buffer
    opcode, operands = instruction.opcode, instruction.operands
    if opcode == "get-tuple-element":
        return Buffer(operands[0], (instruction.proto.tuple_index, *part))
    if opcode == "tuple" and part:
        return Buffer(operands[part[0]], part[1:])
    # A copy of a tuple is shallow.
    if opcode in _FORWARDING_OPCODES or (opcode == "copy" and part):
        return Buffer(operands[0], part)
    return None
