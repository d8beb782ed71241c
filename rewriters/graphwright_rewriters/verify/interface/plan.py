"""The plan of a check: what to feed, fetch and compare, the same for both graphs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from tensorflow.core.framework.types_pb2 import DT_RESOURCE, DT_VARIANT

from graphwright_rewriters.analysis.frames import BranchDepths, LoopDepths
from graphwright_rewriters.analysis.outputs import is_leftover
from graphwright_rewriters.analysis.savers import saver_nodes
from graphwright_rewriters.graph import Graph, Node, Tensor, tensors
from graphwright_rewriters.graph.check import output_count
from graphwright_rewriters.graph.exporter import colocated_names
from graphwright_rewriters.graph.interface import results_of, unfed_predecessors
from graphwright_rewriters.graph.traits import PLACEHOLDER_OPS
from graphwright_rewriters.graph.walk import reach
from graphwright_rewriters.inputs.supplied import label_for
from graphwright_rewriters.inputs.usage import UsageAnalysis
from graphwright_rewriters.inputs.values import InputSpec
from graphwright_rewriters.isolation.stablehlo import MODULE_OP, obstacle_in
from graphwright_rewriters.options import Check
from graphwright_rewriters.support.phrases import quoted
from graphwright_rewriters.verify.interface.pipelines import (
    is_plumbing,
    pipeline_readers,
    read_shape,
)
from graphwright_rewriters.verify.interface.signatures import Entry
from graphwright_rewriters.verify.state.advice import inputs_in_place_of
from graphwright_rewriters.verify.state.side import Side
from graphwright_rewriters.verify.verdicts import DifferentError, UnverifiableError

_FED_OPS = (*PLACEHOLDER_OPS, "_Arg")
_MAX_LEFTOVER_BRANCHES = 10


@dataclass
class Group:
    """Outputs that are fetched in one run."""

    outputs: list[str]
    required: bool
    """False for what building a graph leaves unconsumed, which is compared only if it runs."""


@dataclass
class CheckPlan:
    """The inputs to feed and the outputs to compare, for one entry point."""

    inputs: dict[str, InputSpec] = field(default_factory=dict)
    groups: list[Group] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    """Why the models cannot be called equivalent, even if all that is run agrees."""

    @property
    def outputs(self) -> list[str]:
        return [name for group in self.groups for name in group.outputs]

    @property
    def required(self) -> list[str]:
        return [name for group in self.groups if group.required for name in group.outputs]


def make_plan(
    first: Side, second: Side, entry: Entry, usages: UsageAnalysis, check: Check
) -> CheckPlan:
    """Choose the inputs and outputs, and tell each side which tensors they are."""
    plan, chosen = CheckPlan(), bool(entry.first.outputs)
    if chosen:
        _find_outputs(first, second, entry)
    else:
        _find_unconsumed(first, second, plan)
    named = [n for n in entry.first.inputs if (t := first.find(n)) and t.dtype != DT_RESOURCE]
    named = [name for name in named if name not in entry.unfed]
    read = _stand_in_for_pipelines(first, second)
    # The second graph may have been cut, so that it takes a tensor that the first computes.
    named += [
        name
        for name in _placeholders(second, second.results, named + read)
        if (tensor := first.find(name)) and tensor.node.op not in _FED_OPS
    ]
    named += _blocked_defaults(first, named + read)
    outputs = _runnable(first, second, named + read, plan, chosen=chosen)
    if read := _read_from_pipelines(first, second, outputs, named, read):
        plan.notes.append(f"The input pipeline was not run. {quoted(read)} was fed instead.")
    _choose_inputs(first, second, outputs, named + read, entry.unfed)
    aliases = {label: alias for alias, label in entry.aliases.items()}
    for name in first.fed:
        plan.inputs[name] = _describe_input(first, name, aliases, usages)
    for name in plan.inputs.keys() & set(check.always_fed):
        plan.inputs[name] = replace(plan.inputs[name], has_default=False)
    narrowed = {label_for(plan.inputs, name) for name in (*check.shapes, *check.hold)}
    for name, spec in plan.inputs.items():
        _check_same_input(first, second, spec, may_narrow=name in narrowed)
    plan.groups = _group(first, outputs, chosen=chosen)
    if entry.is_one_call or check.as_step:
        plan.inputs = {name: replace(i, has_default=False) for name, i in plan.inputs.items()}
        plan.groups = [Group(outputs, required=True)]
    if opaque := [name for name in plan.required if first.results[name].dtype == DT_VARIANT]:
        plan.gaps.append(
            f"{quoted(opaque)} is a variant, which cannot be compared. Choose other `outputs`."
        )
    if lost := sorted(_dead_colocations(second.graph) - _dead_colocations(first.graph)):
        raise DifferentError(
            detail=f"TensorFlow will refuse the second, since a node is colocated with "
            f"{quoted(lost)}, which is gone"
        )
    return plan


def _dead_colocations(graph: Graph) -> set[str]:
    return {n for node in graph.main for n in colocated_names(node) if not graph.main.get(n)}


def _find_outputs(first: Side, second: Side, entry: Entry) -> None:
    for side, names in ((first, entry.first), (second, entry.second)):
        found = {
            label: side.graph.main.find_tensor(names.outputs[label])
            for label in entry.first.outputs
        }
        side.results = {label: tensor for label, tensor in found.items() if tensor}
    if lost := [
        entry.second.outputs[label] for label in first.results if label not in second.results
    ]:
        if second.loaded.model.signatures and entry.title:
            raise DifferentError(detail=f"the second names {quoted(lost)}, which its graph lacks")
        raise UnverifiableError(
            f"The second model has no output {quoted(lost)}. Choose what to compare with "
            "`signatures` or `outputs`."
        )
    _check_ports(first, second)


def _find_unconsumed(first: Side, second: Side, plan: CheckPlan) -> None:
    graph, other = first.graph, second.graph.main
    saving, in_loop = saver_nodes(graph), LoopDepths.inside(graph.main)
    ends = [node for node, _ in graph.outputs if node not in in_loop and node.op not in _FED_OPS]
    ends = ends or [node for node, _ in graph.outputs if node not in in_loop]
    if skipped := [node.name for node in ends if node in saving]:
        plan.notes.append(f"The saver was not run, since it uses files: {quoted(skipped)}.")
    ends = [node for node in ends if node not in saving]
    absent = [node for node in ends if not other.get(node.name)]
    if leftovers := [node.name for node in absent if is_leftover(node)]:
        plan.notes.append(f"Only the first model has {quoted(leftovers)}, which nothing consumes.")
    if lost := [node.name for node in absent if not is_leftover(node)]:
        plan.gaps.append(
            f"The second model has no output {quoted(lost)}. Name those to compare with `outputs`."
        )
    for node in ends:
        if twin := other.get(node.name):
            for tensor in results_of(node):
                first.results[tensor.name] = tensor
                second.results[tensor.name] = Tensor(twin, tensor.port)
    _check_ports(first, second)


def _check_ports(first: Side, second: Side) -> None:
    for label, (node, port) in second.results.items():
        count = output_count(node)
        if count is not None and port >= count and output_count(first.results[label].node):
            raise DifferentError(output=label, detail="the second model gives no such value")


def _stand_in_for_pipelines(first: Side, second: Side) -> list[str]:
    """The results of the first model's readers. In the second, those of the same name are fed."""
    readers = [n for n in pipeline_readers(first.graph) if n not in first.loaded.exchanges]
    first.readers = set(readers)
    names = {node.name for node in readers}
    second.readers = {node for node in pipeline_readers(second.graph) if node.name in names}
    return [tensor.name for node in readers for tensor in results_of(node)]


