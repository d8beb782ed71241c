"""What each layer costs in each precision: its time, and the harm that it does by itself."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from graphwright_rewriters.driver.precision.batches import Batch, within
from graphwright_rewriters.driver.precision.bench import Bench
from graphwright_rewriters.driver.precision.frontier import Cost, Costs
from graphwright_rewriters.graph.context import Precision
from graphwright_rewriters.graph.walk import ancestors
from graphwright_rewriters.passes.precision._units import Unit
from graphwright_rewriters.rewriting import Facts
from graphwright_rewriters.runtimes.base import Request

LEAST_GAIN = 0.02
"""A gain that is a smaller share of the time is worth no error."""
RUINOUS = 100.0
# All of a model's weights count for this share of its time.
_WORTH_OF_MEMORY = 0.1
_BYTES = {Precision.FLOAT32: 4, Precision.BFLOAT16: 2, Precision.INT8: 1}
_UNTRACED_SECONDS = 1.5e-6
# A change of precision costs more than its casts, since the plain ops beside it stay in float32.
_CONVERSION = 2


def weight_shares(units: Sequence[Unit], facts: Facts) -> dict[str, float]:
    """By label, each one's share of them all."""
    sizes = {
        unit.label: max(facts.constant_size(tensor) or 0 for tensor in unit.node.inputs)
        for unit in units
    }
    total = sum(sizes.values()) or 1
    return {label: size / total for label, size in sizes.items()}


def last_units(units: Sequence[Unit]) -> set[str]:
    """Those whose results go through no other on their way to an output."""
    earlier = ancestors(tensor.node for unit in units for tensor in unit.data)
    last = (unit for unit in units if unit.node not in earlier and unit.node is unit.caller)
    return {unit.label for unit in last if not unit.is_lookup}


def kinds_of(units: Sequence[Unit], facts: Facts) -> dict[str, Hashable]:
    """By label. Units of one kind gain alike from a precision."""
    return {u.label: (u.node.op, *map(facts.shape, u.node.inputs)) for u in units}


def time_costs(
    bench: Bench,
    batches: Sequence[Batch],
    weights: Mapping[str, float],
    kinds: Mapping[str, Hashable],
    last: set[str],
) -> Costs:
    """Each entry's smallest request counts as much as its largest."""
    branches = bench.board.branches
    costs = {
        label: {p: Cost(body=_WORTH_OF_MEMORY * weights[label] * _BYTES[p] / 4) for p in own}
        for label, own in branches.items()
    }
    timed = []
    for pair in {batch.pair: 0 for batch in batches}:
        its = [batch for batch in batches if batch.pair is pair]
        ends = (
            min((batch.first_row for batch in its), key=_elements),
            max((batch.request for batch in its), key=_elements),
        )
        timed += [(pair, request) for request in {_elements(end): end for end in ends}.values()]
    mixes = [{label: p for label, own in branches.items() if p in own} for p in Precision]
    forms = (form for own in branches.values() for p, form in own.items() if p != Precision.FLOAT32)
    lowered = {node for form in forms for node in (*form.entry, *form.body, *form.exit)}
    for pair, request in timed:
        times = bench.times([mix for mix in mixes if mix], pair, request)
        total = len(timed) * (sum(t for node, t in times.items() if node not in lowered) or 1)
        for label, own in branches.items():
            for precision, branch in own.items():
                cost = costs[label][precision]
                cost.entry += _CONVERSION * _seconds(branch.entry, times) / total
                cost.body += _seconds(branch.body, times) / total
                cost.exit += _CONVERSION * _seconds(branch.exit, times) / total
    _pool(costs, kinds)
    for label in last & costs.keys():  # An output keeps all its digits where that is cheap.
        if (exact := costs[label][Precision.FLOAT32]).body < LEAST_GAIN:
            costs[label] = {Precision.FLOAT32: exact}
    return costs


def _pool(costs: Costs, kinds: Mapping[str, Hashable]) -> None:
    """Give each unit the median gain of its kind, or noise would scatter precisions among them."""
    groups = defaultdict(list)
    for label, own in costs.items():
        for precision, cost in own.items():
            groups[kinds[label], precision].append((cost, own[Precision.FLOAT32].body))
    for group in groups.values():
        share = statistics.median(cost.body / exact for cost, exact in group)
        for cost, exact in group:
            cost.body = share * exact


def _elements(request: Request) -> int:
    return sum(value.size for value in request.inputs.values())


def _seconds(nodes: Sequence[str], times: Mapping[str, float]) -> float:
    return sum(times.get(node, _UNTRACED_SECONDS) for node in nodes)


def add_harms(costs: Costs, bench: Bench, batches: Sequence[Batch], seconds: float) -> None:
    """Where time is short, neighbours are tried together, and share their harm."""
    trials = [
        (label, precision)
        for precision in (Precision.BFLOAT16, Precision.INT8)
        for label, own in costs.items()
        if precision in own
    ]
    probes = within(seconds / max(len(trials), 1), batches)
    if sum(batch.seconds for batch in probes) * len(trials) > seconds:
        probes = [b._replace(request=b.first_row, seconds=b.seconds / b.rows) for b in probes]
    size = math.ceil(sum(batch.seconds for batch in probes) * len(trials) / seconds) or 1
    for start in range(0, len(trials), size):
        group = trials[start : start + size]
        errors = bench.errors(dict(group), probes)
        worst = max((max(e.rms_relative_error, e.max_relative_error) for e in errors), default=0)
        for label, precision in group:
            costs[label][precision].harm = min(worst**2, RUINOUS) / len(group)
