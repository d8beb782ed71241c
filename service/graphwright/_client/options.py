"""The options as callers know them: which each call takes, and from their values to `Options`.

Nothing here lists them. They follow from the fields of `Options`, and of the contract's messages.
"""

from __future__ import annotations

import dataclasses
import json
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import numpy as np

from graphwright._client.samples import listed, read_samples, sample_paths
from graphwright._files.urls import Place, place_of
from graphwright_protos.errors import invalid_option
from graphwright_protos.v1 import rewriter_pb2 as messages
from graphwright_rewriters.options import (
    DEFAULT_OPTIONS,
    Check,
    Holds,
    Options,
    Samples,
    Shapes,
    option,
)
from graphwright_rewriters.support.container import usable_cores
from graphwright_rewriters.targets import Target

AnyPath = str | os.PathLike[str]
Names = str | Iterable[str]
"""A list, or one string with commas between the names."""
Values = Mapping[str, Any]
"""Options by their keys, each of the type of its field. Samples are not yet read."""

_SWITCHES = {"0": False, "false": False, "1": True, "true": True}
MOST_MIB = 2**30


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """All that a call is given besides its models. Only `options` goes to whoever does the work."""

    options: Options
    checkpoint: Place | None = option(
        None,
        "The checkpoint with the values of the variables of a GraphDef or a .meta file. Of two "
        "models, it is the first's.",
        "PREFIX|FOLDER",
    )
    output: Place | None = option(
        None, "Also write the result here. Its suffix picks the form, as at the command line."
    )
    save_difference: Place | None = option(
        None, "Write the input on which the models differ, which serves as a sample.", "FILE.npz"
    )
    plugins: Sequence[Path] = option(
        (), "Load the passes or Keras layers in this Python file.", "FILE.py", flag="plugin"
    )
    report: Place | None = option(None, "Also write the full report.", "FILE.json|FILE.html")
    server: str | None = option(
        None,
        "Do the work on this server. GRAPHWRIGHT_TOKEN, _TLS, _CA and _TIMEOUT apply.",
        "HOST:PORT",
    )
    sample_files: Sequence[Place] = ()


class OptionSpec(NamedTuple):
    """A field that was declared by `option`."""

    owner: type
    name: str
    type: Any
    default: Any
    help: str
    metavar: str | None
    key: str
    """In a batch's config. Unless it is a field of `Check`, this is also its Python keyword."""
    flag: str

    @property
    def path(self) -> str:
        """How messages name it."""
        return "check." * (self.owner is Check) + self.name


def _declared_in(owner: type) -> Iterator[OptionSpec]:
    types = get_type_hints(owner)
    for field in dataclasses.fields(owner):
        if described := dict(field.metadata):
            default = None if field.default is dataclasses.MISSING else field.default
            key = described["key"] = described["key"] or field.name
            described["flag"] = f"--{described['flag'] or key}".replace("_", "-")
            yield OptionSpec(owner, field.name, types[field.name], default, **described)


OPTIONS = {o.key: o for owner in (Options, Arguments, Check) for o in _declared_in(owner)}
_CHECK_KEYS = [key for key, o in OPTIONS.items() if o.owner is Check]


def keys_of(message: Any, *others: str, without: Iterable[str] = ()) -> tuple[str, ...]:
    """Those of the options that a message carries, and some others."""

    def names_in(described: Any) -> Iterator[str]:
        for field in described.fields:
            is_group = not hasattr(DEFAULT_OPTIONS, field.name)
            yield from names_in(field.message_type) if is_group else [field.name]

    names = set(names_in(message.DESCRIPTOR))
    keys = {key for key, o in OPTIONS.items() if o.owner is Options and o.name in names}
    return tuple(key for key in OPTIONS if key in keys.union(others).difference(without))


def flattened(keys: Iterable[str]) -> list[str]:
    """Flags and a batch's keys have the fields of a check among the rest."""
    return [one for key in keys for one in (_CHECK_KEYS if key == "check" else [key])]


REWRITE = keys_of(messages.RewriteOptions, "checkpoint", "output", "save_difference")
VERIFY = keys_of(messages.VerifyOptions, "checkpoint", "save_difference")
PROFILE = keys_of(messages.ProfileOptions, "checkpoint")
TUNE = keys_of(messages.TuneOptions, "checkpoint", "output")
INSPECT = keys_of(messages.Choice)
DIFF = keys_of(messages.Choice, without=["signatures"])
REDUCE = keys_of(
    messages.RewriteOptions, "seconds", "checkpoint", without=["verify", "warm_up", "explain"]
)
JOB = ("target", "verify", "check")
"""What an integration leaves to its caller."""