def _read_from_pipelines(
    first: Side, second: Side, outputs: list[str], named: list[str], read: list[str]
) -> list[str]:
    """Of what the pipelines give, that which the outputs need and no input replaces."""
    used: set[str] = set()
    for side in (first, second) if read else ():
        needed = side.needed(outputs, side.find_all(named + read))
        used.update(tensor.name for node in needed for tensor in node.inputs)
        used.update(side.results[label].name for label in outputs)
    return [name for name in read if name in used and name not in named]


def _blocked_defaults(side: Side, named: list[str]) -> list[str]:
    """The placeholders whose default may not run, so that they are always fed."""
    fed = set(side.find_all(named))
    blocked = _blocked_nodes(side, fed)
    if not blocked:
        return []
    nodes = side.needed(side.results, fed)
    return [n.name for n in nodes if n.op == "PlaceholderWithDefault" and n in blocked]


def _runnable(
    first: Side, second: Side, named: list[str], plan: CheckPlan, *, chosen: bool
) -> list[str]:
    """The outputs that need no op that may not run."""
    outputs = list(first.results)
    for side in (first, second):
        fed = set(side.find_all(named))
        blocked = _blocked_nodes(side, fed)
        lost = [
            n for n in outputs if side.results[n].node in blocked and side.results[n] not in fed
        ]
        outputs = [name for name in outputs if name not in set(lost)] if lost else outputs
        plumbing = [name for name in lost if side is first and _is_plumbing(side, name, fed)]
        if plumbing:
            plan.notes.append(f"{quoted(plumbing)} was not run, since it is of the input pipeline.")
        if lost := [name for name in lost if name not in plumbing or not outputs]:
            needed = side.needed(lost, fed)
            culprit = side.loaded.first_forbidden(needed)
            if side is second and _is_new_and_unknown(culprit, first, second):
                raise DifferentError(
                    detail=f"TensorFlow does not accept the second: {culprit.op} is not a known op",
                    first_node=culprit.label,
                )
            kind = "is never run" if culprit.op_def else "is not a known op"
            kind = (culprit.op == MODULE_OP and obstacle_in(culprit)) or kind
            advice = _way_round(side, needed, has_others=bool(outputs) or not chosen)
            plan.gaps.append(
                f"{culprit.op} {kind}, and without the node {culprit.label!r} there is no "
                f"{quoted(lost)}. {advice}"
            )
    if not outputs:
        raise UnverifiableError(plan.gaps[0] if plan.gaps else "There is no output to compare.")
    return outputs


