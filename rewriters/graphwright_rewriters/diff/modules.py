"""The description of an HLO module, and the structural difference between two."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeVar

from graphwright_protos.v1.report_pb2 import Diff, Inspection, Need, TensorInfo, Totals
from graphwright_rewriters.diff.builder import Change, DiffBuilder, other_fields, ranked
from graphwright_rewriters.graph.weights import Weights
from graphwright_rewriters.hlo import Computation, Instruction, Module, partitions, shapes
from graphwright_rewriters.support.limits import MAX_LISTED

_Item = TypeVar("_Item")

_WEIGHTS_LISTED = 10
# Ids change whenever a module is printed and parsed, so edges are compared by name.
_ID_FIELDS = ("id", "operand_ids", "control_predecessor_ids", "called_computation_ids")
_CONFIG_FIELDS = ("backend_config", "backend_config_payload")
_MODULE_FIELDS = ("id", "computations", "entry_computation_id", "schedule", "payloads")


def diff_modules(before: Module, after: Module, sizes: tuple[int, int]) -> Diff:
    builder = DiffBuilder(_totals(before, sizes[0]), _totals(after, sizes[1]), Weights())
    fields = other_fields(before.proto, after.proto, skip=_MODULE_FIELDS)
    builder.compare_scope("", {}, {}, fields, _outline, _changes, _changes)
    old, new = (
        _by_name((c.label, c) for c in (module.entry, *module.computations))
        for module in (before, after)
    )
    for name in old | new:
        first, second = old.get(name), new.get(name)
        builder.compare_scope(
            name,
            None if first is None else _by_name((i.name, i) for i in first),
            None if second is None else _by_name((i.name, i) for i in second),
            _computation_changes(first, second) if first and second else (),
            _outline,
            _changes,
            _changes,
        )
    return builder.diff


def inspect_module(module: Module, description: str, size: int) -> Inspection:
    parameters, root = module.entry.parameters, module.entry.root
    results = root.operands if root.opcode == "tuple" else [root]
    constants = (i for i in module.instructions() if i.opcode == "constant")
    largest = heapq.nlargest(
        _WEIGHTS_LISTED, constants, key=lambda i: shapes.element_count(i.shape)
    )
    return Inspection(
        format=description,
        totals=_totals(module, size),
        inputs=map(_describe, parameters[:MAX_LISTED]),
        input_count=len(parameters),
        likely_outputs=map(_describe, results[:MAX_LISTED]),
        likely_output_count=len(results),
        largest_weights=map(_describe, largest),
        functions=ranked(Counter({c.label: len(c) for c in module.computations}))[:MAX_LISTED],
        needs=[Need(what="XLA")],
    )


def _describe(instruction: Instruction) -> TensorInfo:
    dtype, shape = shapes.type_name(instruction.shape), shapes.format_shape(instruction.shape)
    return TensorInfo(
        name=instruction.label, op=instruction.opcode, dtype=dtype, shape=shape.removeprefix(dtype)
    )


def _totals(module: Module, size: int) -> Totals:
    constants = (i for i in module.instructions() if i.opcode == "constant")
    return Totals(
        nodes=module.node_count,
        functions=len(module.computations),
        parameters=min(sum(shapes.element_count(i.shape) for i in constants), 2**64 - 1),
        bytes=size,
        ops=ranked(Counter(instruction.opcode for instruction in module.instructions())),
    )


def _by_name(items: Iterable[tuple[str, _Item]]) -> dict[str, _Item]:
    """A proto may use one name twice. Later uses are numbered."""
    found: dict[str, _Item] = {}
    uses: Counter[str] = Counter()
    for name, item in dict.fromkeys(items):
        uses[name] += 1
        found[name if uses[name] == 1 else f"{name} #{uses[name]}"] = item
    return found


def _names(instructions: Iterable[Instruction]) -> list[str]:
    return [instruction.name for instruction in instructions]


def _outline(instruction: Instruction) -> tuple[str, Sequence[str]]:
    return instruction.opcode, _names(instruction.operands)


def _computation_changes(before: Computation, after: Computation) -> list[Change]:
    skipped = ("name", "id", "root_id", "instructions", "program_shape")
    named: list[Change] = [
        ("root", before.root.name, after.root.name),
        ("schedule", _names(before.schedule or ()), _names(after.schedule or ())),
    ]
    changes = [change for change in named if change[1] != change[2]]
    return [*changes, *other_fields(before.proto, after.proto, skip=skipped)]


def _changes(before: Instruction, after: Instruction) -> list[Change]:
    def facts(instruction: Instruction) -> dict[str, object]:
        config = partitions.read_config(instruction)
        return {
            "operands": _names(instruction.operands),
            "control inputs": sorted(_names(instruction.controls)),
            "calls": [callee.label for callee in instruction.callees],
            "backend_config": instruction.proto.backend_config
            if config is None
            else config or None,
        }

    old, new = facts(before), facts(after)
    changes: list[Change] = [(key, old[key], new[key]) for key in old if old[key] != new[key]]
    if _without_ids(before) != _without_ids(after):
        changes += other_fields(before.proto, after.proto, skip=(*_ID_FIELDS, *_CONFIG_FIELDS))
    return changes


def _without_ids(instruction: Instruction) -> object:
    """Comparing whole messages is far quicker than comparing a hundred fields."""
    proto = type(instruction.proto)()
    proto.CopyFrom(instruction.proto)
    for name in (*_ID_FIELDS, *_CONFIG_FIELDS):
        proto.ClearField(name)
    return proto