def resolve(values: Values, base: Options = DEFAULT_OPTIONS) -> Arguments:
    """Read the samples, and add what only the caller's machine knows."""
    fields: dict[type, dict[str, Any]] = {Options: {}, Check: {}, Arguments: {}}
    for key, value in values.items():
        fields[OPTIONS[key].owner][OPTIONS[key].name] = value
    check = replace(fields[Options].pop("check", base.check), **fields[Check])
    try:
        samples = listed(check.samples)
        check = replace(check, samples=read_samples(samples))
    except (TypeError, ValueError, AttributeError) as error:
        raise invalid_option(f"A sample in `check.samples` is not valid: {error}.") from None
    options = replace(
        base,
        **fields[Options],
        check=replace(check, keep_difference=bool(values.get("save_difference"))),
        client_cores=usable_cores(),
        # A timed process has oneDNN as the caller's own would.
        onednn=_SWITCHES.get(os.environ.get("TF_ENABLE_ONEDNN_OPTS", "").lower()),
    )
    return Arguments(options=options, sample_files=sample_paths(samples), **fields[Arguments])


def read_values(given: Mapping[str, Any]) -> dict[str, Any]:
    """From those of a Python call or a TOML table. None stands for the default."""
    return {key: _read(OPTIONS[key], value) for key, value in given.items() if value is not None}


class ValueType(NamedTuple):
    """How callers give the value of a field of some type."""

    annotation: Any
    wording: str
    read: Callable[[Any], Any]


def value_type(option: OptionSpec) -> ValueType:
    if get_origin(option.type) is not Literal:
        return _TYPES.get(option.type) or _optional(_TYPES[get_args(option.type)[0]])
    *some, last = choices = get_args(option.type)
    return ValueType(
        option.type, f"{', '.join(some)} or {last}", lambda v: choices[choices.index(v)]
    )


def name_list(names: Names) -> tuple[str, ...]:
    if isinstance(names, str):
        return tuple(filter(None, map(str.strip, names.split(","))))
    return tuple(_of(str, name) for name in names)


def _read(option: OptionSpec, value: Any) -> Any:
    kind = value_type(option)
    try:
        return kind.read(value)
    except (TypeError, ValueError, AttributeError, OverflowError):
        raise invalid_option(
            f"`{option.path}` must be {kind.wording}, not {value!r:.200}."
        ) from None


def _optional(kind: ValueType) -> ValueType:
    return kind._replace(annotation=kind.annotation | None)


def _of(kind: Any, value: Any) -> Any:
    if not isinstance(value, kind) or (kind is Real and isinstance(value, bool)):
        raise TypeError
    return value


def _integer(value: Any) -> int:
    if not -(2**63) <= (number := operator.index(_of(Real, value))) < 2**63:
        raise OverflowError
    return number


def _shapes(shapes: Any) -> Shapes:
    return {
        _of(str, name): tuple(None if size in (None, -1) else _integer(size) for size in shape)
        for name, shape in shapes.items()
    }


def _holds(values: Any) -> Holds:
    return {
        _of(str, name): json.dumps(np.asarray(value).tolist(), default=bytes.decode)
        for name, value in values.items()
    }


def _check(given: Any) -> Check:
    check: Check = _of(Check, given)
    values = read_values({key: getattr(check, OPTIONS[key].name) for key in _CHECK_KEYS})
    return replace(check, **{OPTIONS[key].name: v for key, v in values.items()})


_TYPES: dict[Any, ValueType] = {
    bool: ValueType(bool, "true or false", lambda value: bool(_of(bool | np.bool_, value))),
    int: ValueType(int, "a whole number", _integer),
    float: ValueType(float, "a number", lambda value: float(_of(Real, value))),
    str: ValueType(str, "text", lambda value: _of(str, value)),
    Sequence[str]: ValueType(Names, "a name or a list of names", name_list),
    Target: ValueType(str | None, "text", lambda value: Target.parse(_of(str, value))),
    Check: ValueType(Check | None, "a graphwright.Check", _check),
    Samples: ValueType(Samples, "samples", lambda samples: samples),
    Holds: ValueType(Holds, "values by the name of an input", _holds),
    Shapes: ValueType(Shapes, "lists of sizes by the name of an input", _shapes),
    Sequence[Shapes]: ValueType(
        Shapes | Sequence[Shapes],
        'a list such as [{"x": [1, 32]}], or in TOML [{x = [1, 32]}]',
        lambda value: tuple(map(_shapes, [value] if isinstance(value, Mapping) else value)),
    ),
    Place | None: ValueType(AnyPath | None, "a path or a URL", place_of),
    Sequence[Path]: ValueType(
        Sequence[AnyPath],
        "a list of paths",
        lambda value: tuple(map(Path, [value] if isinstance(value, str | os.PathLike) else value)),
    ),
}
