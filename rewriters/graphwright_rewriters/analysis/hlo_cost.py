"""The work that each HLO instruction does, counted as XLA's own cost analysis counts it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from graphwright_rewriters.hlo import Computation, Instruction, Module, opcodes
from graphwright_rewriters.hlo.shapes import (
    byte_size,
    element_count,
    is_tuple,
    leaves,
    major_to_minor,
)

_FREE_OPCODES = frozenset(
    {"parameter", "constant", "bitcast", "get-tuple-element", "after-all", "domain"}
    | {"add-dependency"}
)
# These only read their operands and write their result.
_PLAIN_OPCODES = opcodes.MOVING_DATA | {
    *("copy", "opt-barrier", "topk", "dynamic-reshape", "dynamic-update-slice", "tuple"),
    *("get-dimension-size", "set-dimension-size", "rng-get-and-update-state"),
}
# A constant of up to this many elements is taken to be built into the code.
_IMMEDIATE_ELEMENTS = 8


class HloCost(NamedTuple):
    flops: int = 0
    transcendentals: int = 0
    bytes_accessed: int = 0


class CostAnalysis:
    """HLO cost analysis. A loop's body counts once, and a conditional as its costliest branch."""

    def __init__(self, module: Module) -> None:
        self._costs: dict[Instruction, HloCost | None] = {}
        self._totals: dict[Computation, HloCost | None] = {}
        for computation in module.callees_first():
            costs = []
            for instruction in computation:
                try:
                    cost = self._cost(instruction)
                except IndexError:  # Its dimension numbers do not fit its shapes.
                    cost = None
                self._costs[instruction] = cost
                costs.append(cost)
            known = [cost for cost in costs if cost is not None]
            self._totals[computation] = _sum(known) if len(known) == len(costs) else None

    def of(self, instruction: Instruction) -> HloCost | None:
        """None if it cannot be worked out, as for a custom call or what holds one."""
        return self._costs[instruction]

    def _cost(self, instruction: Instruction) -> HloCost | None:
        opcode = instruction.opcode
        inner = [cost for callee in instruction.callees if (cost := self._totals[callee])]
        if len(inner) < len(instruction.callees):
            return None
        if opcode in _FREE_OPCODES or _is_free_transpose(instruction):
            return HloCost()
        if opcode in ("call", "while"):
            return _sum(inner)
        if opcode == "conditional":
            return HloCost(*map(max, zip(*inner, strict=True)))
        accessed = _bytes_accessed(instruction)
        if (repeats := _applications(instruction)) is not None:
            work = [
                HloCost(c.flops * n, c.transcendentals * n)
                for c, n in zip(inner, repeats, strict=False)
            ]
            return _sum([*work, HloCost(0, 0, accessed)])
        if opcode in opcodes.TRANSCENDENTAL or opcode in ("rng", "rng-bit-generator"):
            return HloCost(0, _output_elements(instruction), accessed)
        flops = _flops(instruction)
        return None if flops is None else HloCost(flops, 0, accessed)


def _sum(costs: list[HloCost]) -> HloCost:
    return HloCost(*map(sum, zip(*costs, strict=True)))


def _output_bytes(instruction: Instruction) -> int:
    return sum(byte_size(shape) for _, shape in leaves(instruction.shape))


def _output_elements(instruction: Instruction) -> int:
    return sum(element_count(shape) for _, shape in leaves(instruction.shape))


def _applications(instruction: Instruction) -> list[int] | None:
    """How many times an instruction applies each of its computations to scalars."""
    operands = instruction.operands
    outputs = sum(element_count(shape) for _, shape in leaves(instruction.shape)[:1])
    window = math.prod(dimension.size for dimension in instruction.proto.window.dimensions)
    match instruction.opcode:
        case "fusion":
            return [1]
        case "map":
            return [outputs]
        case "reduce":
            return [max(0, element_count(operands[0].shape) - outputs)]
        case "reduce-window":
            return [_window_reductions(instruction, outputs, window)]
        case "select-and-scatter":
            sources = element_count(operands[1].shape)
            return [sources * (window - 1), sources]
        case "scatter":
            return [element_count(operands[-1].shape)]
    return None


