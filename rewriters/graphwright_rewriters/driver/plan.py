"""The first stage: load the model, and resolve all that a request leaves open."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.report_pb2 import Interface
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Form
from graphwright_rewriters import formats
from graphwright_rewriters.driver import complete, cuts, warm_up_requests
from graphwright_rewriters.formats import Converter, Files, Model, size_of
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.graph.context import Mix
from graphwright_rewriters.options import Options
from graphwright_rewriters.pipeline import (
    Step,
    filter_passes,
    map_passes,
    parse_pipeline,
    passes_in,
)
from graphwright_rewriters.pipeline.repeat import ends_training, lowers
from graphwright_rewriters.rewriting import Pass
from graphwright_rewriters.rewriting.passes import DEFAULT_MAX_ERROR
from graphwright_rewriters.support import buffers
from graphwright_rewriters.targets import Feature, Target
from graphwright_rewriters.verify.holdout import Holdout


@dataclass(frozen=True)
class Plan:
    """A request with nothing left open. The later stages read it, and never change it."""

    model: Model
    size: int
    """That of the model's files, in bytes."""
    mapped: Sequence[buffers.Content]
    """Those of its files whose pages can be given back once the passes have read them."""
    options: Options
    pipeline: Sequence[Step]
    converter: Converter | None
    """It writes the result, unless that stays in a format of TensorFlow's or XLA's own."""
    output_source: Interface.Source.ValueType
    warnings: Sequence[str]
    skips_lossy: bool = False
    holdout: Holdout | None = None
    """The samples, split for a calibrated pass. That takes running the model, so it comes last."""
    mix: Mix = field(default_factory=Mix)

    @property
    def steps(self) -> list[Step]:
        """Those of the pipeline that are to run."""
        return filter_passes(self.pipeline, lambda step: not (self.skips_lossy and step.is_lossy))

    @property
    def is_lossy(self) -> bool:
        return any(step.is_lossy for step in passes_in(self.steps))


def make_plan(files: Files, given: Options, more_steps: Sequence[Step] = ()) -> Plan:
    warnings: list[str] = []
    steps = parse_pipeline(
        given.pipeline or "", as_transforms=given.as_transforms, skipped=warnings
    )
    steps += more_steps
    converter = formats.converter_for(given.form)
    _check_pipeline(steps, given, is_converted=converter is not None)

    original = formats.load(files, given)
    if given.pipeline is None:
        steps = parse_pipeline((converter or original).default_pipeline)
    options = replace(given, target=_target_for(steps, original, given.target, converter))
    steps = complete.with_kernels(steps, options.target)
    steps = _within(options.target, steps, given.pipeline or "", warnings)
    steps = map_passes(steps, lambda step: step.for_request(options))
    options = _with_default_budget(options, steps)
    steps = complete.with_constants(steps, original, options)

    if converter:
        resolved = converter.resolve(original, options)
        steps = complete.for_converter(steps, converter, resolved.needs_freezing)
    else:
        resolved = original.resolve(options, ends_training=ends_training(steps))
        steps = complete.as_one_graph(steps) if resolved.needs_freezing else steps
        steps = steps if lowers(steps) else complete.with_guards(steps)
    if not resolved.options.form:  # Else it becomes one graph, which has no signatures.
        resolved = cuts.with_cut_signatures(original, resolved, steps)
    if options.warm_up:
        is_saved = not (converter or resolved.options.form or lowers(steps))
        warm_up_requests.check_request(original, options, is_saved=is_saved)

    aliases = resolved.model.input_aliases
    return Plan(
        model=resolved.model,
        size=size_of(files),
        mapped=[content for content in files.values() if buffers.spans(content)],
        options=resolved.options,
        pipeline=map_passes(steps, lambda step: step.with_aliases(aliases)),
        converter=converter,
        output_source=Interface.SOURCE_REQUEST if given.outputs else resolved.output_source,
        warnings=[*resolved.warnings, *warnings],
    )


def _check_pipeline(steps: Sequence[Step], options: Options, *, is_converted: bool) -> None:
    is_lossy, reason = any(step.is_lossy for step in passes_in(steps)), ErrorReason.INVALID_OPTION
    if lowers(steps) and (
        is_converted or options.form in (Form.FORM_BINARY, Form.FORM_BINARY_GZIP)
    ):
        problem = "A lowered program is MLIR text. Give the output a name that ends in .mlir."
    elif options.form == Form.FORM_MLIR and not lowers(steps):
        problem = "MLIR output needs a pipeline that ends with lower_to_corert."
    elif is_lossy and lowers(steps):
        problem = "A lowered program cannot be measured. Lower the lossy result in a second step."
        reason = ErrorReason.INVALID_PIPELINE
    elif is_lossy and options.verify == "off" and options.check.has_budget:
        problem = "A budget is held by verification. Leave out `verify='off'`, or the budget."
    else:
        return
    raise InvalidInputError(reason, problem)


def _with_default_budget(options: Options, steps: Sequence[Step]) -> Options:
    name = next((step.name for step in passes_in(steps) if step.is_calibrated), None)
    if not name or options.check.has_budget:
        return options
    if options.verify == "off":
        raise InvalidInputError(
            ErrorReason.INVALID_OPTION,
            f"{name} can ruin a model, so its error is always measured. Leave out `verify='off'`.",
        )
    return options.with_check(max_error=DEFAULT_MAX_ERROR)


def _target_for(
    steps: Sequence[Step], model: Model, chosen: Target, converter: Converter | None
) -> Target:
    if not converter:
        asks_for_xla = any(_asks_for_xla(step, model) for step in passes_in(steps))
        return chosen.with_xla() if asks_for_xla and chosen.is_default else chosen
    if chosen.features & (Feature.GPU | Feature.XLA):
        raise InvalidInputError(
            ErrorReason.INVALID_OPTION,
            f"A file from {converter.name} is made for a CPU, and runs without TensorFlow, so it "
            f"cannot have the target {chosen}. Leave out the target.",
        )
    return converter.target


def _asks_for_xla(step: Pass, model: Model) -> bool:
    if not step.needs_xla_for or not isinstance(model, GraphModel):
        return Feature.XLA in step.requires
    bodies = (function.node_def for function in model.graph_def.library.function)
    return any(node.op in step.needs_xla_for for node in chain(model.graph_def.node, *bodies))


def _within(target: Target, steps: Sequence[Step], text: str, warnings: list[str]) -> list[Step]:
    """Without the passes that emit what the target lacks. `text` is the pipeline as given."""
    # A preset has oneDNN's passes for the targets that can use them, which is no news to others.
    steps = filter_passes(
        steps, lambda step: target.has(step.requires & Feature.ONEDNN) or step.name in text
    )
    lacking = {step.name: target.lacks(step.requires) for step in passes_in(steps)}
    for features in filter(None, dict.fromkeys(lacking.values())):
        names = [name for name in lacking if lacking[name] == features]
        warnings.append(
            f"{', '.join(names)} {'were' if names[1:] else 'was'} left out, since the target "
            f"{target} does not offer {features}."
        )
    return filter_passes(steps, lambda step: not lacking[step.name])
