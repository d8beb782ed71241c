"""The structural check, which every module passes on the way in and after each pass."""

from __future__ import annotations

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.hlo import opcodes, shapes
from graphwright_rewriters.hlo.module import Computation, Instruction, Module

_MIN_OPERANDS = {
    **dict.fromkeys(opcodes.ELEMENTWISE | opcodes.MOVING_DATA - {"iota"}, 1),
    **dict.fromkeys(("bitcast", "get-tuple-element", "while", "conditional", "sort", "fft"), 1),
    **dict.fromkeys(("opt-barrier", "domain", "add-dependency", "cholesky"), 1),
    **dict.fromkeys(("dot", "convolution", "gather", "dynamic-update-slice", "reduce"), 2),
    **dict.fromkeys(("reduce-window", "triangular-solve"), 2),
    **dict.fromkeys(("scatter", "select-and-scatter"), 3),
}
_MIN_CALLEES = {
    **dict.fromkeys(
        ("call", "fusion", "conditional", "map", "reduce", "reduce-window", "scatter"), 1
    ),
    **dict.fromkeys(("while", "select-and-scatter"), 2),
}


def check_module(module: Module) -> None:
    for computation in module.callees_first():
        for instruction in computation.post_order():
            if problem := _problem(instruction, computation):
                raise _invalid(f"The instruction {instruction.label!r} {problem}")
        numbers = [parameter.proto.parameter_number for parameter in computation.parameters]
        if numbers != list(range(len(numbers))):
            raise _invalid(f"The parameters of {computation.label!r} are not numbered from 0")
        if computation.root not in computation:
            raise _invalid(f"The root of {computation.label!r} is not in it")
        _check_schedule(computation)


def _problem(instruction: Instruction, computation: Computation) -> str | None:
    opcode, operands = instruction.opcode, instruction.operands
    if instruction not in computation:
        return f"is used in {computation.label!r}, but is not in it"
    if not opcode:
        return "has no opcode"
    if len(operands) < _MIN_OPERANDS.get(opcode, 0):
        return f"has too few operands for {opcode}"
    if len(instruction.callees) < _MIN_CALLEES.get(opcode, 0):
        return f"calls too few computations for {opcode}"
    if opcode in ("call", "fusion") and len(instruction.callees[0].parameters) != len(operands):
        return f"passes {len(operands)} operands, which its computation does not take"
    if opcode == "tuple" and len(instruction.shape.tuple_shapes) != len(operands):
        return "has a shape that does not match its operands"
    if opcode == "get-tuple-element":
        index = instruction.proto.tuple_index
        if not 0 <= index < len(operands[0].shape.tuple_shapes):
            return f"takes element {index}, which {operands[0].name!r} does not have"
    for _, shape in shapes.leaves(instruction.shape):
        if sorted(shapes.major_to_minor(shape)) != list(range(len(shape.dimensions))):
            return "has a layout that does not match its dimensions"
    return None


def _check_schedule(computation: Computation) -> None:
    if computation.schedule is None:
        return
    done: set[Instruction] = set()
    for step in computation.schedule:
        if step in computation:
            if step in done or not done.issuperset(step.predecessors()):
                raise _invalid(f"The schedule runs {step.label!r} twice, or before what it needs")
            done.add(step)
    for instruction in computation:
        if instruction not in done:
            raise _invalid(f"The schedule leaves out {instruction.label!r}")


def _invalid(problem: str) -> InvalidInputError:
    return InvalidInputError(ErrorReason.INVALID_NODE, f"{problem}. Export the module again.")