def _way_round(side: Side, needed: Collection[Node], *, has_others: bool) -> str:
    blocked = {n: None for n in needed if n in side.loaded.forbidden and n not in side.readers}
    others = ", or choose `outputs` that do not need it" * has_others
    if flag := inputs_in_place_of(blocked, needed):
        return f"Check the rest with {flag}{others}."
    return f"Nothing can be fed in its place, so export the model without that op{others}."


def _is_plumbing(side: Side, output: str, fed: set[Tensor]) -> bool:
    forbidden, step = side.loaded.forbidden, unfed_predecessors(fed)
    nodes = reach([side.results[output].node], lambda n: () if n in forbidden else step(n))
    return is_plumbing([n for n in nodes if n in forbidden and n not in side.readers])


def _is_new_and_unknown(node: Node, first: Side, second: Side) -> bool:
    is_unknown = not node.op_def and node.op not in second.loaded.foreign_ops
    return is_unknown and all(other.op_def for other in first.loaded.forbidden)


def _blocked_nodes(side: Side, fed: set[Tensor]) -> dict[Node, None]:
    def dependents(node: Node) -> list[Node]:
        nodes = [*(use.node for use in node.uses if use.tensor not in fed), *node.control_users]
        return [node for node in nodes if node not in side.readers]

    main = side.graph.main
    forbidden = (n for n in side.loaded.forbidden if n.scope is main and n not in side.readers)
    return reach(forbidden, dependents)


def _placeholders(side: Side, outputs: Iterable[str], named: list[str]) -> list[str]:
    """The placeholders that the outputs need, besides the inputs that are named."""
    fed, nodes = side.find_all(named), side.graph.main.with_op(*_FED_OPS)
    needed = side.needed(outputs, fed)
    # Where signatures share their nodes, one's input is the default of another's.
    relayed = reach(
        (use.node for tensor in fed for use in tensor.uses if _relays(use.node)),
        lambda node: [use.node for use in node.uses if _relays(use.node)],
    )
    nodes = (node for node in nodes if node not in relayed)
    return [node.name for node in nodes if node in needed and Tensor(node).dtype != DT_RESOURCE]


