from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from tensorflow.core.framework.types_pb2 import DT_DOUBLE, DT_FLOAT

from graphwright_rewriters.analysis.effects import EffectAnalysis
from graphwright_rewriters.graph import Node, Scope
from graphwright_rewriters.graph.marks import functions_set_apart, is_compiled
from graphwright_rewriters.graph.tensors import element_count
from graphwright_rewriters.options import Options
from graphwright_rewriters.passes.training._updates.access_order import AccessOrder, variable_of
from graphwright_rewriters.passes.training._updates.builder import UpdateBuilder
from graphwright_rewriters.passes.training._updates.formulas import (
    WRITE_OPS,
    Formulas,
    Scalar,
    Slot,
    atoms_in,
)
from graphwright_rewriters.passes.training._updates.kernels import Kernel, find_kernel
from graphwright_rewriters.rewriting import Builder, Declined, Facts, GraphPass, Rewriter, option
from graphwright_rewriters.targets import Feature


@dataclass(frozen=True)
class FuseUpdates(GraphPass):
    """Replace an optimizer's arithmetic with TensorFlow's one kernel for it.

    An update is known by its algebra, in any spelling and under any names. The learning rate may be
    any scalar, so schedules, clipping and loss scaling stay as they are. Variables and slots keep
    their shapes and meanings.

    | Update | Becomes |
    | --- | --- |
    | Adam, AdamW, AMSGrad | `ResourceApplyAdam`, `ResourceApplyAdamWithAmsgrad` |
    | The same on an embedding's rows | The same, once the rows are added to the slots |
    | Momentum, also Nesterov's | `ResourceApplyKerasMomentum`, `ResourceApplyMomentum` |
    | RMSprop with momentum | `ResourceApplyRMSProp`, `ResourceApplyCenteredRMSProp` |
    | Adagrad with epsilon outside the root | `ResourceApplyAdagradV2` |
    | Plain descent, and weight decay | `ResourceApplyGradientDescent` |

    Other forms of Adam, RMSprop and Adagrad are done in parts: a small kernel for each moving
    average, and one for the variable. These are:

    - Keras's Adagrad and any Adam with epsilon under the root, where no kernel has it.
    - RMSprop without momentum, whose kernel needs a slot that Keras does not make.
    - A decay such as 0.9999. A whole kernel works out `1 - decay` for itself, and is used only if
      that is right to one part in 16,384, as it is for 0.999.
    - Adam on 512 to 131,071 elements, where its CPU kernel wakes threads for too little work.

    For that last reason it declines Nesterov's momentum, and RMSprop with momentum, on 49,152 to
    131,071 elements. It also declines other optimizers, variables that are not float32 or float64,
    a slot that something looks at in the middle of the update, and whatever XLA compiles. It makes
    no XLA cluster of an update, which is slower than these kernels and slow to start.
    """

    name = "fuse_updates"
    needs_ops = WRITE_OPS

    for_cpu: bool = option(True, "Whether to avoid a kernel at the sizes where a CPU's is slow.")

    def for_request(self, options: Options) -> Self:
        return replace(self, for_cpu=self.for_cpu and options.target.has(Feature.CPU))

    def apply(self, rewriter: Rewriter) -> None:
        graph = rewriter.graph
        effects, compiled = EffectAnalysis(graph), functions_set_apart(graph)
        for scope in rewriter.scopes:
            if scope.has_op(*WRITE_OPS):
                for plan in _plans(scope, effects, scope.name in compiled, self.for_cpu, rewriter):
                    _fuse(plan, rewriter)


class _Plan(NamedTuple):
    formulas: Formulas
    kernel: Kernel
    writes: list[Node]
    """Those that the kernel does, the variable's own first."""


