"""How an instruction's output is split among tasks, and where XLA reads that."""

from __future__ import annotations

import json
import math
from typing import Any

from tensorflow.compiler.xla.xla_data_pb2 import ShapeProto

from graphwright_rewriters.hlo.module import Instruction
from graphwright_rewriters.hlo.shapes import major_to_minor

_KEY = "outer_dimension_partitions"


def outer_sizes(shape: ShapeProto) -> list[int]:
    """An array's sizes, from major to minor."""
    return [shape.dimensions[dimension] for dimension in major_to_minor(shape)]


def plan_partitions(sizes: list[int], target: int) -> list[int]:
    """How many pieces to cut each outer dimension into, for at most `target` pieces in all."""
    outer: list[int] = []
    product = 1
    for size in sizes:
        if product >= target:
            break
        outer.append(size)
        product *= size
    target = min(target, product)
    if target <= 1:
        return []
    root = round(target ** (1 / len(outer)))
    root -= root ** len(outer) > target
    counts = [min(root, size) for size in outer]
    for place, size in enumerate(outer):
        others = math.prod(counts) // counts[place]
        counts[place] = min(size, target // others)
    return counts


def read_config(instruction: Instruction) -> dict[str, Any] | None:
    """The instruction's backend config, or None if it is not a JSON object."""
    proto = instruction.proto
    content = proto.backend_config
    if proto.HasField("backend_config_payload"):
        payload, shared = (
            proto.backend_config_payload,
            instruction.computation.module.proto.payloads,
        )
        if payload.HasField("id") and not 0 <= payload.id < len(shared):
            return None
        content = shared[payload.id] if payload.HasField("id") else payload.value
    try:
        config = json.loads(content or b"{}")
    except (ValueError, RecursionError):
        return None
    return config if isinstance(config, dict) else None


def read_partitions(instruction: Instruction) -> list[int]:
    try:
        return [int(count) for count in (read_config(instruction) or {}).get(_KEY, ())]
    except (TypeError, ValueError, OverflowError):
        return []


def write_partitions(instruction: Instruction, counts: list[int]) -> None:
    """Record the partitions, and keep the rest of the config."""
    config = (read_config(instruction) or {}) | {_KEY: [str(count) for count in counts]}
    # A payload may be shared with other instructions. XLA still reads the older field.
    instruction.proto.ClearField("backend_config_payload")
    instruction.proto.backend_config = json.dumps(config, separators=(",", ":")).encode()
    instruction.computation.edited = True