def _relays(node: Node) -> bool:
    return node.op == "PlaceholderWithDefault"


def _choose_inputs(
    first: Side, second: Side, outputs: list[str], named: list[str], unfed: Collection[str]
) -> None:
    old, new = (_placeholders(side, outputs, named) for side in (first, second))
    if extra := [name for name in new if not first.find(name) and not _has_default(second, name)]:
        raise UnverifiableError(
            f"Only {second.label} has the input {quoted(extra)}. Inputs are matched by name."
        )
    # A signature may give one of these names to another tensor, which leaves this one unfed.
    names = [name for name in dict.fromkeys([*named, *old, *new]) if first.find(name)]
    names = [name for name in names if name not in unfed]
    for side in (first, second):
        found = ((name, side.find(name)) for name in names)
        side.fed = {n: t for n, t in found if t and (n in named or t.node.op in _FED_OPS)}


def _has_default(side: Side, name: str, given: Collection[str] = ()) -> bool:
    """A default may be computed from the inputs that every caller gives."""
    tensor = side.find(name)
    if tensor is None or tensor.node.op not in ("Const", "PlaceholderWithDefault"):
        return False
    fed = {t.node for t in side.find_all(list(given))} - {tensor.node}
    sources = reach([tensor.node], lambda n: [p for p in n.predecessors() if p not in fed])
    return not any(s in side.loaded.forbidden or s.op in ("Placeholder", "_Arg") for s in sources)


def _describe_input(
    side: Side, name: str, aliases: Mapping[str, str], usages: UsageAnalysis
) -> InputSpec:
    tensor = side.fed[name]
    if (dtype := tensors.numpy_dtype(tensor.base_dtype)) is None:
        raise UnverifiableError(
            f"No value can be made up for the input {name!r}, whose dtype is "
            f"{tensors.dtype_name(tensor.base_dtype) or 'unknown'}. "
            "Name a later tensor with `inputs`."
        )
    shape = usages.static_shape(tensor)
    return InputSpec(
        name,
        dtype,
        read_shape(tensor) if shape is None else shape,
        alias=aliases.get(name, ""),
        has_default=_has_default(side, name, () if name in aliases else aliases),
        usage=usages.of(tensor),
    )


def _check_same_input(first: Side, second: Side, spec: InputSpec, *, may_narrow: bool) -> None:
    old, new = first.fed[spec.name], second.fed.get(spec.name)
    if new is None or new.node.op not in PLACEHOLDER_OPS:
        return
    if new.base_dtype != old.base_dtype:
        dtypes = (tensors.dtype_name(tensor.base_dtype) for tensor in (new, old))
        raise DifferentError(output=spec.name, detail="the input is {}, not {}".format(*dtypes))
    shape = tensors.placeholder_shape(new.node.proto, second.graph.proto.versions.producer)
    misfit = spec.shape_misfit(shape, may_narrow=may_narrow)
    if misfit and old.node.op in PLACEHOLDER_OPS:
        raise DifferentError(output=spec.name, detail=misfit)


def _group(side: Side, outputs: list[str], *, chosen: bool) -> list[Group]:
    """Outputs run together, unless they make different writes or one may be in a dead branch."""
    conditional, writers = BranchDepths.inside(side.graph.main), side.loaded.writers
    after_write = reach(writers, Node.successors)
    nodes = {name: side.results[name].node for name in outputs}
    required = {name for name in outputs if chosen or not is_leftover(nodes[name])} or set(outputs)
    leftover_branches = [n for n in outputs if nodes[n] in conditional and n not in required]
    skipped = set(leftover_branches[_MAX_LEFTOVER_BRANCHES:])
    groups: dict[tuple[object, ...], Group] = {}
    for name in sorted(outputs, key=lambda name: name not in required):
        if name not in skipped:
            node = nodes[name]
            needed = side.needed([name]) if node in after_write else {}
            writes = frozenset(needed.keys() & writers) if needed else None
            key = name in required, writes, node in conditional and node
            groups.setdefault(key, Group([], name in required)).outputs.append(name)
    return list(groups.values())
