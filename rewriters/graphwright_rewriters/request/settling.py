"""Checking a request, and filling in what it leaves open."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from graphwright_protos.errors import InvalidInputError, LimitError
from graphwright_protos.v1.report_pb2 import Interface
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Form, RewriteOptions, VerifyMode
from graphwright_rewriters import verify as verification
from graphwright_rewriters.formats import IRKind, Model
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.formats.model import Settled
from graphwright_rewriters.pipeline import (
    Step,
    filter_passes,
    map_passes,
    parse_pipeline,
    passes_in,
)
from graphwright_rewriters.request import completing, cutting, warming
from graphwright_rewriters.support.limits import MAX_PATTERN_CHARACTERS, MAX_PATTERNS
from graphwright_rewriters.verify.accuracy import Allowance


class Request(NamedTuple):
    model: Model
    steps: list[Step]
    options: RewriteOptions
    output_source: Interface.Source.ValueType
    warnings: list[str]


def check_request(options: RewriteOptions, warnings: list[str]) -> list[Step]:
    """The passes that a request names, if nothing is wrong with it."""
    if options.form not in Form.values() or options.verify not in VerifyMode.values():
        raise InvalidInputError(
            ErrorReason.INVALID_OPTION, "The request's `form` or `verify` is not a known value."
        )
    passes = parse_pipeline(options.pipeline, as_transforms=options.as_transforms, skipped=warnings)
    _check_form(options.form, lowers=lowers(passes))
    verification.check_options(options.check)
    is_lossy = any(step.is_lossy for step in passes_in(passes))
    if is_lossy and lowers(passes):
        message = "A lowered program cannot be measured. Lower the lossy result in a second step."
        raise InvalidInputError(ErrorReason.INVALID_PIPELINE, message)
    if is_lossy and options.verify == VerifyMode.VERIFY_MODE_OFF and Allowance.of(options.check):
        message = "A budget is held by verification. Leave out --verify off, or the budget."
        raise InvalidInputError(ErrorReason.INVALID_OPTION, message)
    patterns = options.explain
    if len(patterns) > MAX_PATTERNS or any(len(p) > MAX_PATTERN_CHARACTERS for p in patterns):
        raise LimitError(
            ErrorReason.LIMIT_EXCEEDED,
            f"--explain takes {MAX_PATTERNS} names of {MAX_PATTERN_CHARACTERS:,} characters at "
            "most. Use * in a name to ask for many nodes.",
        )
    return passes


def settle(model: Model, steps: list[Step], given: RewriteOptions) -> Request:
    options = RewriteOptions()
    options.CopyFrom(given)
    if not options.HasField("pipeline"):
        steps = parse_pipeline("tflite" if converts(options) else model.default_pipeline)
    steps = map_passes(steps, lambda step: step.for_request(options))
    steps = completing.with_constants(steps, model, options)
    if converts(options):
        settled, steps = _settle_conversion(model, steps, options)
    else:
        settled = model.settle(options, ends_training=ends_training(steps))
    if settled.needs_freezing:
        steps = completing.as_one_graph(steps, lowers=lowers(steps))
    else:
        settled = cutting.with_cut_signatures(model, settled, steps, options)
    if not (converts(options) or lowers(steps)):
        steps = completing.with_guards(steps)
    if options.warm_up:
        warming.check_request(model, options, lowers=lowers(steps))
    aliases = settled.model.input_aliases
    steps = map_passes(steps, lambda step: step.with_aliases(aliases))
    source = Interface.SOURCE_REQUEST if given.outputs else settled.output_source
    return Request(settled.model, steps, options, source, list(settled.warnings))


def _settle_conversion(
    model: Model, steps: list[Step], options: RewriteOptions
) -> tuple[Settled, list[Step]]:
    """The converter is given a SavedModel with all the signatures, and not one frozen graph."""
    options.form = Form.FORM_UNSPECIFIED
    is_cut = bool(options.inputs or options.outputs)
    settled = model.settle(options, ends_training=True)
    options.form = Form.FORM_TFLITE
    if not isinstance(model, GraphModel):
        raise InvalidInputError(
            ErrorReason.INVALID_OPTION,
            f"{model.name} ({model.description}) cannot become a TFLite file. Give a graph.",
        )
    warnings = [
        f"{name} was left out, since only TensorFlow runs what it makes."
        for name in dict.fromkeys(s.name for s in passes_in(steps) if s.is_for_tensorflow)
    ]
    steps = filter_passes(steps, lambda step: not step.is_for_tensorflow)
    steps = completing.for_converter(steps)
    if not ends_training(steps) and (is_cut or not (model.loads_as_function and model.signatures)):
        steps += parse_pipeline("freeze")
    return settled._replace(warnings=[*settled.warnings, *warnings], needs_freezing=False), steps


def converts(options: RewriteOptions) -> bool:
    return options.form == Form.FORM_TFLITE


def ends_training(steps: Sequence[Step]) -> bool:
    return any(step.ends_training for step in passes_in(steps))


def lowers(steps: Sequence[Step]) -> bool:
    return any(step.ends_pipeline for step in passes_in(steps))


def check_verifiable(first: Model, second: Model) -> None:
    if first.ir_kind is IRKind.LITE:
        raise InvalidInputError(
            ErrorReason.UNSUPPORTED_FORMAT,
            f"{first.name} is a TensorFlow Lite model, which has to be the second. Give the model "
            "that it was converted from first.",
        )
    if (first.ir_kind, second.ir_kind) != (IRKind.GRAPH, IRKind.LITE):
        check_same_family(first, second)


def check_same_family(first: Model, second: Model) -> None:
    if first.ir_kind is not second.ir_kind:
        raise InvalidInputError(
            ErrorReason.UNSUPPORTED_FORMAT,
            f"{first.name} ({first.description}) cannot be compared with {second.name} "
            f"({second.description}). Give two graphs, or two HLO modules.",
        )


def _check_form(form: Form.ValueType, *, lowers: bool) -> None:
    if lowers and form in (Form.FORM_BINARY, Form.FORM_BINARY_GZIP, Form.FORM_TFLITE):
        problem = "A lowered program is MLIR text. Give the output a name that ends in .mlir."
    elif not lowers and form == Form.FORM_MLIR:
        problem = "MLIR output needs a pipeline that ends with lower_to_corert."
    else:
        return
    raise InvalidInputError(ErrorReason.INVALID_OPTION, problem)
