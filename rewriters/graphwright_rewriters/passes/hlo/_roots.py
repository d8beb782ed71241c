"""The last step of `prepare_cpu_parallelism`: give each root a buffer of its own."""

from __future__ import annotations

from graphwright_rewriters.hlo import Computation, Instruction, Module, opcodes, shapes
from graphwright_rewriters.hlo.outline import placement
from graphwright_rewriters.passes.hlo._traits import PREFIX, is_loop_fusion, may_be_in_place
from graphwright_rewriters.rewriting import Log

# These define no buffer, and give one of their first operand's under another name.
_FORWARDING_OPCODES = ("get-tuple-element", "bitcast", "domain", "add-dependency", "opt-barrier")


def copy_roots(module: Module, log: Log) -> None:
    untouchable: set[Computation] = set()
    for computation in reversed(module.callees_first()):
        for instruction in computation:
            if computation in untouchable or _needs_its_exact_form(instruction):
                untouchable.update(instruction.callees)
        root = computation.root
        if root.opcode not in _FORWARDING_OPCODES:
            continue
        if computation in untouchable:
            log.declined(root, "XLA needs the body of a custom or in-place fusion as it is")
        elif shapes.is_tuple(root.shape):
            _set_root(computation, _rebuilt_tuple(root))
            log.changed("tuple roots rebuilt")
        elif shapes.is_array(root.shape):
            name = f"{PREFIX}{root.name}.copy"
            copy = computation.add("copy", name, root.shape, [root], **placement(root))
            _set_root(computation, [copy])
            log.changed("roots copied")


def _needs_its_exact_form(caller: Instruction) -> bool:
    if caller.opcode == "fusion":
        return not is_loop_fusion(caller) or may_be_in_place(caller)
    return caller.opcode not in opcodes.PURE


def _rebuilt_tuple(root: Instruction) -> list[Instruction]:
    """XLA aborts on a `copy` of a tuple that has no layout."""
    computation, name = root.computation, PREFIX + root.name
    elements = [
        computation.add("get-tuple-element", f"{name}.element", shape, [root], tuple_index=index)
        for index, shape in enumerate(root.shape.tuple_shapes)
    ]
    return [
        *elements,
        computation.add("tuple", f"{name}.tuple", root.shape, elements, **placement(root)),
    ]


def _set_root(computation: Computation, added: list[Instruction]) -> None:
    computation.root = added[-1]
    if computation.schedule is not None:
        computation.schedule += added
