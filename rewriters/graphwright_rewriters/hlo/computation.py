"""Instructions, and the computations that hold and edit them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from tensorflow.compiler.xla.service.hlo_pb2 import (
    HloComputationProto,
    HloInstructionProto,
    HloModuleProto,
)
from tensorflow.compiler.xla.xla_data_pb2 import ShapeProto

from graphwright_rewriters.support.toposort import post_order


class Owner(Protocol):
    """What a computation knows of its module."""

    proto: HloModuleProto
    entry: Computation

    def fresh_name(self, base: str) -> str: ...

    def add_computation(self, name: str) -> Computation: ...


class Instruction:
    """An `HloInstructionProto` and its edges. Its ids are stale until it is stored."""

    __slots__ = (
        "callees",
        "computation",
        "control_users",
        "controls",
        "name",
        "opcode",
        "operands",
        "proto",
        "users",
    )

    def __init__(self, computation: Computation, proto: HloInstructionProto) -> None:
        self.computation = computation
        self.proto = proto
        self.name: str = proto.name
        self.opcode: str = proto.opcode
        self.operands: Sequence[Instruction] = ()
        self.users: dict[Instruction, None] = {}
        self.controls: dict[Instruction, None] = {}
        """The control predecessors."""
        self.control_users: dict[Instruction, None] = {}
        """The control successors."""
        self.callees: list[Computation] = []

    def __repr__(self) -> str:
        return f"<{self.opcode} {self.label}>"

    @property
    def label(self) -> str:
        in_entry = self.computation is self.computation.module.entry
        return self.name if in_entry else f"{self.name}@{self.computation.label}"

    @property
    def shape(self) -> ShapeProto:
        return self.proto.shape

    def predecessors(self) -> list[Instruction]:
        return [*self.operands, *self.controls]


class Computation:
    def __init__(self, module: Owner, proto: HloComputationProto) -> None:
        self.module = module
        self.proto = proto
        self.label: str = proto.name
        self.root: Instruction
        self.schedule: list[Instruction] | None = None
        """The order of execution, if the module has one. It may list some that have left."""
        self.edited = False
        self._instructions: dict[Instruction, None] = {}

    def __iter__(self) -> Iterator[Instruction]:
        return iter(list(self._instructions))

    def __len__(self) -> int:
        return len(self._instructions)

    def __contains__(self, instruction: Instruction) -> bool:
        return instruction in self._instructions

    @property
    def parameters(self) -> list[Instruction]:
        found = [instruction for instruction in self if instruction.opcode == "parameter"]
        return sorted(found, key=lambda parameter: parameter.proto.parameter_number)

    def callees(self) -> list[Computation]:
        return [callee for instruction in self for callee in instruction.callees]

    def post_order(self) -> list[Instruction]:
        return post_order(self, Instruction.predecessors, "Remove one of these edges.")

    def adopt(self, instruction: Instruction) -> Instruction:
        """Take in an instruction that is new, or that another computation has."""
        previous = instruction.computation
        if previous is not self:
            del previous._instructions[instruction]
            previous.edited = self.edited = True
            instruction.computation = self
        self._instructions[instruction] = None
        return instruction

    def add(
        self,
        opcode: str,
        name: str,
        shape: ShapeProto,
        operands: Sequence[Instruction] = (),
        **fields: Any,
    ) -> Instruction:
        """Add an instruction under a fresh name. It has no place in the schedule yet."""
        name = self.module.fresh_name(name)
        proto = HloInstructionProto(name=name, opcode=opcode, shape=shape, id=-1, **fields)
        instruction = self.adopt(Instruction(self, proto))
        self.set_operands(instruction, operands)
        return instruction

    def set_operands(self, instruction: Instruction, operands: Sequence[Instruction]) -> None:
        for operand in instruction.operands:
            operand.users.pop(instruction, None)
        instruction.operands = list(operands)
        for operand in operands:
            operand.users[instruction] = None
        self.edited = True

    def add_control(self, instruction: Instruction, source: Instruction) -> None:
        instruction.controls[source] = source.control_users[instruction] = None
        self.edited = True

    def remove_control(self, instruction: Instruction, source: Instruction) -> None:
        del instruction.controls[source], source.control_users[instruction]
        self.edited = True

    def replace_all(self, replacements: dict[Instruction, Instruction]) -> None:
        """Put instructions in the place of others: as operands, as the root and in the schedule.

        It takes them all at once, so that a tuple of thousands is rebuilt once and not for each.
        """
        for user in self:
            if any(operand in replacements for operand in user.operands):
                self.set_operands(user, [replacements.get(old, old) for old in user.operands])
        self.root = replacements.get(self.root, self.root)
        if self.schedule is not None:
            self.schedule = [replacements.get(step, step) for step in self.schedule]
