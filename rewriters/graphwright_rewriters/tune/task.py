"""What profiling and tuning share: the inputs to time, and the account of what was timed."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from graphwright_protos.errors import InvalidInputError, LimitError
from graphwright_protos.v1.report_pb2 import Interface, Profile
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Sample
from graphwright_rewriters import formats
from graphwright_rewriters.formats import Files, IRKind, Model
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.formats.hlo_module import HloModel
from graphwright_rewriters.formats.interface import keys
from graphwright_rewriters.formats.meta_graph import MetaGraphModel
from graphwright_rewriters.formats.tflite.model import LiteModel
from graphwright_rewriters.hlo import Module
from graphwright_rewriters.inputs import samples
from graphwright_rewriters.isolation.supervisor import StoppedError
from graphwright_rewriters.options import Check, Options
from graphwright_rewriters.runtimes.xla import XlaRuntime
from graphwright_rewriters.support.limits import MAX_WORKLOADS
from graphwright_rewriters.support.phrases import quoted
from graphwright_rewriters.targets import Target
from graphwright_rewriters.tune.timing import stats
from graphwright_rewriters.tune.timing.deployments import Deployment, deploy, needs_session
from graphwright_rewriters.tune.timing.harness import Harness
from graphwright_rewriters.tune.timing.stats import Record
from graphwright_rewriters.verify import workloads as making
from graphwright_rewriters.verify.interface.router import TWINS
from graphwright_rewriters.verify.workloads import Workload

_BUSY_LOAD = 0.2
_LEAST_TURNS = 2
# Of samples that are there to calibrate on, so many are timed, in this share of the time a call.
_CALIBRATION_SAMPLES = 4
_CALL_SHARE = 1 / 150


class TimingTask(NamedTuple):
    """The first model, ready to be timed."""

    ir_kind: IRKind
    deployment: Deployment
    workloads: list[Workload]
    samples: list[Sample]
    """To verify an exact candidate on. The timed inputs are among them."""
    outputs: list[str]
    """Those of the request, or else those that had to be guessed."""
    in_session: bool
    """Whether SavedModels are run in a session, since the first has to be."""
    target: Target
    notes: list[str]

    def deploy(self, model: Model) -> Deployment:
        """Make another model ready to be timed on the same calls."""
        return deploy(model, self.workloads, self.target, in_session=self.in_session)


def check_options(options: Options, *, calibrates: bool = False) -> None:
    if obstacle := options.target.obstacle_here():
        message = f"{obstacle} So nothing can be timed for it here. Choose another `target`."
        raise InvalidInputError(ErrorReason.CANNOT_RUN, message)
    if (count := len(_input_specs(options, calibrates))) > MAX_WORKLOADS:
        message = (
            f"There are {count} samples and sets of shapes to time. The limit is {MAX_WORKLOADS}."
        )
        raise LimitError(ErrorReason.LIMIT_EXCEEDED, message)


def task_for(
    files: Files, options: Options, harness: Harness, *, calibrates: bool = False
) -> TimingTask:
    """Samples that are there to calibrate on may be far larger than a request.

    Then any shapes are timed in their place, and else as much of them as there is time for.
    """
    try:
        return harness.call(prepare, files, options, harness.seconds, calibrates)
    except StoppedError as error:
        message = f"The model cannot be timed: trying it on its inputs {error}."
        raise InvalidInputError(ErrorReason.CANNOT_RUN, message) from None


def profile_of(
    task: TimingTask, harness: Harness, records: Mapping[str, Sequence[Record]]
) -> Profile:
    """The records are those of one model or two, by name."""
    profile = Profile(
        machine=harness.machine(),
        inputs=[workload.describe() for workload in task.workloads],
        models=[stats.timing(name, found) for name, found in records.items()],
        gains=stats.gains(list(zip(*records.values(), strict=True))) if len(records) == 2 else None,
        notes=task.notes,
        target=str(task.target),
    )
    if (turns := min(len(found[0].turns) for found in records.values())) < _LEAST_TURNS:
        measured = "a few calls in one process" if turns else "first calls alone, which are slower"
        profile.notes.append(f"Time ran out early, so the latencies are those of {measured}.")
    if (load := profile.machine.other_load) > _BUSY_LOAD:
        profile.notes.append(
            f"Other work took {load:.0%} of the cores meanwhile. On a quiet machine the figures "
            "may differ."
        )
    return profile


def _input_specs(options: Options, calibrates: bool) -> list[Check]:
    """One for each sample and each set of shapes."""
    check = options.check
    spec = functools.partial(Check, hold=check.hold, seed=check.seed)
    shapes = filter(None, [check.shapes, *options.shapes])
    specs = [spec(samples=[sample]) for sample in samples.named(check) if not sample.is_spare]
    specs = specs[:_CALIBRATION_SAMPLES] if calibrates else specs
    return [*specs, *(spec(shapes=sizes) for sizes in shapes)] or [spec()]


def prepare(files: Files, options: Options, seconds: float, calibrates: bool) -> TimingTask:
    """Only a process that can be lost calls this."""
    model, specs = formats.load(files, options), _input_specs(options, calibrates)
    outputs, notes, is_cut = list(options.outputs), list[str](), False
    if isinstance(model, GraphModel):
        outputs = outputs or _guessed_outputs(model, options, notes)
        asked = replace(options, outputs=outputs)
        call_seconds = _CALL_SHARE * seconds / len(specs) if calibrates else math.inf
        workloads = _graph_workloads(model, asked, specs, seconds, call_seconds)
        is_cut = _cut_at(model, options.inputs) is not model
        notes += _untimed_signatures(model, workloads)
    elif isinstance(model, HloModel):
        XlaRuntime.check_installed()
        model.check(options.inputs, options.outputs)
        workloads = making.module_workloads(model, specs)
        notes += _on_partitions(model)
    else:
        assert isinstance(model, LiteModel)
        workloads = [next(making.lite_runs(model, options.signatures, spec)) for spec in specs]
    if not (any(w.is_sample for w in workloads) or options.check.shapes or options.shapes):
        notes.append(
            "The inputs were made up. Give those that the model gets with `check.samples` or "
            "`check.shapes`."
        )
    checked = _samples_to_verify(options.check, workloads)
    if calibrates:
        workloads = _like_requests(workloads, notes)
    in_session = is_cut or needs_session(model, workloads)  # Only a session feeds inner tensors.
    deployment = deploy(model, workloads, options.target, in_session=in_session)
    return TimingTask(
        model.ir_kind, deployment, workloads, checked, outputs, in_session, options.target, notes
    )


def _samples_to_verify(check: Check, workloads: list[Workload]) -> list[Sample]:
    """A sample that is too slow to time whole would also take all the time of a check."""
    if any(workload.is_cut for workload in workloads):
        return [workload.as_sample() for workload in workloads]
    return [*check.samples, *(w.as_sample() for w in workloads if w.inputs and not w.is_sample)]


def _like_requests(workloads: list[Workload], notes: list[str]) -> list[Workload]:
    """Those of the shapes, and else the first sample of each shape."""
    shaped = [workload for workload in workloads if not workload.is_sample]
    first: dict[object, Workload] = {}
    for workload in shaped or workloads:
        shapes = tuple(value.shape for value in workload.inputs.values())
        first.setdefault((workload.signature, shapes), workload)
    if any(workload.is_cut for workload in first.values()):
        notes.append(
            "A call on all of a sample's rows takes too long to search with, so its first rows "
            "were timed. Give the size of a request with `shapes`."
        )
    return list(first.values())


def _guessed_outputs(model: Model, options: Options, notes: list[str]) -> list[str]:
    """Those that a rewrite for deployment would take, if the model declares none."""
    resolved = model.resolve(Options(inputs=options.inputs), ends_training=True)
    if resolved.output_source != Interface.SOURCE_GUESSED:
        return []
    outputs = list(resolved.options.outputs)
    notes.append(f"The outputs {quoted(outputs)} were guessed. Choose with `outputs`.")
    return outputs


def _graph_workloads(
    model: GraphModel, asked: Options, specs: list[Check], seconds: float, call_seconds: float
) -> list[Workload]:
    first, _, asked = model.resolve_comparison(model, asked)
    assert isinstance(first, GraphModel)
    first.check(asked.inputs, asked.outputs)
    try:
        cut = _cut_at(first, asked.inputs).copy()
        return making.graph_workloads(cut, asked, specs, seconds, call_seconds)
    except InvalidInputError:
        # An op that is never run is the better explanation.
        deploy(model, [], asked.target, in_session=False)
        raise


def _cut_at(model: GraphModel, inputs: Sequence[str]) -> GraphModel:
    if not isinstance(model, MetaGraphModel):
        return model
    return keys.cut_at(model, keys.as_tensor_names(model, inputs, "inputs"))


def _untimed_signatures(model: GraphModel, workloads: list[Workload]) -> list[str]:
    timed = {workload.signature for workload in workloads}
    timed |= TWINS if timed & TWINS else set()
    others = [key for key, _, _ in model.signatures if key not in timed]
    if not others or "" in timed:
        return []
    return [f"The signature {quoted(others)} was not timed. Give a sample for it, or `signatures`."]


def _on_partitions(model: HloModel) -> list[str]:
    from graphwright_rewriters.isolation import xla

    if xla.is_optimized(Module(model.module)):
        return []
    return [
        "XLA has yet to optimize this module, and then assigns partitions of its own. Others hold "
        "only in a module that is dumped after its optimizations."
    ]
