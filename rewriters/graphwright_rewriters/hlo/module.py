"""The index over an HLO module: its computations, their instructions, and the edges of each."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from tensorflow.compiler.xla.service.hlo_pb2 import (
    HloComputationProto,
    HloInstructionProto,
    HloModuleProto,
)
from tensorflow.compiler.xla.xla_data_pb2 import ShapeProto

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.support.toposort import post_order

# Recent ids are `(computation id << 32) + local id`. Older ones count through the whole module.
_LOCAL_BITS = 32
_LOCAL_MASK = (1 << _LOCAL_BITS) - 1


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
    """An `HloComputationProto`: instructions, their root, and any schedule."""

    def __init__(self, module: Module, proto: HloComputationProto) -> None:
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


class Module:
    """An index over an `HloModuleProto`. `store` gives the message with the edits made."""

    def __init__(self, proto: HloModuleProto) -> None:
        self.proto = proto
        self.computations = [Computation(self, stored) for stored in proto.computations]
        by_id = {computation.proto.id: computation for computation in self.computations}
        if len(by_id) < len(self.computations):
            raise InvalidInputError(
                ErrorReason.DUPLICATE_NAME, "Two computations have one id. Export the module again."
            )
        self.entry = self._find_entry(by_id)
        for computation in self.computations:
            self._load(computation, by_id)
        self._names = {instruction.name for instruction in self.instructions()}
        self._names.update(computation.label for computation in self.computations)
        self._name_counters: Counter[str] = Counter()
        self._has_local_ids = any(i.proto.id >> _LOCAL_BITS for i in self.instructions()) or (
            by_id.keys() == {0}  # The older kind never numbered a module's only computation 0.
        )
        self._instruction_ids = itertools.count(1 + max(i.proto.id for i in self.instructions()))
        self._computation_ids = itertools.count(1 + max(by_id))

    def instructions(self) -> Iterator[Instruction]:
        return itertools.chain.from_iterable(self.computations)

    @property
    def node_count(self) -> int:
        return sum(map(len, self.computations))

    def elided_constants(self) -> list[Instruction]:
        """Those without values, which XLA's dumps print as `constant({...})`."""
        constants = (i for i in self.instructions() if i.opcode == "constant")
        return [constant for constant in constants if not constant.proto.HasField("literal")]

    def callees_first(self) -> list[Computation]:
        return post_order(self.computations, Computation.callees, "HLO does not allow recursion.")

    def fresh_name(self, base: str) -> str:
        name = base
        while name in self._names:
            self._name_counters[base] += 1
            name = f"{base}.{self._name_counters[base]}"
        self._names.add(name)
        return name

    def add_computation(self, name: str) -> Computation:
        """Add an empty computation. It needs instructions, a root and a caller."""
        proto = HloComputationProto(
            name=self.fresh_name(name),
            id=next(self._computation_ids),
            execution_thread=self.entry.proto.execution_thread,
        )
        self.computations.append(Computation(self, proto))
        return self.computations[-1]

    def store(self) -> HloModuleProto:
        """The module as a message. Computations that were not edited are copied as they came."""
        if not any(computation.edited for computation in self.computations):
            return self.proto
        stored = HloModuleProto()
        stored.CopyFrom(self.proto)
        del stored.computations[:]
        for computation in self.callees_first():
            proto = stored.computations.add()
            proto.CopyFrom(computation.proto)
            if computation.edited:
                self._store_instructions(computation, proto)
                if computation.schedule is not None:
                    ids = [step.proto.id for step in computation.schedule if step in computation]
                    stored.schedule.sequences[proto.id].instruction_ids[:] = ids
        return stored

    def _store_instructions(self, computation: Computation, proto: HloComputationProto) -> None:
        order = computation.post_order()
        prefix = proto.id << _LOCAL_BITS
        own = [i.proto.id for i in order if i.proto.id & ~_LOCAL_MASK == prefix]
        local_ids = itertools.count(1 + max(own, default=prefix - 1))
        del proto.instructions[:]
        for instruction in order:
            message = instruction.proto
            if self._has_local_ids and message.id & ~_LOCAL_MASK != prefix:
                message.id = next(local_ids)
            elif message.id < 0:
                message.id = next(self._instruction_ids)
            message.operand_ids[:] = [operand.proto.id for operand in instruction.operands]
            message.control_predecessor_ids[:] = [c.proto.id for c in instruction.controls]
            message.called_computation_ids[:] = [c.proto.id for c in instruction.callees]
            proto.instructions.append(message)
        proto.root_id = computation.root.proto.id
        if not proto.HasField("program_shape"):
            parameters = computation.parameters
            proto.program_shape.parameters.extend(parameter.shape for parameter in parameters)
            proto.program_shape.parameter_names.extend(parameter.name for parameter in parameters)
            proto.program_shape.result.CopyFrom(computation.root.shape)

    def _find_entry(self, by_id: dict[int, Computation]) -> Computation:
        if self.proto.entry_computation_id not in by_id:
            raise InvalidInputError(
                ErrorReason.MALFORMED_MODEL,
                f"The module has no entry computation: none has the id "
                f"{self.proto.entry_computation_id}. Export the module again.",
            )
        return by_id[self.proto.entry_computation_id]

    def _load(self, computation: Computation, computations: dict[int, Computation]) -> None:
        by_id: dict[int, Instruction] = {}
        for proto in computation.proto.instructions:
            instruction = computation.adopt(Instruction(computation, proto))
            if (other := by_id.setdefault(proto.id, instruction)) is not instruction:
                raise InvalidInputError(
                    ErrorReason.DUPLICATE_NAME,
                    f"{instruction.label!r} has the same id as {other.name!r}. Give it its own.",
                )
        # Some versions of XLA refer to an instruction by its local id alone.
        by_id = {number & _LOCAL_MASK: found for number, found in by_id.items()} | by_id

        def find(number: int, owner: str) -> Instruction:
            if number not in by_id:
                raise _dangling(owner, "instruction", number)
            return by_id[number]

        for instruction in computation:
            proto, label = instruction.proto, instruction.label
            computation.set_operands(instruction, [find(n, label) for n in proto.operand_ids])
            for number in proto.control_predecessor_ids:
                computation.add_control(instruction, find(number, label))
            for number in proto.called_computation_ids:
                if number not in computations:
                    raise _dangling(label, "computation", number)
                instruction.callees.append(computations[number])
        computation.root = find(computation.proto.root_id, f"the root of {computation.label}")
        if (sequence := self.proto.schedule.sequences.get(computation.proto.id)) is not None:
            owner = f"the schedule of {computation.label}"
            computation.schedule = [find(number, owner) for number in sequence.instruction_ids]
        computation.edited = False


def _dangling(owner: str, kind: str, number: int) -> InvalidInputError:
    return InvalidInputError(
        ErrorReason.MISSING_INPUT,
        f"{owner!r} refers to the {kind} with id {number}, which does not exist. "
        "Correct the id, or export the module again.",
    )
