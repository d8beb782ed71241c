"""What a node has to wait for, once it stops reading an input, to keep its order and its frame."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from graphwright_rewriters.graph import Node, Tensor, edits
from graphwright_rewriters.graph.calls import runs_in_parts
from graphwright_rewriters.graph.marks import is_compiled
from graphwright_rewriters.graph.traits import (
    PLACEHOLDER_OPS,
    SHAPE_ARITHMETIC_OPS,
    SWITCH_OPS,
    VARIABLE_OPS,
)
from graphwright_rewriters.rewriting.facts import MAX_WALK, Facts


def inherited_controls(
    roots: Collection[Node], kept: Collection[Tensor], facts: Facts, *, may_die: bool
) -> list[Node]:
    """The control inputs that stand for all that some nodes read, apart from the `kept` tensors.

    It looks through the pure nodes that the edit makes needless, so that those can go, if they
    `may_die`. Whatever has no effect before it, and is in no branch or loop, is not waited for.
    """
    has_controls = bool(next(iter(roots)).scope.controlled)
    starts = [tensor for root in roots for tensor in root.inputs if tensor not in kept]
    if not has_controls and not any(facts.is_ordered(node) for node, _ in starts):
        return []
    dying = _dying(roots, kept) if may_die else ()
    found: dict[Node, None] = {}
    seen = set(kept)
    for start in starts:
        pending, steps_left = [start], MAX_WALK
        while pending:
            if (tensor := pending.pop()) in seen:
                continue
            seen.add(tensor)
            node = tensor.node
            is_ordered, is_arithmetic = facts.is_ordered(node), node.op in SHAPE_ARITHMETIC_OPS
            if node in roots:
                found.update(dict.fromkeys(node.controls))
            elif is_ordered or (has_controls and not is_arithmetic):
                steps_left -= 0 if node in dying else len(node.inputs) + len(node.controls)
                is_needless = node in dying or (
                    steps_left > 0
                    and (is_arithmetic or (may_die and any(t in kept for t in node.inputs)))
                )
                if is_needless and _can_skip(node, kept, facts):
                    pending += node.inputs
                    for control in node.controls:
                        if not is_arithmetic or facts.is_ordered(control):
                            found[control] = None
                elif is_ordered and (node.op not in VARIABLE_OPS or node.controls):
                    found[anchor(tensor, facts)] = None
    return list(found)


def anchor(tensor: Tensor, facts: Facts) -> Node:
    """A node that runs just when the tensor is live.

    A `Switch` itself runs for both branches, a call may end before one of its outputs is there, and
    a control edge would run a fed node all the same.
    """
    node = tensor.node
    is_one_part = runs_in_parts(node) and tensor.dtype is not None
    if node.op not in SWITCH_OPS and node not in facts.fed and not is_one_part:
        return node
    for user, _ in tensor.uses:
        if user.op == "Identity" and not user.controls and user not in facts.fed:
            return user
    name = f"{node.name}/branch"
    pivot = edits.add_node(node.scope, "Identity", name, [tensor], device=node.device)
    pivot.edit_attrs()["T"].type = tensor.base_dtype
    return pivot


def _dying(roots: Collection[Node], kept: Collection[Tensor]) -> set[Node]:
    """The pure nodes that nothing needs once the roots read only the kept tensors."""
    staying = {node for node, _ in kept}.union(roots)
    lost: Counter[Node] = Counter()
    pending = list(roots)
    for user in pending:
        for node, _ in user.inputs:
            lost[node] += 1
            if lost[node] == len(node.uses) and node not in staying and is_removable(node):
                pending.append(node)
    return set(pending[len(roots) :])


def is_removable(node: Node) -> bool:
    """Whether a node can go once nothing reads it."""
    if node.control_users or node in node.scope.pinned or node.op in PLACEHOLDER_OPS:
        return False
    return node.is_pure


def _can_skip(node: Node, kept: Collection[Tensor], facts: Facts) -> bool:
    if not node.is_pure or node in facts.fed:
        return False
    is_pivot = node.op == "Identity" and any(source.op == "Switch" for source, _ in node.inputs)
    reads_variable = facts.views.read_by(node) and any(
        facts.may_change(tensor) for tensor in node.inputs if tensor not in kept
    )
    is_in_cluster = node.op != "Const" and is_compiled(node.proto)
    return not (is_pivot or reads_variable or is_in_cluster)
