"""Filling in what a request leaves open, for a model that says something about itself."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from graphwright_protos.v1.report_pb2 import Interface
from graphwright_protos.v1.rewriter_pb2 import RewriteOptions, VerifyOptions
from graphwright_rewriters import programs
from graphwright_rewriters.analysis.outputs import likely_outputs
from graphwright_rewriters.analysis.predictions import predictions
from graphwright_rewriters.formats import GraphModel, Model, keys
from graphwright_rewriters.formats.metagraph import MetaGraphModel
from graphwright_rewriters.pipeline import Step, map_passes, parse_pipeline, passes_in

_NAMES_SHOWN = 8


class Request(NamedTuple):
    model: Model
    steps: list[Step]
    options: RewriteOptions
    output_source: Interface.Source.ValueType
    warnings: list[str]


def settle(model: Model, steps: list[Step], given: RewriteOptions) -> Request:
    options = RewriteOptions()
    options.CopyFrom(given)
    is_declared = not isinstance(model, GraphModel) or model.signatures
    source = Interface.SOURCE_MODEL if is_declared else Interface.SOURCE_UNCONSUMED
    steps = map_passes(steps, lambda step: step.for_request(options))
    request = Request(
        model, steps, options, Interface.SOURCE_REQUEST if given.outputs else source, []
    )
    return _settle_meta_graph(request, model) if isinstance(model, MetaGraphModel) else request


def settle_comparison(
    first: Model, second: Model, given: VerifyOptions
) -> tuple[Model, Model, VerifyOptions]:
    """With keys among its inputs or outputs, a request compares the signatures that have them."""
    if not isinstance(first, MetaGraphModel) or not _has_keys(first, given):
        return first, second, given
    options = VerifyOptions(check=given.check, choice=given.choice)
    is_frozen = not isinstance(second, MetaGraphModel) or not second.signatures
    narrow = keys.narrowed(first, given.inputs, given.outputs, as_one_graph=is_frozen)
    names = len(given.inputs) + len(given.outputs)
    if isinstance(second, MetaGraphModel) and not is_frozen and len(narrow.requested_keys) < names:
        # A result that was rewritten for these tensors has keys for them already.
        wanted = narrow.meta.signature_def[narrow.chosen_signatures[0]]
        theirs = second.meta.signature_def.get(narrow.chosen_signatures[0])
        if theirs and not (
            set(wanted.outputs) <= set(theirs.outputs) and set(wanted.inputs) <= set(theirs.inputs)
        ):
            second = keys.narrowed(second, given.inputs, given.outputs, as_one_graph=False)
    return narrow, second, options


def _settle_meta_graph(request: Request, model: MetaGraphModel) -> Request:
    options, steps = request.options, request.steps
    if model.is_graph_def:
        options.form = options.form or model.form
    if options.form and not any(step.name == "freeze" for step in passes_in(steps)):
        last = len(steps) - any(step.ends_pipeline for step in passes_in(steps))
        steps = [*steps[:last], *parse_pipeline("freeze guard_fusions"), *steps[last:]]
    is_served = programs.is_for_serving(model, steps)
    request.warnings.extend(keys.shadowed_keys(model, options.inputs, "inputs"))
    request.warnings.extend(keys.shadowed_keys(model, options.outputs, "outputs"))
    if is_served and _has_keys(model, options):
        model = keys.narrowed(
            model, options.inputs, options.outputs, as_one_graph=bool(options.form)
        )
        del options.inputs[:], options.outputs[:]
    else:
        options.inputs[:] = keys.as_tensor_names(model, options.inputs, "inputs")
        options.outputs[:] = keys.as_tensor_names(model, options.outputs, "outputs")
    has_default = any(signature.key == keys.DEFAULT_SIGNATURE for signature in model.signatures)
    if options.form and has_default and not model.chosen_signatures:
        model = replace(model, chosen_signatures=(keys.DEFAULT_SIGNATURE,))
    steps = map_passes(steps, lambda step: step.with_aliases(model.input_aliases))
    if is_served and not options.outputs and not model.signatures:
        _guess_outputs(request, model)
        request = request._replace(output_source=Interface.SOURCE_GUESSED)
    return request._replace(model=model, steps=steps)


def _has_keys(model: MetaGraphModel, options: RewriteOptions | VerifyOptions) -> bool:
    inputs = keys.keys_among(model, options.inputs, "inputs")
    return bool(keys.keys_among(model, options.outputs, "outputs") or inputs)


def _guess_outputs(request: Request, model: MetaGraphModel) -> None:
    """What nothing consumes would take in the saver and the training step."""
    with programs.open_graph(model) as graph:
        names = [tensor.name for tensor in predictions(graph)]
        is_all = set(names) == {tensor.name for tensor in likely_outputs(graph)}
    request.options.outputs.extend(names)
    if not is_all:
        hidden = len(names) - _NAMES_SHOWN
        taken = ", ".join(names[:_NAMES_SHOWN]) + f" and {hidden:,} more" * (hidden > 0)
        request.warnings.append(
            f"No outputs were named, so these were taken, the likeliest first: {taken}. Savers, "
            "summaries, initializers, gradients and updates were left out. Choose with --outputs."
        )
