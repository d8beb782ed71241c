"""Workloads to time or calibrate on: samples, or made-up inputs on which the reference runs."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Sample
from graphwright_rewriters.formats.bundle import Bundle, python_arguments
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.formats.hlo_module import HloModel
from graphwright_rewriters.formats.interface.annotate import declare_interface
from graphwright_rewriters.formats.interface.keys import DEFAULT_SIGNATURE
from graphwright_rewriters.formats.tflite.model import LiteModel
from graphwright_rewriters.graph.importer import load_graph
from graphwright_rewriters.graph.tensors import format_shape
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.hlo import Module
from graphwright_rewriters.inputs import samples, supplied
from graphwright_rewriters.inputs.layout_search import LayoutSearch, likely_layout
from graphwright_rewriters.inputs.layouts import Layout
from graphwright_rewriters.inputs.rows import count_rows, take_rows
from graphwright_rewriters.inputs.trials import Trial, TrialMaker
from graphwright_rewriters.inputs.usage import UsageAnalysis
from graphwright_rewriters.inputs.values import InputSpec, Restriction, ValueMaker
from graphwright_rewriters.inputs.warm_up import carried_feeds
from graphwright_rewriters.options import Check, Options
from graphwright_rewriters.support.phrases import some
from graphwright_rewriters.support.sample_messages import (
    invalid_sample,
    write_npz,
)
from graphwright_rewriters.verify import modules
from graphwright_rewriters.verify.interface.router import TWINS, Router
from graphwright_rewriters.verify.interface.signatures import Entry, entries_of
from graphwright_rewriters.verify.pair import Pair
from graphwright_rewriters.verify.state.loaded_graph import LoadedModel
from graphwright_rewriters.verify.verdicts import DifferentError, UnverifiableError

_MADE_UP = "Made-up inputs"
_REQUESTS_TRIED = 3
_SECONDS_FOR_LATER_RUNS = 1


class TensorKey(NamedTuple):
    """How a model knows an input or an output."""

    key: str
    """In its signature, if it has one."""
    tensor: str


class Workload(NamedTuple):
    """One call of a model."""

    title: str
    signature: str
    inputs: dict[TensorKey, Array]
    outputs: list[TensorKey]
    is_sample: bool
    is_cut: bool = False
    """Whether it is only the first rows of its sample."""

    def describe(self) -> str:
        shapes = [f"{n.key or n.tensor} {format_shape(v.shape)}" for n, v in self.inputs.items()]
        return f"{self.title}: {some(shapes, len(shapes))}" if shapes else "No inputs"

    def as_sample(self) -> Sample:
        npz = write_npz({name.tensor: value for name, value in self.inputs.items()})
        if self.is_sample:
            return Sample(name=self.title.removeprefix("The sample "), npz=npz)
        return Sample(name="that was made up for timing", npz=npz, made_up=True)


class ReferenceModel(NamedTuple):
    """One model, opened as a check opens its first."""

    entries: list[Entry]
    """The default signature first."""
    pair_for: Callable[[int], Pair]
    values: ValueMaker
    router: Router


@contextlib.contextmanager
def paired_with_itself(
    model: GraphModel, options: Options, seconds: float
) -> Iterator[ReferenceModel]:
    """To run one model as the reference of a check is run."""
    model, twin = model.copy(), model.copy()
    with (
        load_graph(model.graph_def, model.weights) as first,
        load_graph(twin.graph_def, twin.weights) as second,
        np.errstate(all="ignore"),
    ):
        declare_interface(first, model.signatures_for(options.inputs, options.outputs))
        entries = entries_of(model, twin, first, options)
        entries.sort(key=lambda entry: entry.key != DEFAULT_SIGNATURE)
        old, new = (
            LoadedModel(owner, graph, "the model", is_written=True, files_nearby={})
            for owner, graph in ((model, first), (twin, second))
        )
        usages = UsageAnalysis(first)

        @functools.cache
        def pair_for(number: int) -> Pair:
            return Pair((old, new), None, entries[number], usages, options.check, seconds, [])

        yield ReferenceModel(entries, pair_for, ValueMaker([first]), Router(entries, first, usages))


def graph_workloads(
    model: GraphModel,
    options: Options,
    checks: Sequence[Check],
    seconds: float,
    call_seconds: float = math.inf,
) -> list[Workload]:
    """Each check has one sample or one set of shapes, and goes to the first signature that fits.

    A sample on which a call would take more than `call_seconds` is cut to its first rows.
    """
    try:
        with paired_with_itself(model, options, seconds) as (_, pair_for, values, router):
            return [
                graph_workload(pair_for(number), values, part, seconds, call_seconds)
                for check in checks
                for number, part in _routed(check, router)
            ]
    except UnverifiableError as error:
        raise _cannot_run(str(error)) from None
    except DifferentError as error:
        raise _cannot_run(f"{error.difference.detail}.") from None


def module_workloads(model: HloModel, checks: Sequence[Check]) -> list[Workload]:
    try:
        inputs = modules.parameter_inputs(Module(model.module))
    except UnverifiableError as error:
        raise _cannot_run(str(error)) from None
    return [next(_unprobed(inputs, check, "", [])) for check in checks]


def lite_runs(model: LiteModel, signatures: Sequence[str], check: Check) -> Iterator[Workload]:
    """One for each run that the check's sample fills."""
    ports = model.outline.signatures
    key = next(iter(signatures), None) or model.signature_for("") or next(iter(ports))
    if key not in ports:
        message = f"{model.name} has no signature {key!r}. It has: {sorted(ports)}."
        raise InvalidInputError(ErrorReason.INVALID_OPTION, message)
    try:
        inputs = {
            port.tensor.removesuffix(":0"): InputSpec(
                port.tensor.removesuffix(":0"),
                np.dtype(object if port.dtype == "string" else port.dtype),
                port.shape,
                alias=name if key else "",
            )
            for name, port in ports[key].inputs.items()
        }
    except TypeError as error:
        raise _cannot_run(f"No value can be made up for one of its inputs: {error}.") from None
    outputs = [
        TensorKey(name if key else "", port.tensor.removesuffix(":0"))
        for name, port in ports[key].outputs.items()
    ]
    return _unprobed(inputs, _for_signature(check, model, key), key, outputs)


