"""What to feed, fetch and compare, so that both graphs are asked the same question."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.types_pb2 import DT_RESOURCE, DT_VARIANT

from graphwright_protos.v1.rewriter_pb2 import VerifyOptions
from graphwright_rewriters.analysis.frames import conditional_nodes, loop_depths
from graphwright_rewriters.analysis.outputs import is_leftover
from graphwright_rewriters.analysis.savers import saver_nodes
from graphwright_rewriters.graph import Graph, Node, Tensor, tensors
from graphwright_rewriters.graph.attrs import REF_OFFSET
from graphwright_rewriters.graph.interface import PLACEHOLDER_OPS, needed_nodes, results_of
from graphwright_rewriters.graph.walk import reach
from graphwright_rewriters.verify.roles import Roles
from graphwright_rewriters.verify.side import Side
from graphwright_rewriters.verify.values import Input
from graphwright_rewriters.verify.verdicts import DifferentError, UnverifiableError, quoted

_FED_OPS = (*PLACEHOLDER_OPS, "_Arg")
_MAX_LEFTOVER_BRANCHES = 10


@dataclass
class Group:
    """Outputs that are fetched in one run."""

    outputs: list[str]
    required: bool
    """False for what building a graph leaves unconsumed, which is compared only if it runs."""


@dataclass
class Plan:
    inputs: dict[str, Input] = field(default_factory=dict)
    groups: list[Group] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    """Why the models cannot be called equivalent, even if all that is run agrees."""


def make_plan(first: Side, second: Side, options: VerifyOptions) -> Plan:
    """Choose the inputs and outputs, and tell each side which of them it has."""
    plan = Plan()
    outputs = _shared_outputs(first.graph, second.graph, options, plan)
    named = [tensor.name for tensor in first.graph.named_inputs if tensor.dtype != DT_RESOURCE]
    # The second graph may have been cut, so that it takes a tensor that the first computes.
    named += [
        name
        for name in _placeholders(second, outputs, named)
        if (tensor := first.find(name)) and tensor.node.op not in _FED_OPS
    ]
    outputs = _runnable(first, second, outputs, named, plan, chosen=bool(options.outputs))
    old, new = (_placeholders(side, outputs, named) for side in (first, second))
    if extra := [name for name in new if not first.find(name) and not _has_default(second, name)]:
        raise UnverifiableError(
            f"Only {second.label} has the input {quoted(extra)}. Inputs are matched by name."
        )
    names = [name for name in dict.fromkeys([*named, *old, *new]) if first.find(name)]
    for side in (first, second):
        found = ((name, side.find(name)) for name in names)
        side.fed = {n: t for n, t in found if t and (n in named or t.node.op in _FED_OPS)}
    roles = Roles(first.graph)
    narrowed = {name.removesuffix(":0") for name in (*options.check.shapes, *options.check.hold)}
    for name in names:
        plan.inputs[name] = _describe_input(first, name, roles)
        _check_same_input(first, second, plan.inputs[name], may_narrow=name in narrowed)
    plan.groups = _group(first, outputs, chosen=bool(options.outputs))
    if second.is_opaque:
        if plan.gaps or plan.notes:
            raise UnverifiableError([*plan.gaps, *plan.notes][0])
        plan.groups = [Group(outputs, required=True)]
    required = first.find_all(name for g in plan.groups if g.required for name in g.outputs)
    if opaque := [tensor.name for tensor in required if tensor.dtype == DT_VARIANT]:
        plan.gaps.append(
            f"{quoted(opaque)} is a variant, which cannot be compared. Choose other --outputs."
        )
    if lost := sorted(_dead_colocations(second.graph) - _dead_colocations(first.graph)):
        raise DifferentError(
            detail=f"TensorFlow will refuse the second, since a node is colocated with "
            f"{quoted(lost)}, which is gone"
        )
    return plan


def _dead_colocations(graph: Graph) -> set[str]:
    groups = (group for node in graph.main for group in node.attr("_class", ()))
    names = {
        g[5:].decode(errors="replace") for g in groups if isinstance(g, bytes) and g[:5] == b"loc:@"
    }
    return {name for name in names if not graph.main.get(name)}


def _shared_outputs(first: Graph, second: Graph, options: VerifyOptions, plan: Plan) -> list[str]:
    if options.outputs:
        return [tensor.name for tensor in first.outputs]
    saving, in_loop = saver_nodes(first), loop_depths(first.main)
    ends = [node for node, _ in first.outputs if node not in in_loop and node.op not in _FED_OPS]
    ends = ends or [node for node, _ in first.outputs if node not in in_loop]
    if skipped := [node.name for node in ends if node in saving]:
        plan.notes.append(f"The saver was not run, since it uses files: {quoted(skipped)}.")
    ends = [node for node in ends if node not in saving]
    absent = [node for node in ends if not second.main.get(node.name)]
    if leftovers := [node.name for node in absent if is_leftover(node)]:
        plan.notes.append(f"Only the first model has {quoted(leftovers)}, which nothing consumes.")
    if lost := [node.name for node in absent if not is_leftover(node)]:
        plan.gaps.append(
            f"The second model has no output {quoted(lost)}. Name those to compare with --outputs."
        )
    shared = (node for node in dict.fromkeys(ends) if second.main.get(node.name))
    return [tensor.name for node in shared for tensor in results_of(node)]


def _runnable(
    first: Side, second: Side, outputs: list[str], named: list[str], plan: Plan, *, chosen: bool
) -> list[str]:
    """The outputs that need no op that may not run."""
    for side in (first, second):
        fed = set(side.find_all(named))
        blocked = _blocked_nodes(side, fed)
        lost = [t for t in side.find_all(outputs) if t.node in blocked and t not in fed]
        if lost:
            needed = needed_nodes((tensor.node for tensor in lost), fed)
            culprit = side.first_forbidden(needed)
            kind = "is never run" if culprit.op_def else "is not a known op"
            advice = "" if chosen else ", or choose --outputs that do not need it"
            plan.gaps.append(
                f"{culprit.op} {kind}, and without the node {culprit.label!r} there is no "
                f"{quoted([tensor.name for tensor in lost])}. Name what that node gives with "
                f"--inputs to have it fed{advice}."
            )
            names = {tensor.name for tensor in lost}
            outputs = [name for name in outputs if name not in names]
    if not outputs:
        raise UnverifiableError(plan.gaps[0] if plan.gaps else "There is no output to compare.")
    return outputs


def _blocked_nodes(side: Side, fed: set[Tensor]) -> dict[Node, None]:
    return reach(
        (node for node in side.forbidden if node.scope is side.graph.main),
        lambda node: [*(use.node for use in node.uses if use.tensor not in fed), *node.waiters],
    )


def _placeholders(side: Side, outputs: Iterable[str], named: Collection[str]) -> list[str]:
    needed = needed_nodes((tensor.node for tensor in side.find_all(outputs)), side.find_all(named))
    nodes = side.graph.main.with_op(*_FED_OPS)
    return [node.name for node in nodes if node in needed and Tensor(node).dtype != DT_RESOURCE]


def _has_default(side: Side, name: str) -> bool:
    [(node, _)] = side.find_all([name])
    sources = reach([node], Node.predecessors)
    return node.op in ("Const", "PlaceholderWithDefault") and not any(
        source in side.forbidden or source.op in ("Placeholder", "_Arg") for source in sources
    )


def _describe_input(side: Side, name: str, roles: Roles) -> Input:
    [tensor] = side.find_all([name])
    dtype = (tensor.dtype or 0) % REF_OFFSET
    if not tensors.dtype_name(dtype) or dtype in (DT_RESOURCE, DT_VARIANT):
        raise UnverifiableError(
            f"No value can be made up for the input {name!r}, whose dtype is "
            f"{tensors.dtype_name(dtype) or 'unknown'}. Name a later tensor with --inputs."
        )
    return Input(
        name,
        np.dtype(tf.as_dtype(dtype).as_numpy_dtype),
        roles.static_shape(tensor),
        has_default=_has_default(side, name),
        role=roles.of(tensor),
    )


def _check_same_input(first: Side, second: Side, target: Input, *, may_narrow: bool) -> None:
    old, new = first.fed[target.name], second.fed.get(target.name)
    if new is None or new.node.op not in PLACEHOLDER_OPS:
        return
    dtypes = [tensors.dtype_name((tensor.dtype or 0) % REF_OFFSET) for tensor in (new, old)]
    if dtypes[0] != dtypes[1]:
        raise DifferentError(output=target.name, detail="the input is {}, not {}".format(*dtypes))
    shape = tensors.placeholder_shape(new.node.proto, second.graph.proto.versions.producer)
    if shape is None or old.node.op not in PLACEHOLDER_OPS:
        return
    merged = tensors.merge_shapes(target.shape, shape)
    if merged is None or (merged != target.shape and not may_narrow):
        raise DifferentError(
            output=target.name,
            detail=f"the input takes only the shape {tensors.format_shape(shape)}, not "
            f"{tensors.format_shape(target.shape) or 'any shape'}",
        )


def _group(side: Side, outputs: list[str], *, chosen: bool) -> list[Group]:
    """Outputs run together, unless they make different writes or one may be in a dead branch."""
    conditional = conditional_nodes(side.graph.main)
    after_write = reach(side.writers, Node.successors)
    found = side.find_all(outputs)
    required = {t for t in found if chosen or not is_leftover(t.node)} or set(found)
    leftover_branches = [t for t in found if t.node in conditional and t not in required]
    skipped = set(leftover_branches[_MAX_LEFTOVER_BRANCHES:])
    groups: dict[tuple[object, ...], Group] = {}
    for tensor in sorted(found, key=lambda tensor: tensor not in required):
        if tensor not in skipped:
            node = tensor.node
            needed = needed_nodes([node], side.fed.values()) if node in after_write else {}
            writes = frozenset(needed.keys() & side.writers) if needed else None
            key = tensor in required, writes, node in conditional and node
            groups.setdefault(key, Group([], tensor in required)).outputs.append(tensor.name)
    return list(groups.values())
