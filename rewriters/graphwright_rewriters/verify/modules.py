"""Comparing two HLO modules by running both on XLA. This runs in the sandbox."""

from __future__ import annotations

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from graphwright_protos.v1.report_pb2 import Verification
from graphwright_rewriters.formats.hlo_module import INSTALL_JAX, HloModel
from graphwright_rewriters.graph.arrays import is_float
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.hlo import Module, partitions, shapes
from graphwright_rewriters.inputs import supplied
from graphwright_rewriters.inputs.trials import MILD_RUN, SHORT_RUN, Trial, TrialMaker
from graphwright_rewriters.inputs.usage import Usage
from graphwright_rewriters.inputs.values import InputSpec, Restriction, ValueMaker
from graphwright_rewriters.isolation.sandbox import Budget
from graphwright_rewriters.isolation.session import RunError
from graphwright_rewriters.options import Check
from graphwright_rewriters.runtimes.base import Request, Runner
from graphwright_rewriters.runtimes.xla import ModuleRunner, XlaRuntime, has_jax, refusal
from graphwright_rewriters.support.phrases import quoted
from graphwright_rewriters.verify.checks.evidence import Evidence
from graphwright_rewriters.verify.checks.noise import disturbed
from graphwright_rewriters.verify.policy import Slack, Tolerance, distances, magnitudes
from graphwright_rewriters.verify.runs.cost import LEAST_HANG_SECONDS, Cost
from graphwright_rewriters.verify.slices import SliceScales
from graphwright_rewriters.verify.verdicts import (
    DifferentError,
    FatalFailure,
    UnverifiableError,
    verdict_of,
)

_XLA = XlaRuntime.name
# Arguments and results are each held by NumPy and by XLA, for two modules, and then compared.
_COPIES = 6
_MIN_TRIALS = 3
_DRAWS = 4


def obstacle(before: HloModel, budget: Budget) -> str | None:
    """Why the modules cannot be compared, where that can be told without starting a process."""
    if not has_jax():
        return f"Running HLO needs the jax extra. {INSTALL_JAX}"
    module = Module(before.module)
    made_up = (*module.entry.parameters, module.entry.root, *module.elided_constants())
    values = (leaf for instruction in made_up for _, leaf in shapes.leaves(instruction.shape))
    size = sum(map(shapes.byte_size, values))
    if _COPIES * size > budget.memory_bytes:
        return (
            f"The module's parameters, results and elided constants take {size >> 20:,} MiB, "
            "which is past the budget. Checking it needs about "
            f"`check.max_memory_bytes={_COPIES * size}`."
        )
    return None


def verify_modules(before: HloModel, after: HloModel, check: Check, budget: Budget) -> Verification:
    try:
        with np.errstate(all="ignore"):
            return _compare(Module(before.module), Module(after.module), check, budget)
    except (UnverifiableError, DifferentError) as error:
        return verdict_of(error, keep_difference=check.keep_difference)


def _compare(first: Module, second: Module, options: Check, budget: Budget) -> Verification:
    deadline = time.monotonic() + 0.85 * budget.seconds
    _check_signatures(first, second)
    if reason := refusal(first) or refusal(second):
        raise UnverifiableError(reason)
    elided = _elided_in_both(first, second)
    inputs = parameter_inputs(first)
    start = time.monotonic()
    try:
        expected_program = ModuleRunner(first.proto)
    except RunError as error:
        raise _first_fails("compile", error) from None
    evidence, tolerance = Evidence(), Tolerance.of(options)
    slices: defaultdict[str, SliceScales] = defaultdict(SliceScales)
    result = evidence.result
    sizes = {
        ".".join(["result", *map(str, index)]): math.prod(leaf.dimensions)
        for index, leaf in shapes.leaves(first.entry.root.shape)
        if shapes.is_array(leaf)
    }
    outputs = list(sizes)

    def unshown() -> list[str]:
        return [name for name, size in sizes.items() if size and name not in evidence.shown]

    patience = max((deadline - start) / 4, LEAST_HANG_SECONDS)
    # XLA may crash or stall where an allocation fails, also as it folds constants.
    is_greedy = 2 * _largest_array(second) > budget.memory_bytes

    def cost_since(start: float) -> Cost:
        return Cost() if is_greedy else Cost.of(time.monotonic() - start)

    with _second_alone(cost_since(start), patience, options):
        program = ModuleRunner(second.proto)
    slowest = 0.0
    for trial in _trials(inputs, options, unshown):
        start = time.monotonic()
        if result.trials >= _MIN_TRIALS and start + 1.5 * slowest > deadline:
            result.notes.append(f"The budget of time ran out after {result.trials} trials.")
            break
        request = Request({name: trial.inputs[name] for name in inputs}, outputs)
        try:
            expected = expected_program.run(request, 0)
        except RunError as error:
            raise _first_fails("run", error) from None
        with _second_alone(cost_since(start), patience, options, trial):
            actual = program.run(request, 0)
        for name, old in expected.items():
            new = actual[name]
            if trial.is_ordinary and is_float(old.dtype):
                slices[name].add(magnitudes(old))
            gap = tolerance.gap(old, new, slack=Slack(slices=slices[name]))
            if gap.mismatch and not tolerance.gap(old, new).mismatch:
                noise = _noise(expected_program, request, name, old)
                gap = tolerance.gap(
                    old, new, slack=Slack(slices=slices[name], noise_by_value=noise)
                )
            if gap.mismatch:
                raise DifferentError(trial, output=name, detail=gap.mismatch, runtime=_XLA)
            evidence.add_gaps(_XLA, trial, [gap])
        evidence.add_run(outputs, expected)
        evidence.add_trial(_XLA, trial)
        slowest = max(slowest, time.monotonic() - start)
    if empty := unshown():
        raise UnverifiableError(
            f"{quoted(empty)} was all NaN in every trial. Supply `check.samples`."
        )
    if any(map(partitions.read_partitions, second.instructions())):
        result.notes.append(
            f"XLA ran {program.compiled.partitions_in_force} loops in their partitions."
        )
    evidence.conclude(outputs, has_inputs=bool(inputs))
    if elided:
        result.reason += " The values of elided constants were made up."
        result.notes.append(f"Both modules got the same made up values for {quoted(elided)}.")
    return result


