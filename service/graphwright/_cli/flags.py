"""The flags that stand for options. Each follows from its field, by that field's type."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import typer

from graphwright._cli.parameters import PathOrUrl
from graphwright._client.calls import Invocation
from graphwright._client.options import MOST_MIB, OPTIONS, OptionSpec, flattened, name_list, resolve
from graphwright._client.signatures import set_parameters
from graphwright._client.spelling import as_flag, respell
from graphwright._files.urls import Place, place_of
from graphwright_rewriters.options import (
    DEFAULT_OPTIONS,
    MIB,
    SHARE,
    Check,
    Holds,
    Options,
    Samples,
    Shapes,
)
from graphwright_rewriters.targets import Target

_F = TypeVar("_F", bound=Callable[..., None])
_SIZE = re.compile(r"[0-9]{1,18}|\?|-1|None")
_LETTERS = {"pipeline": ["-p"]}


def takes_flags(*keys: str, without: Iterable[str] = ()) -> Callable[[_F], _F]:
    """Gives a command the flags of these options and of `plugins`, which it gets as `**flags`.

    Each command declares its own `--output`, which it requires.
    """
    taken = [
        OPTIONS[key] for key in flattened([*keys, "plugins"]) if key not in ("output", *without)
    ]

    def decorate(command: _F) -> _F:
        set_parameters(command, map(_parameter, taken))
        return command

    return decorate


def read_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """The values of those that were given."""
    return {
        key: _flag_type(OPTIONS[key]).read(value)
        for key, value in flags.items()
        if value is not None
    }


def call_for(
    flags: dict[str, Any], *models: Place | None, base: Options = DEFAULT_OPTIONS
) -> Invocation:
    if (report := flags.get("report")) and report.suffix.lower() not in (".json", ".html"):
        problem = "a report's name must end in .json or .html"
        raise typer.BadParameter(problem, param_hint="--report")
    return Invocation(resolve(read_flags(flags), base), *models, spelling=as_flag)


class _FlagType(NamedTuple):
    annotation: Any
    """What Typer is to make of the flag's text."""
    read: Callable[[Any], Any] = lambda value: value
    settings: dict[str, Any] | None = None


def _parameter(option: OptionSpec) -> Parameter:
    annotation, _, settings = _flag_type(option)
    flag = typer.Option(
        option.flag,
        *_LETTERS.get(option.key, ()),
        help=respell(option.help, as_flag),
        metavar=option.metavar,
        rich_help_panel="Checking" if option.owner is Check else None,
        **settings or {},
    )
    default = option.default if annotation is option.type else None
    annotated: Any = Annotated[annotation, flag]
    return Parameter(option.key, Parameter.KEYWORD_ONLY, default=default, annotation=annotated)


def _flag_type(option: OptionSpec) -> _FlagType:
    return _UNITS.get(option.metavar) or _TYPES.get(option.type) or _FlagType(option.type)


def _share(text: str) -> float:
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def _assignments(texts: list[str], flag: str) -> list[tuple[str, str]]:
    pairs = [text.partition("=") for text in texts]
    for name, equals, _ in pairs:
        if not equals:
            raise typer.BadParameter(f"{name!r} is not of the form NAME=VALUE", param_hint=flag)
    return [(name.strip(), value) for name, _, value in pairs]


def _shape_sets(texts: list[str]) -> list[Shapes]:
    """An input's second shape goes into the second set. One with fewer keeps its last."""
    given: dict[str, list[tuple[int | None, ...]]] = {}
    for name, text in _assignments(texts, "--shape"):
        given.setdefault(name, []).append(_shape(text))
    return [
        {name: shapes[: number + 1][-1] for name, shapes in given.items()}
        for number in range(max(map(len, given.values())))
    ]


def _shape(text: str) -> tuple[int | None, ...]:
    sizes = [size for size in re.split(r"[\s,x]+", text.strip("[]() ")) if size]
    if not all(map(_SIZE.fullmatch, sizes)):
        raise typer.BadParameter(f"{text!r} is not a shape such as 1,224,?,3", param_hint="--shape")
    return tuple(int(size) if size.isdigit() else None for size in sizes)


_REPEATED = list[str] | None
_UNITS: dict[str | None, _FlagType] = {
    SHARE: _FlagType(float | None, settings={"parser": _share}),
    MIB: _FlagType(int | None, lambda count: count << 20, {"min": 1, "max": MOST_MIB}),
}
_TYPES: dict[Any, _FlagType] = {
    Sequence[str]: _FlagType(_REPEATED, lambda texts: name_list(",".join(texts))),
    Target: _FlagType(str | None, Target.parse),
    Samples: _FlagType(_REPEATED, tuple),
    Holds: _FlagType(_REPEATED, lambda texts: dict(_assignments(texts, "--hold"))),
    Shapes: _FlagType(_REPEATED, lambda texts: _shape_sets(texts)[-1]),
    Sequence[Shapes]: _FlagType(_REPEATED, _shape_sets),
    Place | None: _FlagType(PathOrUrl | None, settings={"parser": place_of}),
    Sequence[Path]: _FlagType(list[Path] | None),
}
