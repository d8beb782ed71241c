"""The file that sets options for some of a batch's models."""

from __future__ import annotations

import fnmatch
import functools
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from graphwright._client.options import (
    Check,
    aim_of,
    check_options,
    choice_of,
    input_shapes,
    profile_options,
    rewrite_options,
    timing_options,
)
from graphwright._client.samples import read_samples, sample_paths
from graphwright._files.disk import read_file
from graphwright._files.urls import Place
from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import (
    ErrorReason,
    Form,
    ProfileOptions,
    RewriteOptions,
    TuneOptions,
)

_SAMPLES_KEPT = 8
_MOST_MIB = 2**30
_LISTS = ("inputs", "outputs", "samples", "tags", "signatures")
_FLAGS = ("warm_up", "tflite", "tune", "profile")
_SHARES = ("max_error", "min_agreement", "rtol", "atol")
_BUDGETS = ("verify_seconds", "verify_memory")
_TABLES = ("shape", "hold")
_TIMING = ("aim", "seconds", "shapes")
_KEYS = ("pipeline", "checkpoint", *_LISTS, *_FLAGS, *_SHARES, *_BUDGETS, *_TABLES, *_TIMING)


class Order(NamedTuple):
    """What to do with one model."""

    work: RewriteOptions | TuneOptions
    profile: ProfileOptions | None = None
    """How to time the result beside the model. Tuning does that by itself."""
    checkpoint: str | None = None
    """Its path from the folder that the model is in."""

    @property
    def budget(self) -> tuple[float, int]:
        """The check's seconds and bytes."""
        check = self.work.measure.check if isinstance(self.work, TuneOptions) else self.work.check
        return check.max_seconds, check.max_memory_bytes


class Config:
    """A TOML table for each pattern of models. Where several match, later ones win key by key."""

    def __init__(self, path: Path | None, defaults: Mapping[str, Any], verify: str) -> None:
        """The defaults are those of the command, under the same keys."""
        self._folder = path.parent if path else Path()
        self._defaults = defaults
        self._verify = verify
        # Models of one pattern come one after another, and share their samples.
        self._samples = functools.lru_cache(_SAMPLES_KEPT)(read_samples)
        self.tables: dict[str, Any] = _read(path) if path else {}

    @property
    def is_timed(self) -> bool:
        return any(
            t.get("tune") or t.get("profile") for t in (self._defaults, *self.tables.values())
        )

    @property
    def sample_paths(self) -> list[Place]:
        listed = (table.get("samples", []) for table in self.tables.values())
        return [path for files in listed for path in sample_paths(_several(files), self._folder)]

    def settings_for(self, model: str) -> dict[str, Any]:
        settings: dict[str, Any] = {key: [] for key in (*_LISTS, *_FLAGS, "shapes")}
        settings |= self._defaults
        for pattern, table in self.tables.items():
            if matches(model, pattern):
                settings |= ({"tune": False} if "pipeline" in table else {}) | table
        return settings

    def order_for(self, model: str) -> Order:
        settings = self.settings_for(model)
        samples = self._samples(_several(settings["samples"]), self._folder)
        choice = choice_of(settings["tags"], settings["signatures"])
        names = settings["inputs"], settings["outputs"]
        check = check_options(_check_of(settings))
        check.samples.extend(samples)
        form = Form.FORM_TFLITE if settings["tflite"] else Form.FORM_UNSPECIFIED
        timing = timing_options(input_shapes(settings["shapes"]), settings["seconds"])
        measure = profile_options(*names, check, choice, timing)
        if settings["tune"]:
            tuning = TuneOptions(measure=measure, form=form, aim=aim_of(settings["aim"]))
            return Order(tuning, None, settings.get("checkpoint"))
        options = rewrite_options(
            settings["pipeline"],
            *names,
            self._verify,
            check,
            choice,
            warm_up=bool(settings["warm_up"]),
        )
        options.form = form
        return Order(options, measure if settings["profile"] else None, settings.get("checkpoint"))


def _several(value: str | list[str]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value)


def _check_of(settings: Mapping[str, Any]) -> Check:
    shares: dict[str, Any] = {key: settings.get(key) for key in _SHARES}
    return Check(
        shapes=settings.get("shape", {}),
        hold=settings.get("hold", {}),
        max_seconds=settings.get("verify_seconds"),
        max_memory_bytes=int(settings.get("verify_memory") or 0) << 20,
        **shares,
    )


def matches(model: str, pattern: str) -> bool:
    """Whether a pattern matches a model's path, or a folder that it is in."""
    pattern = pattern.rstrip("/")
    return (
        f"{model}/".startswith(f"{pattern}/")
        or fnmatch.fnmatchcase(model, pattern)
        or fnmatch.fnmatchcase(model, f"{pattern}/*")
    )


def _read(path: Path) -> dict[str, Any]:
    def invalid(problem: str) -> InvalidInputError:
        return InvalidInputError(ErrorReason.INVALID_OPTION, f"{path}: {problem}.")

    try:
        tables = tomllib.loads(read_file(path).decode("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise invalid(f"not valid TOML in UTF-8: {error}") from None
    for pattern, table in tables.items():
        if not isinstance(table, dict):
            raise invalid(f'{pattern!r} must be under a pattern of models, such as ["*"]')
        if table.get("tune") and ("pipeline" in table or table.get("warm_up")):
            raise invalid(f"[{pattern}] has `tune`, which takes neither `pipeline` nor `warm_up`")
        for key, value in table.items():
            if key not in _KEYS:
                raise invalid(
                    f"[{pattern}] has the unknown key {key!r}. The keys are {', '.join(_KEYS)}, "
                    "and a pattern with a dot or a slash goes in quotes"
                )
            is_list = key in _LISTS and isinstance(value, list)
            if key in (*_TIMING, *_BUDGETS, *_TABLES):
                try:
                    _check_value(key, value)
                except InvalidInputError as error:
                    raise invalid(f"in [{pattern}]: {error.message.rstrip('.')}") from None
            elif key in _SHARES:
                if isinstance(value, bool) or not isinstance(value, int | float):
                    raise invalid(f"{key!r} in [{pattern}] must be a number, such as 0.02")
            elif key in _FLAGS:
                if not isinstance(value, bool):
                    raise invalid(f"{key!r} in [{pattern}] must be true or false")
            elif not all(isinstance(item, str) for item in (value if is_list else [value])):
                raise invalid(f"{key!r} in [{pattern}] must be text")
    return tables


def _check_value(key: str, value: Any) -> None:
    if key == "aim":
        aim_of(str(value))
    elif key == "shapes":
        input_shapes(value)
    elif key == "verify_memory":
        if type(value) is not int or not 0 < value <= _MOST_MIB:
            message = f"{key!r} must be a whole number of MiB, such as 8192."
            raise InvalidInputError(ErrorReason.INVALID_OPTION, message)
    elif key in _TABLES:
        check_options(_check_of({key: value}))
    else:
        timing_options((), value)