def _routed(check: Check, router: Router) -> list[tuple[int, Check]]:
    """The first entry that takes it, or that takes each part of a sample for several."""
    routed = list(enumerate(router.checks(check)))
    if not check.samples:
        return [next(((n, own) for n, own in routed if own.shapes == check.shapes), (0, check))]
    parts: dict[str, tuple[int, Check]] = {}
    for number, own in routed:
        for sample in own.samples:
            parts.setdefault(sample.name, (number, own))
    return list(parts.values())


def _for_signature(check: Check, model: LiteModel, key: str) -> Check:
    """Without the inputs that only the file's other signatures take."""
    ports, own = model.outline.signatures, []
    others = {name for each in ports.values() for name in each.inputs}
    others -= ports[key].inputs.keys()
    for sample in samples.named(check):
        if key and sample.signature not in ("", key) and {key, sample.signature} != TWINS:
            raise invalid_sample(
                f"{samples.label_of(sample)} is for the signature {sample.signature!r}, and not "
                f"for {key!r}. Choose one with `signatures`.",
            )
        names = samples.input_names(sample)
        own.append(samples.part_of(sample, set(names) - others or names))
    return replace(check, samples=own)


def _feeds(inputs: Mapping[str, InputSpec], check: Check) -> list[tuple[str, dict[str, Array]]]:
    """The first is the one to time."""
    return [(f.label, f.values) for f in supplied.read_samples(inputs, check)] or [(_MADE_UP, {})]


