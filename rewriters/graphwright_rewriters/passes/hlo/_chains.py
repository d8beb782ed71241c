"""The second step of `prepare_cpu_parallelism`: outline the entry computation into calls."""

from __future__ import annotations

from graphwright_rewriters.hlo import Computation, Instruction, Module, opcodes, shapes
from graphwright_rewriters.hlo.outline import outline, placement
from graphwright_rewriters.hlo.partitions import read_partitions
from graphwright_rewriters.passes.hlo._traits import PREFIX, is_added
from graphwright_rewriters.rewriting import Log

_SOURCES = ("parameter", "constant")


def outline_entry(module: Module, log: Log) -> None:
    entry = module.entry
    fixed = _fixed_instructions(module)
    taken: set[Instruction] = set()
    chains: dict[str, list[Instruction]] = {}
    for head in entry.post_order():
        if head in taken or head.opcode in _SOURCES or is_added(head):
            continue
        if head in fixed:
            log.declined(head, "it stays in place, since it has side effects or is not known")
            continue
        chain = [head]
        while (user := _next_in_chain(chain[-1])) and user not in fixed:
            chain.append(user)
        taken.update(chain)
        if len(chain) > 1 or head.opcode != "call":
            name = PREFIX + head.name
            chains[name if name not in chains else f"{name}.{len(chains)}"] = chain
    for chain in chains.values():
        if all(member.opcode == "bitcast" for member in chain):
            _start_with_copy(entry, chain)
            log.changed("bitcast chains copied")
    outline(entry, chains)
    log.changed("calls outlined", len(chains))


def _next_in_chain(last: Instruction) -> Instruction | None:
    if len(last.users) != 1 or last is last.computation.root:
        return None
    [user] = last.users
    # A control edge in the middle of a chain could close a cycle through the call.
    if last.control_users or user.controls or is_added(user) or _is_split(last) or _is_split(user):
        return None
    # Any other operand would make the whole chain wait for it.
    has_other = any(o is not last and o.opcode not in _SOURCES for o in user.operands)
    return None if has_other else user


def _is_split(instruction: Instruction) -> bool:
    worker = instruction.callees[0].root if instruction.opcode == "call" else instruction
    return bool(read_partitions(worker) or read_partitions(instruction))


def _start_with_copy(entry: Computation, chain: list[Instruction]) -> None:
    """Without this the call would hand its own parameter's buffer back."""
    head = chain[0]
    source = head.operands[0]
    copy = entry.add(
        "copy", f"{PREFIX}{head.name}.copy", source.shape, [source], **placement(source)
    )
    entry.set_operands(head, [copy])
    for control in list(head.controls):
        entry.remove_control(head, control)
        entry.add_control(copy, control)
    chain.insert(0, copy)


def _fixed_instructions(module: Module) -> set[Instruction]:
    """What must stay in place: effects, tokens, collectives, halves of pairs, and callers."""
    fixed: set[Instruction] = set()
    impure: set[Computation] = set()
    for computation in module.callees_first():
        for instruction in computation:
            if not _is_pure(instruction) or impure.intersection(instruction.callees):
                fixed.add(instruction)
                impure.add(computation)
    # What a send or another half of a pair gives must be read in the same computation.
    paired = (
        i for i in module.entry if i.opcode.endswith("-start") or i.opcode in ("send", "recv")
    )
    return fixed.union(*(instruction.users for instruction in paired))


def _is_pure(instruction: Instruction) -> bool:
    # A token orders side effects, so what makes or forwards one stays with them.
    if not all(shapes.is_array(shape) for _, shape in shapes.leaves(instruction.shape)):
        return False
    if instruction.opcode == "custom-call":
        return not instruction.proto.custom_call_has_side_effect
    return instruction.opcode in opcodes.PURE
