"""The names of a model's files."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import PurePosixPath

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.support.buffers import Content

Files = Mapping[str, Content]
"""A model's files, by name."""

MAIN_FILES = ("saved_model.pb", "saved_model.pbtxt")
CHECKPOINT_SUFFIX = re.compile(r"\.index|\.data-\d{5}-of-\d{5}|-\d{5}-of-\d{5}|")
"""What follows a checkpoint's prefix in the name of one of its files, in either format."""

# Where a request puts a checkpoint that is not named after its graph.
_CHECKPOINT_FOLDER = "checkpoint/"
_CHECKPOINT_FILE = re.compile(rf"{_CHECKPOINT_FOLDER}(.+?)({CHECKPOINT_SUFFIX.pattern})", re.DOTALL)


def main_file(files: Files) -> str:
    """Of several files, the one that holds the graph."""
    for name in files:
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or str(path) != name or "\0" in name:
            raise InvalidInputError(
                ErrorReason.MALFORMED_MODEL,
                f"The file name {name!r} is not a plain path inside the model's folder.",
            )
    found = [name for name in MAIN_FILES if name in files][:1]
    if not found and has_given_checkpoint(files):
        found = [name for name in files if not name.startswith((_CHECKPOINT_FOLDER, "assets/"))]
    found = found or [name for name in files if name.endswith(".meta")]
    if len(found) != 1:
        raise InvalidInputError(
            ErrorReason.UNSUPPORTED_FORMAT,
            f"The model has {len(files)} files, but no saved_model.pb and no one .meta file.",
        )
    return found[0]


def has_given_checkpoint(files: Files) -> bool:
    return any(name.startswith(_CHECKPOINT_FOLDER) for name in files)


def given_checkpoint(files: Files) -> tuple[str, Files]:
    """The prefix of the checkpoint that came beside a graph, and its files by suffix."""
    parts = [match for name in files if (match := _CHECKPOINT_FILE.fullmatch(name))]
    if len({part[1] for part in parts}) != 1:
        raise InvalidInputError(
            ErrorReason.MALFORMED_MODEL, f"{_CHECKPOINT_FOLDER} must hold one checkpoint's files."
        )
    return parts[0][1], {part[2]: files[part[0]] for part in parts}


def assets_among(files: Files) -> Files:
    return {name: content for name, content in files.items() if name.startswith("assets/")}


def size_of(files: Files) -> int:
    return sum(map(len, files.values()))
