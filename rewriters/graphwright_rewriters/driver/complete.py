"""The passes that a pipeline is given besides its own, so that its result is whole and right."""

from __future__ import annotations

from collections.abc import Callable

from graphwright_rewriters.formats import Converter, Model
from graphwright_rewriters.formats.meta_graph import MetaGraphModel
from graphwright_rewriters.options import Options
from graphwright_rewriters.pipeline import Step, parse_pipeline, passes_in
from graphwright_rewriters.pipeline.repeat import ends_training, lowers
from graphwright_rewriters.rewriting import Pass
from graphwright_rewriters.targets import Feature, Target

_FREEZE = "repeat(share_signatures prune inline_functions freeze remove_identities)"


def with_kernels(steps: list[Step], target: Target) -> list[Step]:
    first = next(iter(_places(steps, lambda step: step.needs_onednn_kernels)), None)
    if first is None or _has(steps[:first], "use_onednn") or not target.has(Feature.ONEDNN):
        return steps
    return [*steps[:first], *parse_pipeline("serving"), *steps[first:]]


def with_constants(steps: list[Step], model: Model, options: Options) -> list[Step]:
    """A model's weights are made constants for the passes that need them so, and then stored."""
    if not isinstance(model, MetaGraphModel):
        return steps
    places = _places(
        steps,
        lambda p: p.needs_constants or (options.as_transforms and p.needs_constants_in_recipe),
    )
    is_one_graph = bool(options.form) or model.is_graph_def
    # What a recipe does to names, attributes and order has to come after freezing, and hold.
    freezing = _FREEZE + " add_default_attrs" * (options.as_transforms and is_one_graph)
    if not places:
        return [*parse_pipeline(freezing), *steps] if freezing != _FREEZE else steps
    first, end = places[0], places[-1] + 1
    early = [step for step in steps[:end] if not _has([step], "store_weights")]
    late = [step for step in steps[:end] if _has([step], "store_weights")][:1]
    if not _has(steps[: first + 1], "freeze"):
        early[first:first] = parse_pipeline(freezing)
        late = parse_pipeline("store_weights")
    return [*early, *late, *steps[end:]]


def with_guards(steps: list[Step]) -> list[Step]:
    """They come before what only renames or sorts."""
    places = _places(steps, lambda step: step.needs_guards)
    if not places or _has(steps[places[-1] :], "guard_fusions"):
        return steps
    end, earlier = places[-1] + 1, _places(steps, lambda step: step.precedes_guards)
    while end in earlier:
        end += 1
    return [*steps[:end], *parse_pipeline("guard_fusions"), *steps[end:]]


def for_converter(steps: list[Step], converter: Converter, needs_freezing: bool) -> list[Step]:
    """Any pipeline that freezes a model also legalizes it: it leaves ops that a converter takes."""
    legalization = parse_pipeline(converter.legalization)
    if _has(steps, "freeze") and not all(_has(steps, s.name) for s in passes_in(legalization)):
        places = (place for place, step in enumerate(steps) if _has([step], "store_weights"))
        end = next(places, len(steps))
        return [*steps[:end], *legalization, *steps[end:]]
    return steps + parse_pipeline("freeze") * (needs_freezing and not ends_training(steps))


def as_one_graph(steps: list[Step]) -> list[Step]:
    """For a model with a checkpoint that is to come back as one GraphDef."""
    if not _has(steps, "freeze"):
        last = len(steps) - lowers(steps)
        steps = [*steps[:last], *parse_pipeline("freeze"), *steps[last:]]
    if not lowers(steps) and not _has(steps, "add_default_attrs", "strip_default_attrs"):
        steps = [*steps, *parse_pipeline("add_default_attrs")]
    return steps


def _places(steps: list[Step], test: Callable[[Pass], bool]) -> list[int]:
    """Those of the steps that are such a pass, or repeat one."""
    return [place for place, step in enumerate(steps) if any(map(test, passes_in([step])))]


def _has(steps: list[Step], *names: str) -> bool:
    return any(step.name in names for step in passes_in(steps))
