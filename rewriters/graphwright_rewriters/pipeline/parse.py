"""From a pipeline string to passes, and back."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from graphwright_protos.errors import InvalidInputError, LimitError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.pipeline.catalog import all_passes, find_pass
from graphwright_rewriters.pipeline.grammar import PassSpec, is_key, parse_calls, quote
from graphwright_rewriters.pipeline.options import IGNORE_ERRORS, Option, flag, options_of
from graphwright_rewriters.pipeline.plugins import PLUGIN_FAILURES
from graphwright_rewriters.pipeline.presets import PRESETS
from graphwright_rewriters.pipeline.repeat import (
    REPEAT,
    Repeat,
    Step,
    filter_passes,
    map_passes,
    passes_in,
)
from graphwright_rewriters.pipeline.transform_tool import (
    OPTION_ADVICE,
    RENAMED,
    RETIRED,
    RETIREMENT,
    in_tools_form,
    whole_folding,
)
from graphwright_rewriters.rewriting import Pass
from graphwright_rewriters.support.limits import MAX_PIPELINE_PASSES
from graphwright_rewriters.support.phrases import did_you_mean

_WITHOUT = "without"


class _Context(NamedTuple):
    as_transforms: bool
    skipped: list[str]


def parse_pipeline(
    text: str, *, as_transforms: bool = False, skipped: list[str] | None = None
) -> list[Step]:
    """The passes that a pipeline names, with presets expanded and options checked.

    `skipped` gets a warning for each that is wrong, and has `ignore_errors`.
    """
    steps, warnings = _parse(text, as_transforms)
    if skipped is not None:
        skipped += warnings
    return list(steps)


@functools.lru_cache(maxsize=64)
def _parse(text: str, as_transforms: bool) -> tuple[Sequence[Step], Sequence[str]]:
    """Passes are frozen, and the catalogue only grows, so requests can share the answer."""
    context = _Context(as_transforms, [])
    steps = _expand(parse_calls(text), context)
    passes = list(passes_in(steps))
    for step, following in itertools.pairwise(passes):
        if step.ends_pipeline:
            raise InvalidInputError(
                ErrorReason.INVALID_PIPELINE,
                f"{step.name} ends a pipeline, so {following.name} cannot follow. Move it before.",
            )
    if passes and passes[-1].ends_pipeline and passes[-1] is not steps[-1]:
        raise InvalidInputError(
            ErrorReason.INVALID_PIPELINE,
            f"{passes[-1].name} ends a pipeline, so it cannot be repeated. Put it last.",
        )
    return steps, context.skipped


def format_pipeline(steps: Iterable[Step]) -> str:
    """A pipeline string for these passes. Options at their defaults are left out."""
    calls = []
    for step in steps:
        if isinstance(step, Repeat):
            calls.append(f"{REPEAT}({format_pipeline(step.steps)})")
            continue
        arguments = [
            f"{option.name}={value}"
            for option in (*options_of(type(step)).values(), IGNORE_ERRORS)
            if getattr(step, option.field) != option.default
            for value in option.spell(getattr(step, option.field))
        ]
        calls.append(f"{step.name}({', '.join(arguments)})" if arguments else step.name)
    return " ".join(calls)


def spell_setting(pass_type: type[Pass], key: str, value: str) -> str:
    """How to write `key=value` for a pass that collects the keys that are not its options."""
    if is_key(key) and key not in options_of(pass_type):
        return f"{key}={value}"
    return f"{pass_type.collects_other_keys}={quote(f'{key}={value}')}"


def _expand(calls: Iterable[PassSpec], context: _Context) -> list[Step]:
    steps: list[Step] = []
    count = 0
    for call in calls:
        is_optional = _take_flag(call, IGNORE_ERRORS)
        try:
            found = _expand_call(call, context)
        except InvalidInputError as error:
            if not is_optional or error.reason == "UNKNOWN_PASS":
                raise
            context.skipped.append(skipping(call.name, error))
            continue
        if is_optional:
            found = map_passes(found, functools.partial(dataclasses.replace, ignore_errors=True))
        steps += found
        count += len(list(passes_in(found)))
        if count > MAX_PIPELINE_PASSES:
            raise LimitError(
                ErrorReason.LIMIT_EXCEEDED,
                f"The pipeline is over the limit of {MAX_PIPELINE_PASSES:,} passes.",
            )
    return steps


def skipping(name: str, error: object) -> str:
    return f"{name} was skipped, since it has ignore_errors and failed: {error}"


def _take_flag(call: PassSpec, option: Option) -> bool:
    given = {key: call.arguments.pop(key) for key in [option.name] if key in call.arguments}
    parsed = _parse_arguments(call._replace(arguments=given), {option.name: option})
    return bool(parsed.get(option.name, option.default))


def _expand_call(call: PassSpec, context: _Context) -> list[Step]:
    if call.name == REPEAT:
        return [Repeat(_expand(call.body, context))]
    if call.name in PRESETS:
        return _expand_preset(call)
    if call.name in RETIRED:
        message = RETIREMENT.format(name=call.name)
        raise InvalidInputError(ErrorReason.INVALID_PIPELINE, message)
    if call.name in RENAMED:
        _parse_arguments(call, {})
        return parse_pipeline(RENAMED[call.name])
    if call.name == "fold_constants" and context.as_transforms:
        clears_shapes = _take_flag(call, flag("clear_output_shapes", True))
        return list(map(_build, whole_folding(call, clears_shapes=clears_shapes)))
    if call.name == "quantize_weights" and context.as_transforms:
        return [_build(in_tools_form(call))]
    return [_build(call)]


def _expand_preset(call: PassSpec) -> list[Step]:
    preset = PRESETS[call.name]
    advice = f" To set any other, write out its passes: {preset.pipeline}"
    given = _parse_arguments(call, preset_options(call.name), advice) if call.arguments else {}

    def configured(step: Pass) -> Pass:
        own = {
            key: given[key] for name, key in preset.options if name == step.name and key in given
        }
        return dataclasses.replace(step, **own) if own else step

    left_out = given.get(_WITHOUT, ())
    if unknown := [name for name in left_out if name not in preset.doubtful]:
        problem = f"{_WITHOUT} takes {', '.join(preset.doubtful)}, not {unknown[0]!r}"
        raise _invalid_option(call, ValueError(problem))
    steps = map_passes(parse_pipeline(preset.pipeline), configured)
    return filter_passes(steps, lambda step: step.name not in left_out)


def preset_options(name: str) -> dict[str, Option]:
    passes, preset = all_passes(), PRESETS[name]
    options = {key: options_of(passes[owner])[key] for owner, key in preset.options}
    if preset.doubtful:
        meaning = f"A pass to leave out, since it slows some models: {', '.join(preset.doubtful)}."
        options[_WITHOUT] = Option(_WITHOUT, "strings", (), meaning, None)
    return options


def unknown_pass(name: str) -> InvalidInputError:
    hint = did_you_mean(name, [*all_passes(), *PRESETS, *RENAMED])
    message = f"There is no pass or preset named {name!r}.{hint} `graphwright passes` lists them."
    return InvalidInputError(ErrorReason.UNKNOWN_PASS, " ".join([message, *PLUGIN_FAILURES]))


def _build(call: PassSpec) -> Pass:
    pass_type = find_pass(call.name)
    if pass_type is None:
        raise unknown_pass(call.name)
    options = options_of(pass_type)
    for key in list(call.arguments) if pass_type.collects_other_keys else ():
        if key not in options:
            entries = [f"{key}={value}" for value in call.arguments.pop(key)]
            call.arguments.setdefault(pass_type.collects_other_keys, []).extend(entries)
    given = _parse_arguments(call, options, OPTION_ADVICE.get(call.name, ""))
    try:
        return pass_type(**{options[key].field: value for key, value in given.items()})
    except ValueError as error:
        raise _invalid_option(call, error) from None
    except Exception as error:
        if not pass_type.plugin:
            raise
        message = f"The plug-in {pass_type.plugin.origin} cannot make {call.name}: {error!r}"
        raise InvalidInputError(ErrorReason.INVALID_PLUGIN, message) from None


def _parse_arguments(
    call: PassSpec, options: Mapping[str, Option], advice: str = ""
) -> dict[str, Any]:
    for key in call.arguments:
        if key not in options:
            known = f"Its options are: {', '.join(options)}." if options else "It takes none."
            raise InvalidInputError(
                ErrorReason.UNKNOWN_OPTION,
                f"{call.name} has no option {key!r}.{did_you_mean(key, options)} {known}{advice}",
            )
    try:
        return {key: options[key].parse(values) for key, values in call.arguments.items()}
    except ValueError as error:
        raise _invalid_option(call, error) from None


def _invalid_option(call: PassSpec, error: ValueError) -> InvalidInputError:
    return InvalidInputError(ErrorReason.INVALID_OPTION, f"In {call.name}, {error}.")