def graph_workload(
    pair: Pair, values: ValueMaker, check: Check, seconds: float, call_seconds: float = math.inf
) -> Workload:
    plan, side, deadline = pair.plan, pair.sides[0], time.monotonic() + seconds / 2
    entry = pair.entry
    named = {*entry.aliases.values(), *(supplied.label_for(plan.inputs, n) for n in check.shapes)}
    fed = {n: replace(spec, has_default=False) for n, spec in plan.inputs.items() if n in named}
    maker = TrialMaker(plan.inputs | fed, check, values, pair.entry.composites)
    inputs = maker.inputs
    required = [group for group in plan.groups if group.required] or plan.groups
    has_values = pair.runners[0].executable.outputs.keys()
    group = next((g for g in required if not has_values.isdisjoint(g.outputs)), required[0])
    probe = functools.partial(pair.probe, group)
    (title, sample), *later = _feeds(inputs, check)
    if not (check.samples or check.shapes):
        carried = carried_feeds(side.loaded.warm_up_calls, inputs)[:_REQUESTS_TRIED]
        running = (f for f in carried if probe(Trial(f.label, f.values)) is not None)
        title, sample = next(((f.label, f.values) for f in running), (title, sample))
    is_cut = False
    if check.samples and (rows := _rows_within(call_seconds, sample, maker, probe)):
        title = title.partition(", rows ")[0] + (f", rows 1 to {rows}" if rows > 1 else ", row 1")
        sample, later, is_cut = take_rows(sample, slice(rows)), [], True

    def layouts() -> Iterator[Layout]:
        yield likely_layout(maker, sample)
        search = LayoutSearch(maker, sample, [probe])
        yield from search.best(
            side.graph, lambda: time.monotonic() < deadline, lambda: pair.reference.last_error
        )

    restrictions = list(Restriction)[: 1 if len(sample) == len(inputs) else None]
    trials = (maker.completed(title, sample, lay, c) for lay in layouts() for c in restrictions)
    if not (trial := next((trial for trial in trials if probe(trial) is not None), None)):
        advice = " Supply a real sample with `check.samples`, or shapes with `check.shapes`."
        failure = f"{title}: it fails with {pair.reference.failure}."
        raise _cannot_run(failure if sample else failure + advice)
    soon = time.monotonic() + _SECONDS_FOR_LATER_RUNS
    for label, given in itertools.takewhile(lambda _: time.monotonic() < soon, later):
        if probe(Trial(label, trial.inputs | given)) is None:
            raise _cannot_run(f"{label}: it fails with {pair.reference.last_error}.")
    keys = _keywords(side.loaded.model, entry)
    return Workload(
        title,
        entry.key,
        {TensorKey(keys.get(label, ""), label): value for label, value in trial.inputs.items()},
        [
            TensorKey(label if entry.key else "", side.results[label].name)
            for label in group.outputs
        ],
        is_sample=bool(sample),
        is_cut=is_cut,
    )


def _rows_within(
    seconds: float, sample: dict[str, Array], maker: TrialMaker, probe: Callable[[Trial], object]
) -> int | None:
    """A number of rows that takes well under that time, if all the rows would take longer."""
    if seconds == math.inf or not (count := count_rows(sample, maker.inputs)):
        return None
    # The first run also sets the model up, so it is not timed.
    for number, rows in enumerate([1, *(2**n for n in range((count - 1).bit_length()))]):
        part, start = take_rows(sample, slice(rows)), time.monotonic()
        if probe(maker.completed("", part, likely_layout(maker, part), Restriction.NONE)) is None:
            return None
        if number and (took := time.monotonic() - start) > seconds / 4:
            return rows if took * count / rows > seconds else None
    return None


def _keywords(model: GraphModel, entry: Entry) -> dict[str, str]:
    if not entry.key or not isinstance(model, Bundle):
        return {}
    arguments = python_arguments(model.meta.signature_def[entry.key])
    return {tensor.removesuffix(":0"): keyword for keyword, tensor in arguments.items()}


def _unprobed(
    inputs: Mapping[str, InputSpec], check: Check, signature: str, outputs: list[TensorKey]
) -> Iterator[Workload]:
    """With no reference to try them on, integers are such as any table has a row for."""
    maker = TrialMaker(inputs, check, ValueMaker([]))
    for title, sample in _feeds(maker.inputs, check):
        layout = likely_layout(maker, sample)
        trial = maker.completed(title, sample, layout, Restriction.ZEROS_AND_ONES)
        given = {TensorKey(inputs[label].alias, label): trial.inputs[label] for label in inputs}
        yield Workload(title, signature, given, outputs, is_sample=bool(sample))


def _cannot_run(problem: str) -> InvalidInputError:
    return InvalidInputError(ErrorReason.CANNOT_RUN, f"The model cannot be timed. {problem}")
