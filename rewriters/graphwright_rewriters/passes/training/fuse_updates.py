from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tensorflow.core.framework.types_pb2 import DT_DOUBLE, DT_FLOAT

from graphwright_rewriters.analysis.effects import EffectAnalysis
from graphwright_rewriters.graph import Node, Scope
from graphwright_rewriters.graph.marks import functions_set_apart, is_compiled
from graphwright_rewriters.graph.tensors import element_count
from graphwright_rewriters.passes.training._updates.building import UpdateBuilder
from graphwright_rewriters.passes.training._updates.formulas import (
    WRITE_OPS,
    Formulas,
    Scalar,
    Slot,
    atoms_in,
)
from graphwright_rewriters.passes.training._updates.history import History, variable_of
from graphwright_rewriters.passes.training._updates.kernels import Kernel, find_kernel
from graphwright_rewriters.rewriting import Builder, Declined, Facts, GraphPass, Rewriter


@dataclass(frozen=True)
class FuseUpdates(GraphPass):
    """Replace an optimizer's arithmetic with TensorFlow's one kernel for it.

    An update is known by its algebra, in any spelling and under any names. The learning rate may be
    any scalar, so schedules, clipping and loss scaling stay as they are. Variables and slots keep
    their shapes and meanings.

    | Update | Becomes |
    | --- | --- |
    | Adam, AdamW and AMSGrad | `ResourceApplyAdam` or `ResourceApplyAdamWithAmsgrad` |
    | Adam on an embedding's rows | The rows are added to the slots, and then the kernel runs. Rows of one id are squared apart or together, as they were |
    | Momentum, also Nesterov's | `ResourceApplyKerasMomentum` or `ResourceApplyMomentum` |
    | RMSprop, also centred or with momentum | Its kernel. A slot that only the kernel needs lasts for one step |
    | Adagrad, with epsilon outside the root | `ResourceApplyAdagradV2` |
    | Adagrad, with epsilon under the root, as in Keras | No kernel has that, so the sum of squares stays and the rest is `ResourceApplyGradientDescent` |
    | Plain descent, and weight decay | `ResourceApplyGradientDescent` |

    A kernel works out `1 - decay` for itself, and so may round it otherwise. That is allowed up to
    one part in 16,384, which a decay of 0.999 is within, and 0.9999 is not.

    It declines other optimizers, variables that are not float32 or float64, a slot that something
    looks at in the middle of the update, and whatever XLA compiles. An update that no kernel fits
    is not compiled either, since for all but very large variables that makes a step slower.
    """  # noqa: E501

    name = "fuse_updates"
    needs_ops = WRITE_OPS

    def apply(self, rewriter: Rewriter) -> None:
        graph = rewriter.graph
        effects, compiled = EffectAnalysis(graph), functions_set_apart(graph, lambda node: False)
        for scope in rewriter.scopes:
            if scope.has_op(*WRITE_OPS):
                for plan in _plans(scope, effects, scope.name in compiled, rewriter):
                    _carry_out(plan, rewriter)


class _Plan(NamedTuple):
    formulas: Formulas
    kernel: Kernel
    writes: list[Node]
    """Those that the kernel does, the variable's own first."""


def _plans(
    scope: Scope, effects: EffectAnalysis, in_compiled: bool, rewriter: Rewriter
) -> list[_Plan]:
    """They are all made before any edit, which would leave the history stale."""
    history, plans, taken = History(scope, effects), [], set[Node]()
    # A variable's write comes after those of its slots, which may look like updates too.
    for write in sorted(scope.with_op(*WRITE_OPS), key=lambda node: -node.rank):
        plan = None if write in taken else _plan(write, history, rewriter.facts)
        if isinstance(plan, _Plan):
            plan = _refusal(plan, history, in_compiled, taken) or plan
        if isinstance(plan, Declined):
            rewriter.declined(write, plan.reason)
        elif plan:
            plans.append(plan)
            taken.update(plan.writes, _slot_writes(plan.formulas))
    return plans[::-1]


def _plan(write: Node, history: History, facts: Facts) -> _Plan | Declined | None:
    """None for a write that is no optimizer's, such as that of a metric."""
    shape = facts.variable_shape(write.inputs[0]) if facts.is_plain(write) else None
    if not (shape and element_count(shape) and variable_of(write)):
        return None
    opened = Formulas(write, history, facts)
    found = find_kernel(opened)
    formulas = opened
    # Arithmetic that only looked like the optimizer's may be part of the gradient.
    for gradient in list(opened.gradients) if isinstance(found, Declined) else ():
        formulas = Formulas(write, history, facts, gradient)
        if isinstance(kernel := find_kernel(formulas), Kernel):
            found = kernel
            break
    if isinstance(found, Declined):
        return found if _slot_writes(opened) else None
    if not found.slots and not _has_rate(formulas):
        return None
    slots = [slot.write for slot in found.slots if slot]
    return _Plan(formulas, found, [write, *slots, *found.earlier_writes])


def _has_rate(formulas: Formulas) -> bool:
    """Whether it does more than add a tensor to the variable, which is one op already."""
    change = formulas.change
    return any(isinstance(found, Scalar) for found in change.atoms()) or any(
        abs(factor) != 1 for factor in change.terms.values()
    )


def _slot_writes(formulas: Formulas) -> list[Node]:
    return [found.write for found in atoms_in(formulas.change) if isinstance(found, Slot)]


def _refusal(plan: _Plan, history: History, in_compiled: bool, taken: set[Node]) -> Declined | None:
    write, slots = plan.writes[0], [slot for slot in plan.kernel.slots if slot]
    if in_compiled or any(is_compiled(node.proto) for node in plan.writes):
        return Declined("XLA compiles it, and fuses it by itself")
    if write.attr("dtype") not in (DT_FLOAT, DT_DOUBLE):
        return Declined("a kernel would work in the variable's own low precision")
    if any(node.device != write.device for node in plan.writes):
        return Declined("its slots are on another device")
    is_shared = len({variable_of(slot.write) for slot in slots}) < len(slots)
    if is_shared or not taken.isdisjoint(plan.writes):
        return Declined("a slot has another use as well")
    if not all(map(history.is_orderly, plan.writes)):
        return Declined("another write of the variable or of a slot is not ordered against it")
    if slots and not history.can_join(plan.writes, {*_waits(plan), *plan.kernel.sources()}):
        return Declined("something comes between the writes of its slots and of its variable")
    return None


def _waits(plan: _Plan) -> list[Node]:
    """All that the writes and their arithmetic wait for, apart from each other."""
    members = (*plan.writes, *plan.formulas.nodes)
    return list({c: None for node in members for c in node.controls if c not in plan.writes})


def _carry_out(plan: _Plan, rewriter: Rewriter) -> None:
    kernel = UpdateBuilder(plan.formulas, _waits(plan), rewriter).add(plan.kernel)
    for write in plan.writes:
        rewriter.reset(write, Builder(write).op("NoOp").after([kernel]))
    for write in plan.writes:
        if write not in write.scope.pinned:
            rewriter.bypass(write, (), [kernel])
    rewriter.changed(f"{plan.kernel.name} updates fused")