def _plans(
    scope: Scope, effects: EffectAnalysis, in_compiled: bool, for_cpu: bool, rewriter: Rewriter
) -> list[_Plan]:
    """They are all made before any edit, which would leave the order stale."""
    order, plans, taken = AccessOrder(scope, effects), [], set[Node]()
    # A variable's write comes after those of its slots, which may look like updates too.
    for write in sorted(scope.with_op(*WRITE_OPS), key=lambda node: -node.rank):
        plan = None if write in taken else _plan(write, order, rewriter.facts, for_cpu)
        if isinstance(plan, _Plan):
            plan = _refusal(plan, order, in_compiled, taken) or plan
        if isinstance(plan, Declined):
            rewriter.declined(write, plan.reason)
        elif plan:
            plans.append(plan)
            taken.update(plan.writes, _slot_writes(plan.formulas))
    return plans[::-1]


def _plan(write: Node, order: AccessOrder, facts: Facts, for_cpu: bool) -> _Plan | Declined | None:
    """None for a write that is no optimizer's, such as that of a metric."""
    shape = facts.variable_shape(write.inputs[0]) if facts.is_plain(write) else None
    if not (shape and element_count(shape) and variable_of(write)):
        return None
    opened = Formulas(write, order, facts)
    found = find_kernel(opened, for_cpu=for_cpu)
    formulas = opened
    # Arithmetic that only looked like the optimizer's may be part of the gradient.
    for gradient in list(opened.gradients) if isinstance(found, Declined) else ():
        formulas = Formulas(write, order, facts, gradient)
        if isinstance(kernel := find_kernel(formulas, for_cpu=for_cpu), Kernel):
            found = kernel
            break
    if isinstance(found, Declined):
        return found if _slot_writes(opened) else None
    is_plain_sum = not (found.all_slots() or _has_rate(formulas))
    return None if is_plain_sum else _Plan(formulas, found, [write, *found.slot_writes()])


def _has_rate(formulas: Formulas) -> bool:
    """Whether it does more than add a tensor to the variable, which is one op already."""
    change = formulas.change
    return any(isinstance(found, Scalar) for found in change.atoms()) or any(
        abs(factor) != 1 for factor in change.terms.values()
    )


def _slot_writes(formulas: Formulas) -> list[Node]:
    return [found.write for found in atoms_in(formulas.change) if isinstance(found, Slot)]


def _refusal(
    plan: _Plan, order: AccessOrder, in_compiled: bool, taken: set[Node]
) -> Declined | None:
    write, slots = plan.writes[0], plan.kernel.all_slots()
    if in_compiled or any(is_compiled(node.proto) for node in plan.writes):
        return Declined("XLA compiles it, and fuses it by itself")
    if write.attr("dtype") not in (DT_FLOAT, DT_DOUBLE):
        return Declined("a kernel would work in the variable's own low precision")
    if any(node.device != write.device for node in plan.writes):
        return Declined("its slots are on another device")
    is_shared = len({variable_of(slot.write) for slot in slots}) < len(slots)
    if (
        is_shared
        or len(set(plan.kernel.slots)) < len(plan.kernel.slots)
        or not taken.isdisjoint(plan.writes)
    ):
        return Declined("a slot has another use as well")
    if not all(map(order.is_orderly, plan.writes)):
        return Declined("another write of the variable or of a slot is not ordered against it")
    if slots and not order.can_join(plan.writes, {*_waits(plan), *plan.kernel.sources()}):
        return Declined("something comes between the writes of its slots and of its variable")
    return None


def _waits(plan: _Plan) -> list[Node]:
    """All that the writes and their arithmetic wait for, apart from each other."""
    members = (*plan.writes, *plan.formulas.nodes)
    waits = {c: None for node in members for c in node.controls if c not in plan.writes}
    # A read that came before its write through the arithmetic alone may have other users.
    return list(waits | plan.formulas.old_reads)


def _fuse(plan: _Plan, rewriter: Rewriter) -> None:
    kernel = UpdateBuilder(plan.formulas, _waits(plan), rewriter).add(plan.kernel)
    for write in plan.writes:
        rewriter.reset(write, Builder(write).op("NoOp").after([kernel]))
    for write in plan.writes:
        if write not in write.scope.pinned:
            rewriter.bypass(write, (), [kernel])
    rewriter.changed(f"{plan.kernel.name} updates fused")
