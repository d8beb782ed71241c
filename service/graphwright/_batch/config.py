"""The file that sets options for some of a batch's models."""

from __future__ import annotations

import fnmatch
import functools
import tomllib
from pathlib import Path
from typing import Any

from graphwright._client.options import choice_of, rewrite_options
from graphwright._client.samples import sample_from_file
from graphwright._files.disk import read_file
from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import CheckOptions, ErrorReason, RewriteOptions

_SAMPLES_KEPT = 8
_LISTS = ("inputs", "outputs", "samples", "tags", "signatures")
_KEYS = ("pipeline", *_LISTS, "warm_up")


class Config:
    """A TOML table for each pattern of models. Where several match, later ones win key by key."""

    def __init__(self, path: Path | None, pipeline: str | None, verify: str) -> None:
        self._folder = path.parent if path else Path()
        self._pipeline = pipeline
        self._verify = verify
        # Models of one pattern come one after another, and share their samples.
        self._sample = functools.lru_cache(_SAMPLES_KEPT)(sample_from_file)
        self.tables: dict[str, Any] = _read(path) if path else {}

    def options_for(self, model: str) -> RewriteOptions:
        settings: dict[str, Any] = {"pipeline": self._pipeline} | {key: [] for key in _LISTS}
        for pattern, table in self.tables.items():
            settings |= table if matches(model, pattern) else {}
        files = settings["samples"]
        samples = [
            self._sample(self._folder / f) for f in ([files] if isinstance(files, str) else files)
        ]
        choice = choice_of(settings["tags"], settings["signatures"])
        return rewrite_options(
            settings["pipeline"],
            settings["inputs"],
            settings["outputs"],
            self._verify,
            CheckOptions(samples=samples),
            choice,
            warm_up=settings.get("warm_up", False),
        )


def matches(model: str, pattern: str) -> bool:
    """Whether a pattern matches a model's path, or a folder that it is in."""
    pattern = pattern.rstrip("/")
    return (
        model == pattern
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
        for key, value in table.items():
            if key not in _KEYS:
                raise invalid(
                    f"[{pattern}] has the unknown key {key!r}. The keys are {', '.join(_KEYS)}, "
                    "and a pattern with a dot or a slash goes in quotes"
                )
            is_list = key in _LISTS and isinstance(value, list)
            if key == "warm_up":
                if not isinstance(value, bool):
                    raise invalid(f"{key!r} in [{pattern}] must be true or false")
            elif not all(isinstance(item, str) for item in (value if is_list else [value])):
                raise invalid(f"{key!r} in [{pattern}] must be text")
    return tables
