"""Edits that let any two modules be compiled, called and compared in the same way."""

from __future__ import annotations

import zlib

import numpy as np
from tensorflow.compiler.xla.service.hlo_pb2 import HloInstructionProto, HloModuleProto
from tensorflow.compiler.xla.xla_data_pb2 import F32, RNG_NORMAL, TUPLE, ShapeProto

from graphwright_rewriters.hlo import Computation, Instruction, Module, shapes
from graphwright_rewriters.isolation.allowlist import SEED_CALL


def prepare(module: Module) -> None:
    _strip(module)
    _flatten_entry(module)
    for instruction in list(module.instructions()):
        _fix_randomness(instruction)
    for constant in module.elided_constants():
        _make_up(constant)


def _strip(module: Module) -> None:
    """Drop what ties a module to other devices, and its schedule, which XLA makes again."""
    for name in ("schedule", "input_output_alias", "buffer_donor", "spmd_output_sharding"):
        module.proto.ClearField(name)
    module.proto.ClearField("spmd_parameters_shardings")
    for computation in module.computations:
        computation.schedule = None
        computation.edited = True
        for instruction in computation:
            instruction.proto.ClearField("sharding")


def _flatten_entry(module: Module) -> None:
    """Call the entry from a new one that takes arrays and gives a flat tuple of them."""
    inner, outer = module.entry, module.add_computation("check")
    count = 0

    def assemble(shape: ShapeProto) -> Instruction:
        nonlocal count
        if shapes.is_tuple(shape):
            return outer.add("tuple", "argument", shape, [assemble(s) for s in shape.tuple_shapes])
        count += 1
        parameter = outer.add(
            "parameter", "argument", _row_major(shape), parameter_number=count - 1
        )
        return outer.add("copy", "argument", shape, [parameter])

    call = outer.add(
        "call", "check", inner.root.shape, [assemble(p.shape) for p in inner.parameters]
    )
    call.callees = [inner]
    results = []
    for index, shape in shapes.leaves(call.shape):
        value = call
        for place in index:
            part = value.shape.tuple_shapes[place]
            value = outer.add("get-tuple-element", "result", part, [value], tuple_index=place)
        if shapes.is_array(shape):
            results.append(outer.add("copy", "result", _row_major(shape), [value]))
    _make_entry(module, outer, results)


def shell(module: Module) -> HloModuleProto:
    """A module with the same signature, which does nothing."""
    stored = module.store()
    copy = Module(HloModuleProto.FromString(stored.SerializeToString()))
    real, empty = copy.entry, copy.add_computation("shell")
    for number, parameter in enumerate(real.parameters):
        empty.add("parameter", "argument", parameter.shape, parameter_number=number)
    results = [
        empty.add(
            "custom-call",
            "result",
            r,
            custom_call_target="AllocateBuffer",
            custom_call_api_version=1,
        )
        for _, r in shapes.leaves(real.root.shape)
    ]
    copy.computations = [empty]
    _make_entry(copy, empty, results)
    return copy.store()


def _make_entry(module: Module, entry: Computation, results: list[Instruction]) -> None:
    shape = ShapeProto(element_type=TUPLE, tuple_shapes=[result.shape for result in results])
    # StableHLO has no tuple of one.
    entry.root = results[0] if len(results) == 1 else entry.add("tuple", "results", shape, results)
    module.entry = entry
    module.proto.entry_computation_id = entry.proto.id
    module.proto.entry_computation_name = entry.label
    signature = module.proto.host_program_shape
    signature.Clear()
    signature.parameters.extend(parameter.shape for parameter in entry.parameters)
    signature.parameter_names.extend(parameter.name for parameter in entry.parameters)
    signature.result.CopyFrom(entry.root.shape)


def _row_major(shape: ShapeProto) -> ShapeProto:
    layout = {"minor_to_major": range(len(shape.dimensions))[::-1]}
    return ShapeProto(element_type=shape.element_type, dimensions=shape.dimensions, layout=layout)


def _fix_randomness(instruction: Instruction) -> None:
    """XLA seeds every compile and run anew. Here an instruction's name decides what it draws."""
    proto, shape = instruction.proto, instruction.shape
    is_seed = proto.custom_call_target == SEED_CALL or proto.opcode == "rng-get-and-update-state"
    if not is_seed and proto.opcode != "rng":
        return
    rng = np.random.default_rng(zlib.crc32(instruction.name.encode()))
    count = shapes.element_count(shape)
    if is_seed:
        literal = {"shape": shape, "u64s": rng.integers(2**63, size=count).tolist()}
        _become(instruction, "constant", [], literal=literal)
        return
    computation = instruction.computation
    floats = _row_major(ShapeProto(element_type=F32, dimensions=shape.dimensions))

    def add(opcode: str, *operands: Instruction) -> Instruction:
        return computation.add(opcode, "draw", floats, operands)

    is_normal = proto.distribution == RNG_NORMAL
    noise = rng.normal(size=count) if is_normal else rng.random(count)
    draw = computation.add("constant", "draw", floats, literal={"shape": floats, "f32s": noise})
    first, second = (
        add("convert", computation.add("broadcast", "draw", shape, [operand]))
        for operand in instruction.operands
    )
    spread = second if is_normal else add("subtract", second, first)
    _become(instruction, "convert", [add("add", first, add("multiply", spread, draw))])


def _make_up(constant: Instruction) -> None:
    """Give values to an elided constant. Its name decides them, so two modules get the same."""
    computation, shape = constant.computation, constant.shape
    if shapes.is_tuple(shape):
        parts = [computation.add("constant", constant.name, part) for part in shape.tuple_shapes]
        _become(constant, "tuple", parts)
        for part in parts:
            _make_up(part)
        return
    rng = np.random.default_rng(zlib.crc32(constant.name.encode()))
    count, sizes = shapes.element_count(shape), shape.dimensions
    if not shapes.type_name(shape).startswith(("f", "bf", "c")):
        values = rng.integers(2, size=count).astype(float)
    elif len(sizes) < 2:  # A variance must be positive.
        values = rng.uniform(0.1, 0.9, count)
    else:
        values = rng.normal(size=count) / max(count // max(sizes[-1], 1), 1) ** 0.5
    layout = {"minor_to_major": shapes.major_to_minor(shape)[::-1]}
    floats = ShapeProto(element_type=F32, dimensions=sizes, layout=layout)
    made = computation.add("constant", "made_up", floats, literal={"shape": floats, "f32s": values})
    _become(constant, "convert", [made])


def _become(
    instruction: Instruction, opcode: str, operands: list[Instruction], **fields: object
) -> None:
    old = instruction.proto
    instruction.opcode = opcode
    instruction.proto = HloInstructionProto(
        name=old.name, id=old.id, shape=old.shape, opcode=opcode, **fields
    )
    instruction.computation.set_operands(instruction, operands)
