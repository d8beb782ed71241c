"""A whole HLO module, from its stored form and back."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator

from tensorflow.compiler.xla.service.hlo_pb2 import HloComputationProto, HloModuleProto

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.hlo.computation import Computation, Instruction
from graphwright_rewriters.support.toposort import post_order

# Recent ids are `(computation id << 32) + local id`. Older ones count through the whole module.
_LOCAL_BITS = 32
_LOCAL_MASK = (1 << _LOCAL_BITS) - 1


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