def _window_reductions(instruction: Instruction, outputs: int, window: int) -> int:
    """A window that slides over one whole dimension can reuse what it has already reduced."""
    dimensions = list(instruction.proto.window.dimensions)
    wide = [place for place, dimension in enumerate(dimensions) if dimension.size != 1]
    padded = [d for d in dimensions if d.padding_low or d.padding_high]
    if len(wide) == len(padded) == 1:
        dimension = dimensions[wide[0]]
        size = leaves(instruction.shape)[0][1].dimensions[wide[0]]
        if (
            dimension.padding_low == dimension.padding_high == size - 1
            and dimension.size == 2 * size - 1
        ):
            return int(outputs // size + outputs - 1)
    return outputs * (window - 1)


def _flops(instruction: Instruction) -> int | None:
    opcode, proto, operands = instruction.opcode, instruction.proto, instruction.operands
    outputs = element_count(instruction.shape)
    if opcode in opcodes.ARITHMETIC:
        return outputs
    if opcode in _PLAIN_OPCODES:
        return 0
    match opcode:
        case "dot":
            contracted = proto.dot_dimension_numbers.lhs_contracting_dimensions
            return 2 * outputs * int(math.prod(operands[0].shape.dimensions[d] for d in contracted))
        case "convolution":
            return 2 * _convolution_products(instruction)
        case "sort":
            elements = element_count(operands[0].shape)
            return elements * max(elements - 1, 0).bit_length()
        case "fft":
            steps = math.prod(max(length.bit_length() - 1, 0) for length in proto.fft_length)
            return 8 * int(steps) * element_count(operands[0].shape)
        case "all-reduce":
            return _output_elements(instruction)
    return None


def _convolution_products(instruction: Instruction) -> int:
    """The multiplications that fall on real inputs, not on padding or dilation holes."""
    proto, image = instruction.proto, instruction.operands[0].shape
    numbers = proto.convolution_dimension_numbers
    products = image.dimensions[numbers.input_feature_dimension] // (proto.feature_group_count or 1)
    products *= image.dimensions[numbers.input_batch_dimension] // (proto.batch_group_count or 1)
    products *= instruction.shape.dimensions[numbers.output_feature_dimension]
    for place, window in enumerate(proto.window.dimensions):
        inputs = image.dimensions[numbers.input_spatial_dimensions[place]]
        outputs = instruction.shape.dimensions[numbers.output_spatial_dimensions[place]]
        products *= _real_positions(window, inputs, outputs)
    return int(products)


def _real_positions(window: Any, inputs: int, outputs: int) -> int:
    """Along one dimension, the pairs of an output and a kernel position that meet an input."""
    stride, holes = max(window.stride, 1), max(window.base_dilation, 1)
    if window.size * holes > 1 << 16:
        # An upper bound, since the sizes are the file's to choose.
        return int(window.size * outputs)
    count = 0
    for tap in range(window.size):
        offset = tap * window.window_dilation - window.padding_low
        first = max(0, -(offset // stride))
        last = min(outputs - 1, ((inputs - 1) * holes - offset) // stride)
        for start in range(first, min(first + holes, last + 1)):
            if (start * stride + offset) % holes == 0:
                count += (last - start) // holes + 1
    return count


def _bytes_accessed(instruction: Instruction) -> int:
    sizes = [byte_size(operand.shape) for operand in instruction.operands]
    output = _output_bytes(instruction)
    match instruction.opcode:
        case "tuple":
            return byte_size(instruction.shape)
        case "slice" | "dynamic-slice" | "gather":
            return 2 * output + sum(sizes[1:2])
        case "dynamic-update-slice":
            return 2 * sizes[1] + sum(sizes[2:3])
        case "scatter":
            arrays = len(sizes) // 2
            return sizes[arrays] + 3 * sum(sizes[arrays + 1 :])
        case "fusion":
            return _fusion_bytes(instruction.callees[0])
    return output + sum(sizes)


def _fusion_bytes(fused: Computation) -> int:
    """A fusion keeps its inner values in registers, and reads only the slices that it needs."""
    results = fused.root.operands if fused.root.opcode == "tuple" else [fused.root]
    total = 0
    for result in results:
        written = result.operands[1] if result.opcode == "dynamic-update-slice" else result
        total += _output_bytes(written)
    for instruction in fused:
        if instruction.opcode == "parameter":
            total += _bytes_read(instruction)
        elif (
            instruction.opcode == "constant"
            and element_count(instruction.shape) > _IMMEDIATE_ELEMENTS
        ):
            total += byte_size(instruction.shape)
    return total


def _bytes_read(parameter: Instruction) -> int:
    whole = _output_bytes(parameter)
    if is_tuple(parameter.shape):
        return whole
    total, shares_a_read = 0, False
    for user in parameter.users:
        is_source = user.operands[0] is parameter
        if user.opcode in ("slice", "dynamic-slice"):
            total += byte_size(user.shape) if is_source else whole
        elif user.opcode == "dynamic-update-slice":
            total += 0 if is_source else whole
        elif user.opcode in ("broadcast", "reshape"):
            total += whole
        else:
            shares_a_read = True
    return total + whole * shares_a_read


def _is_free_transpose(instruction: Instruction) -> bool:
    """Whether a transpose leaves every element where it is in memory."""
    if instruction.opcode != "transpose":
        return False
    order = [instruction.proto.dimensions[d] for d in major_to_minor(instruction.shape)]
    return order == major_to_minor(instruction.operands[0].shape)
