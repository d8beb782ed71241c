"""Fixing the sizes of inputs, for a model that does not convert while they are open."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from graphwright_protos.errors import GraphwrightError, InvalidInputError, ModelsDifferError
from graphwright_rewriters.analysis.shapes.feeds import loosened
from graphwright_rewriters.driver.plan import Plan
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.graph.tensors import Shape, format_shape, merge_shapes
from graphwright_rewriters.inputs import supplied
from graphwright_rewriters.inputs.values import InputSpec
from graphwright_rewriters.isolation.supervisor import Process, Role, StoppedError
from graphwright_rewriters.options import Check, Options
from graphwright_rewriters.passes.inference.pin_inputs import PinInputs
from graphwright_rewriters.passes.inference.prune import Prune
from graphwright_rewriters.pipeline import passes_in
from graphwright_rewriters.support.phrases import some
from graphwright_rewriters.verify.verdicts import DifferentError, UnverifiableError
from graphwright_rewriters.verify.workloads import paired_with_itself

_SECONDS = 300


class InputSizes(NamedTuple):
    """All that is known of the sizes of one input."""

    tensor: str
    key: str
    declared: Shape | None
    shape: Shape
    source: str


def may_mend(failure: GraphwrightError, plan: Plan) -> bool:
    """Whether the converter is at fault, so that fixed sizes may help."""
    if isinstance(failure, ModelsDifferError) and failure.verification and plan.converter:
        return failure.verification.difference.pass_name == plan.converter.name
    return failure.reason == "CANNOT_CONVERT"


def plans(plan: Plan) -> list[Plan]:
    """The ways to narrow the inputs, from the most open one to that with all sizes fixed."""
    pinned = Check()
    for step in passes_in(plan.steps):
        pinned = pinned.narrowed_by(step.assumptions())
    try:
        with Process(Role("gw-sizes")) as process:
            choices = process.call(_choices, plan.model, plan.options, pinned, seconds=_SECONDS)
    except StoppedError:
        return []
    ways = (
        tuple(c._replace(shape=shape) for c in choices if (shape := keep(c)) != c.declared)
        for keep in (_rank_alone, _batch_alone, _all_but_batch, lambda choice: choice.shape)
    )
    fixes = list(dict.fromkeys(reversed([way for way in ways if way])))
    return [_pinned(plan, fix) for fix in reversed(fixes)]


def _pinned(plan: Plan, choices: Sequence[InputSizes]) -> Plan:
    """After the pipeline's own `pin_inputs`, since the check takes the shapes of the last."""
    shapes = tuple(f"{c.tensor}={format_shape(c.shape).strip('[]')}" for c in choices)
    pinning = [*[Prune()] * bool(plan.options.inputs), PinInputs(shape=shapes)]
    steps = plan.pipeline
    end = max((n + 1 for n, step in enumerate(steps) if isinstance(step, PinInputs)), default=0)
    fixed = {f"{c.key!r} {format_shape(c.shape)} ({c.source})": None for c in choices}
    warning = (
        "The model does not convert with all its sizes open, so the file takes only "
        f"{some(list(fixed), len(fixed))}. Choose other sizes with `check.shapes`."
    )
    pipeline = [*steps[:end], *pinning, *steps[end:]]
    return replace(plan, pipeline=pipeline, warnings=[*plan.warnings, warning])


def _rank_alone(choice: InputSizes) -> Shape:
    """With the last size of a batch, which is that of its features or channels."""
    if choice.declared is not None:
        return choice.declared
    last = len(choice.shape) - 1
    return tuple(size if 0 < axis == last else None for axis, size in enumerate(choice.shape))


def _batch_alone(choice: InputSizes) -> Shape:
    return (*choice.shape[:1], *_rank_alone(choice)[1:])


def _all_but_batch(choice: InputSizes) -> Shape:
    return (*_rank_alone(choice)[:1], *choice.shape[1:])


def _choices(model: GraphModel, options: Options, pinned: Check) -> list[InputSizes]:
    found: dict[str, InputSizes] = {}
    with (
        contextlib.suppress(UnverifiableError, DifferentError),
        paired_with_itself(model, options, _SECONDS) as (_, pair_for, _, router),
    ):
        checks = zip(router.checks(pinned), router.checks(options.check), strict=True)
        for number, (own, check) in enumerate(checks):
            inputs = supplied.with_shapes(pair_for(number).plan.inputs, own)
            held = supplied.held_values(inputs, own)
            given = supplied.with_shapes(inputs, check)
            sampled = _sampled_shapes(given, check)
            for name, spec in inputs.items():
                choice = _choice(spec, given[name].shape, sampled.get(name))
                if choice and name not in held:
                    found.setdefault(name, choice)
    return list(found.values())


def _choice(spec: InputSpec, given: Shape | None, sampled: Shape | None) -> InputSizes | None:
    sources = ["from `check.shapes`"] * (given != spec.shape)
    shape = given if sampled is None else merge_shapes(given, sampled)
    sources += ["from the sample"] * (shape != given)
    if shape and shape[0] is None and sampled is None and not spec.has_default:
        shape = (1, *shape[1:])
        sources.append("with a batch of 1")
    if shape is None or not sources:
        return None
    return InputSizes(spec.name, spec.key, spec.shape, shape, ", ".join(sources))


def _sampled_shapes(inputs: dict[str, InputSpec], check: Check) -> dict[str, Shape | None]:
    """The sizes that all samples share. Rows that can be fed one at a time set no batch."""
    single = {
        name: replace(spec, shape=(spec.shape[0] or 1, *spec.shape[1:]))
        for name, spec in inputs.items()
        if spec.shape
    }
    try:
        feeds = supplied.read_samples(inputs | single, check)
    except InvalidInputError:
        feeds = supplied.read_samples(inputs, check)
    shapes: dict[str, list[Shape | None]] = {
        name: [f.values[name].shape for f in feeds if name in f.values] for name in inputs
    }
    return {name: functools.reduce(loosened, found) for name, found in shapes.items() if found}
