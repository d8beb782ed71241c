"""The search for the quickest mix of precisions that fits a budget."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Sequence
from dataclasses import replace

from graphwright_rewriters.driver.edit import edit
from graphwright_rewriters.driver.plan import Plan
from graphwright_rewriters.driver.precision.batches import Batch, batches_for, within
from graphwright_rewriters.driver.precision.bench import Bench
from graphwright_rewriters.driver.precision.calibration import calibrate
from graphwright_rewriters.driver.precision.costs import (
    LEAST_GAIN,
    RUINOUS,
    add_harms,
    kinds_of,
    last_units,
    time_costs,
    weight_shares,
)
from graphwright_rewriters.driver.precision.frontier import Costs, Point, frontier
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.graph.context import Mix, Precision
from graphwright_rewriters.isolation import sandbox
from graphwright_rewriters.isolation.session import RunError
from graphwright_rewriters.options import Options
from graphwright_rewriters.passes.precision._int8 import has_encodings
from graphwright_rewriters.passes.precision._layers import float_layers
from graphwright_rewriters.passes.precision._switches import add_switches
from graphwright_rewriters.passes.precision._units import Unit, find_units
from graphwright_rewriters.passes.precision.lower_precision import LowerPrecision
from graphwright_rewriters.pipeline import Progress, passes_in
from graphwright_rewriters.rewriting import Rewriter
from graphwright_rewriters.verify import budget_for
from graphwright_rewriters.verify.accuracy import Allowance
from graphwright_rewriters.verify.holdout import Holdout
from graphwright_rewriters.verify.verdicts import DifferentError, UnverifiableError
from graphwright_rewriters.verify.workloads import paired_with_itself

# Of the time for a check, and of no more than this: shares for calibration, for trying each layer
# by itself, and for one trial of a mix.
_MOST_SECONDS, _CALIBRATION, _HARMS, _TRIAL = 120, 1 / 20, 1 / 12, 1 / 60
# A mix may use this much of the budget, since other inputs fare worse. With int8 they fare worse
# still, since its ranges are fitted to the samples.
_MARGIN, _INT8_MARGIN = 0.95, 0.85
# Each safer mix has at most this share of the harm of the one before it.
_SAFER, _MIXES = 0.5, 3
_NO_GAIN = "No mix of them was found that gains time and fits the budget."


def plans_with_mixes(plan: Plan, options: Options, progress: Progress) -> list[Plan]:
    """Those to try in turn. Without `lower_precision` there is only the plan itself.

    The first has the quickest mix that fits on the samples, and the next have safer ones, in case
    that fails on others. The last changes no precision.
    """
    for place, steps in enumerate(plan.pipeline):
        for step in passes_in([steps]):
            if isinstance(step, LowerPrecision):
                progress("choose precisions")
                earlier = replace(plan, pipeline=plan.pipeline[:place], skips_lossy=False)
                found = _mixes_or_reason(earlier, step, options)
                mixes, reason = ([], found) if isinstance(found, str) else (found, _NO_GAIN)
                warnings = [*plan.warnings, f"{step.name} has lowered no precisions. {reason}"]
                mixed = [replace(plan, mix=mix) for mix in mixes]
                return [*mixed, replace(plan, warnings=warnings)]
    return [plan]


def _mixes_or_reason(earlier: Plan, step: LowerPrecision, options: Options) -> list[Mix] | str:
    """`earlier` has the passes before the step."""
    options = options.with_check(
        **Allowance.or_boundless(earlier.options.check)._asdict(),
        samples=(earlier.holdout or Holdout()).calibration,
    )
    model, budget = edit(earlier, flat=True).result, budget_for(options.check, earlier.size)
    try:
        arguments = model, options, step, step.precisions(earlier.options), budget.seconds
        return sandbox.CheckerCall(budget, _search_or_reason, *arguments).result()
    except sandbox.StoppedError as error:
        return f"The search {error}. Raise `check.max_seconds` or `check.max_memory_bytes`."


def _search_or_reason(
    model: GraphModel,
    options: Options,
    step: LowerPrecision,
    precisions: Sequence[Precision],
    seconds: float,
) -> list[Mix] | str:
    try:
        with paired_with_itself(model, options, seconds) as reference:
            if not (batches := batches_for(reference, options.check, seconds)):
                return "No input was found on which the model runs. Give one with `check.samples`."
            allowance = Allowance.or_boundless(options.check)
            return _search(batches, step, precisions, allowance, seconds)
    except (UnverifiableError, DifferentError, RunError) as error:
        return f"The model could not be run in them: {str(error).rstrip('.')}."


def _search(
    batches: Sequence[Batch],
    step: LowerPrecision,
    precisions: Sequence[Precision],
    allowance: Allowance,
    seconds: float,
) -> list[Mix]:
    pairs, time = list({batch.pair: 0 for batch in batches}), min(seconds, _MOST_SECONDS)
    rewriter = Rewriter(pairs[0].sides[0].graph)
    units, facts = find_units(rewriter.facts), rewriter.facts
    layers = float_layers(units, facts) if Precision.INT8 in precisions else {}
    encodings = calibrate(layers, within(_CALIBRATION * time, batches), seconds)
    for pair in pairs:
        pair.restart()

    def has_form(unit: Unit, precision: Precision) -> bool:
        if precision == Precision.INT8 and not unit.is_lookup:
            return unit.node in layers and has_encodings(layers[unit.node], encodings)
        return True

    outputs = {batch.pair: batch.request.outputs for batch in batches}
    needed = {node for pair in pairs for node in pair.sides[0].needed(outputs[pair])}
    offers = [
        (unit, [] if step.keeps(unit, facts) else [p for p in precisions if has_form(unit, p)])
        for unit in units
        if unit.caller in needed
    ]
    if not any(offered for _, offered in offers):
        return []
    weights, kinds, last = weight_shares(units, facts), kinds_of(units, facts), last_units(units)
    board = add_switches(rewriter, offers, layers, encodings)
    with contextlib.closing(Bench(board, pairs, seconds)) as bench:
        batches = within(_TRIAL * time, batches)
        costs = time_costs(bench, batches, weights, kinds, last)
        add_harms(costs, bench, batches, _HARMS * time)
        points = _fitting(costs, bench, batches, allowance)
    return [Mix(dict(zip(costs, point.precisions, strict=True)), encodings) for point in points]


def _fitting(
    costs: Costs, bench: Bench, batches: Sequence[Batch], allowance: Allowance
) -> list[Point]:
    exact = sum(own[Precision.FLOAT32].body for own in costs.values())
    rest, points = [p for p in frontier(costs) if p.time < exact - LEAST_GAIN], list[Point]()
    while rest:  # Of those that are about as quick, only the most exact is worth a trial.
        count = sum(point.time <= rest[0].time * (1 + LEAST_GAIN) for point in rest)
        points, rest = [*points, rest[count - 1]], rest[count:]

    def fits(point: Point) -> bool:
        margin = _INT8_MARGIN if Precision.INT8 in point.precisions else _MARGIN
        errors = bench.errors(dict(zip(costs, point.precisions, strict=True)), batches)
        own = allowance._replace(max_error=margin * min(allowance.max_error, RUINOUS))
        return not any(map(own.excess, errors))

    points, chosen = points[bisect.bisect_left(points, True, key=fits) :], list[Point]()
    while points and len(chosen) < _MIXES:
        chosen.append(points[0])
        points = [point for point in points if point.harm < _SAFER * chosen[-1].harm]
    return chosen
