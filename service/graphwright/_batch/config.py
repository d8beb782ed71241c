"""The options of each model of a batch: the command's, and then those of its config file."""

from __future__ import annotations

import fnmatch
import functools
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from graphwright._client.options import MOST_MIB, OPTIONS, flattened, keys_of, read_values, resolve
from graphwright._client.samples import read_samples, sample_paths
from graphwright._client.spelling import respell
from graphwright._files.disk import read_file
from graphwright._files.urls import Place
from graphwright_protos.errors import GraphwrightError, invalid_option
from graphwright_protos.v1.rewriter_pb2 import Form, RewriteOptions, TuneOptions
from graphwright_rewriters.options import MIB, Options

OPTION_KEYS = flattened(keys_of(RewriteOptions, *keys_of(TuneOptions)))
_OWN_KEYS = {"checkpoint": str, "tflite": bool, "tune": bool, "profile": bool}
_SAMPLES_KEPT = 8


class ModelOptions(NamedTuple):
    """What to do with one model."""

    options: Options
    tune: bool
    profile: bool
    """Whether to time the result beside the model. Tuning does that by itself."""
    checkpoint: str | None
    """Its path from the folder that the model is in."""

    @property
    def budget(self) -> tuple[float, int]:
        """The check's seconds and bytes."""
        return self.options.check.max_seconds or 0, self.options.check.max_memory_bytes or 0


class _SampleFiles(NamedTuple):
    names: tuple[str, ...]
    folder: Path | None


class Config:
    """A TOML table for each pattern of models. Where several match, later ones win key by key."""

    def __init__(self, path: Path | None, defaults: Mapping[str, Any]) -> None:
        """The defaults are those of the command, under the same keys."""
        self._defaults = {**defaults, "samples": _SampleFiles(defaults.get("samples", ()), None)}
        # Models of one pattern come one after another, and share their samples.
        self._samples = functools.lru_cache(_SAMPLES_KEPT)(read_samples)
        self.tables = _read(path) if path else {}
        self._all = self._defaults, *self.tables.values()
        _check_together(self._defaults)

    @property
    def is_timed(self) -> bool:
        return any(table.get("tune") or table.get("profile") for table in self._all)

    @property
    def sample_paths(self) -> list[Place]:
        listed = (table["samples"] for table in self._all if "samples" in table)
        return [path for files in listed for path in sample_paths(*files)]

    def settings_for(self, model: str) -> dict[str, Any]:
        settings = dict(self._defaults)
        for pattern, table in self.tables.items():
            if matches(model, pattern):
                settings |= ({"tune": False} if "pipeline" in table else {}) | table
        return settings

    def options_for(self, model: str) -> ModelOptions:
        values = self.settings_for(model)
        checkpoint, tflite, tune, profile = map(values.pop, _OWN_KEYS)
        values["samples"] = self._samples(*values["samples"])
        base = Options(form=Form.FORM_TFLITE if tflite else Form.FORM_UNSPECIFIED)
        return ModelOptions(resolve(values, base).options, tune, profile and not tune, checkpoint)


def matches(model: str, pattern: str) -> bool:
    """Whether a pattern matches a model's path, or a folder that it is in."""
    pattern = pattern.rstrip("/")
    return (
        f"{model}/".startswith(f"{pattern}/")
        or fnmatch.fnmatchcase(model, pattern)
        or fnmatch.fnmatchcase(model, f"{pattern}/*")
    )


def _read(path: Path) -> dict[str, dict[str, Any]]:
    try:
        tables = tomllib.loads(read_file(path).decode("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise invalid_option(f"{path}: not valid TOML in UTF-8: {error}.") from None
    for pattern, table in tables.items():
        if not isinstance(table, dict):
            raise invalid_option(
                f'{path}: {pattern!r} must be under a pattern of models, such as ["*"].'
            )
        try:
            tables[pattern] = {key: _value(key, table[key], path.parent) for key in table}
            _check_together(tables[pattern])
        except GraphwrightError as error:
            problem = respell(error.message, lambda option, _: repr(option.key))
            raise invalid_option(f"{path}: in [{pattern}]: {problem}") from None
    return tables


def _value(key: str, value: Any, folder: Path) -> Any:
    if key in _OWN_KEYS:
        if not isinstance(value, _OWN_KEYS[key]):
            raise invalid_option(
                f"{key!r} must be {'text' if _OWN_KEYS[key] is str else 'true or false'}."
            )
        return value
    if key not in OPTION_KEYS:
        raise invalid_option(
            f"unknown key {key!r}. The keys are {', '.join([*OPTION_KEYS, *_OWN_KEYS])}, and a "
            "pattern with a dot or a slash goes in quotes."
        )
    if key == "samples":
        names = tuple(value) if isinstance(value, list) else (value,)
        if not all(isinstance(name, str) for name in names):
            raise invalid_option(f"{key!r} must be text.")
        return _SampleFiles(names, folder)
    if OPTIONS[key].metavar == MIB:
        if type(value) is not int or not 0 < value <= MOST_MIB:
            raise invalid_option(f"{key!r} must be a whole number of MiB, such as 8192.")
        value <<= 20
    return read_values({key: value})[key]


def _check_together(table: Mapping[str, Any]) -> None:
    """A value that is out of range stops the batch before it starts."""
    if table.get("tune") and ("pipeline" in table or table.get("warm_up")):
        raise invalid_option("Tuning takes neither `pipeline` nor `warm_up`.")
    resolve({key: value for key, value in table.items() if key not in (*_OWN_KEYS, "samples")})
