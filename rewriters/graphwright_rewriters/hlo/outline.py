"""Moving chains of instructions into computations of their own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from graphwright_rewriters.hlo.module import Computation, Instruction

Chain = Sequence[Instruction]
"""Instructions in order. Only the first has control inputs, and only the last has outside users."""


def outline(parent: Computation, chains: Mapping[str, Chain]) -> None:
    """Replace each chain with a call to a new computation that has the given name."""
    calls = {chain[-1]: _outline_one(parent, name, chain) for name, chain in chains.items()}
    parent.replace_all(calls)


def placement(instruction: Instruction) -> dict[str, Any]:
    """The fields that a stand-in for this instruction's value has to carry."""
    proto = instruction.proto
    return {name: getattr(proto, name) for name in ("sharding", "metadata") if proto.HasField(name)}


def _outline_one(parent: Computation, name: str, chain: Chain) -> Instruction:
    head, tail = chain[0], chain[-1]
    members = set(chain)
    body = parent.module.add_computation(name)
    parameters: dict[Instruction, Instruction] = {}
    for operand in (operand for member in chain for operand in member.operands):
        if operand not in members and operand not in parameters:
            parameters[operand] = body.add(
                "parameter",
                f"{name}.arg{len(parameters)}",
                operand.shape,
                parameter_number=len(parameters),
                sharding=placement(operand).get("sharding"),
            )
    for member in chain:
        body.set_operands(body.adopt(member), [parameters.get(o, o) for o in member.operands])
    body.root = tail
    if parent.schedule is not None:
        body.schedule = [*parameters.values(), *chain]
    call = parent.add("call", f"{name}.call", tail.shape, list(parameters), **placement(tail))
    call.callees = [body]
    for source in list(head.controls):
        parent.remove_control(head, source)
        parent.add_control(call, source)
    for waiter in list(tail.control_users):
        parent.remove_control(waiter, tail)
        parent.add_control(waiter, call)
    return call
