"""The first step of `prepare_cpu_parallelism`: split heavy instructions into tasks."""

from __future__ import annotations

from graphwright_rewriters.analysis.hlo_cost import CostAnalysis
from graphwright_rewriters.hlo import Computation, Instruction, Module, opcodes, partitions, shapes
from graphwright_rewriters.passes.hlo._traits import is_added, is_loop_fusion, may_be_in_place
from graphwright_rewriters.rewriting import Log

_COST_A_TASK = 100_000
_BYTES_A_TASK = 256 << 10
_SPLITTABLE = opcodes.ELEMENTWISE | opcodes.MOVING_DATA | {"reduce", "reduce-window", "fusion"}
# These do no work of their own, so nobody expects them to be split.
_PASSIVE = opcodes.CONTROL_FLOW | {"parameter", "constant", "tuple", "get-tuple-element", "bitcast"}


def assign_partitions(module: Module, max_parallelism: int, log: Log) -> None:
    costs = CostAnalysis(module)
    for computation in _sequential_computations(module):
        for instruction in computation:
            if instruction.opcode in _PASSIVE or is_added(instruction):
                continue
            if cost := costs.of(instruction):
                work = cost.flops + 2 * cost.transcendentals + 10 * cost.bytes_accessed
                tasks, basis = work // _COST_A_TASK, f"cost {work:,}"
            else:
                size = shapes.byte_size(instruction.shape)
                tasks, basis = size // _BYTES_A_TASK, f"cost unknown, {size:,} bytes of output"
            _assign(instruction, min(tasks, max_parallelism), basis, log)


def _assign(instruction: Instruction, tasks: int, basis: str, log: Log) -> None:
    if refusal := _refusal(instruction):
        if tasks > 1:
            log.declined(instruction, refusal)
        return
    counts = partitions.plan_partitions(partitions.outer_sizes(instruction.shape), tasks)
    if counts:
        log.note(f"{instruction.label}: {basis}, partitions {counts}")
    elif tasks > 1:
        log.declined(instruction, "its output has too few elements to split")
    if counts != partitions.read_partitions(instruction):
        partitions.write_partitions(instruction, counts)
        log.changed("instructions split" if counts else "instructions no longer split")


def _refusal(instruction: Instruction) -> str | None:
    shape = instruction.shape
    if instruction.opcode in ("dot", "convolution"):
        return "a library runs it, on threads of its own"
    if may_be_in_place(instruction):
        return "it may update its operand in place"
    if instruction.opcode not in _SPLITTABLE:
        return f"XLA does not split a {instruction.opcode}"
    if instruction.opcode == "fusion" and not is_loop_fusion(instruction):
        return "it is not a loop fusion"
    if not shapes.is_array(shape):
        return "its result is a tuple"
    if any(shape.is_dynamic_dimension):
        return "its size is known only when it runs"
    if shapes.element_bits(shape) < 8:
        return "its elements share bytes, which two tasks must not write at once"
    if partitions.read_config(instruction) is None:
        return "its backend config is not JSON, so partitions cannot be added to it"
    return None


def _sequential_computations(module: Module) -> list[Computation]:
    """The entry, and the loop bodies, branches and calls below it. Not fusions or reducers."""
    found, seen = [module.entry], {module.entry}
    for computation in found:
        for instruction in computation:
            if instruction.opcode in opcodes.CONTROL_FLOW:
                # A loop lists its body first, and then its condition.
                callees = instruction.callees[: 1 if instruction.opcode == "while" else None]
                found += [callee for callee in dict.fromkeys(callees) if callee not in seen]
                seen.update(callees)
    return found