def _largest_array(module: Module) -> int:
    leaves = (leaf for i in module.instructions() for _, leaf in shapes.leaves(i.shape))
    return max(map(shapes.byte_size, leaves), default=0)


def _noise(program: Runner, request: Request, name: str, expected: Array) -> Array:
    """How far the last bits of the arguments move each value of one result."""
    rng = np.random.default_rng(0)
    draws = ({n: disturbed(v, rng) for n, v in request.inputs.items()} for _ in range(_DRAWS))
    runs = (program.run(request._replace(inputs=inputs), 0) for inputs in draws)
    return np.asarray(np.max([distances(expected, results[name]) for results in runs], axis=0))


def parameter_inputs(module: Module) -> dict[str, InputSpec]:
    from graphwright_rewriters.isolation import xla

    usage = Usage(sets_sizes=any(i.opcode == "while" for i in module.instructions()))
    try:
        return {
            name: InputSpec(name, xla.numpy_dtype(leaf), tuple(leaf.dimensions), usage=usage)
            for parameter in module.entry.parameters
            for index, leaf in shapes.leaves(parameter.shape)
            for name in [".".join([parameter.name, *map(str, index)])]
        }
    except TypeError as error:
        raise UnverifiableError(
            f"No value can be made up for a parameter of type {error}."
        ) from None


def _elided_in_both(first: Module, second: Module) -> list[str]:
    old, new = ({c.name for c in module.elided_constants()} for module in (first, second))
    if old != new:
        raise UnverifiableError(
            f"Only one module has {quoted(sorted(old ^ new))} as an elided constant, so the two "
            "cannot be given the same values. Dump them with --xla_dump_large_constants."
        )
    return sorted(old)


def _trials(
    inputs: dict[str, InputSpec], options: Check, unshown: Callable[[], list[str]]
) -> Iterator[Trial]:
    maker = TrialMaker(inputs, options, ValueMaker([]))
    layout = {
        name: tuple(size or 0 for size in target.shape or ()) for name, target in inputs.items()
    }
    for label, values, sample in supplied.read_samples(inputs, options):
        trial = maker.completed(label, values, layout, Restriction.SMALL_INTEGERS)
        yield replace(trial, is_sample=not sample.made_up)
    for index in range(SHORT_RUN if inputs else 1):
        yield maker.made_up(index, layout, Restriction.NONE, {})
    for index in range(MILD_RUN if inputs else 0):
        if unshown():
            yield maker.mild(index, layout, {})


def _check_signatures(first: Module, second: Module) -> None:
    def signature(module: Module) -> str:
        parameters = ", ".join(shapes.format_shape(p.shape) for p in module.entry.parameters)
        return f"({parameters}) -> {shapes.format_shape(module.entry.root.shape)}"

    if signature(first) != signature(second):
        raise DifferentError(
            detail=f"the second is {signature(second):.200}, not {signature(first):.200}"
        )


def _first_fails(action: str, error: RunError) -> UnverifiableError:
    reason = f"XLA cannot {action} the first module here: {error}"
    return UnverifiableError(reason, interrupted=error.is_exhausted)


@contextlib.contextmanager
def _second_alone(
    cost: Cost, seconds: float, options: Check, trial: Trial | None = None
) -> Iterator[None]:
    """While the second module does what the first has done at this cost."""

    def failure(symptom: str) -> DifferentError:
        detail = f"XLA fails only on the second: {symptom}"
        return DifferentError(trial, detail=detail, runtime=_XLA)

    fatal = FatalFailure.of(failure(""), keep_difference=options.keep_difference)
    try:
        with cost.watching(fatal, seconds):
            yield
    except RunError as error:
        if symptom := cost.symptom(error, seconds):
            raise failure(symptom) from None
        reason = f"The second module needs more than `check.max_memory_bytes`: {error}"
        raise UnverifiableError(reason, interrupted=True) from None
