"""Finding a checkpoint's files from its prefix, its folder, or any one of them."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import PureWindowsPath

from google.protobuf import text_encoding

from graphwright._files import keras
from graphwright._files.disk import (
    display_name,
    file_errors,
    open_files,
    read_file,
    refuse_broken_link,
)
from graphwright._files.urls import Place
from graphwright_protos.errors import GraphwrightError, InvalidInputError, file_error
from graphwright_protos.v1.report_pb2 import Totals

CHECKPOINT_SUFFIX = r"(\.index|\.data-\d{5}-of-\d{5}|-\d{5}-of-\d{5})?"
"""What follows a checkpoint's prefix in the name of one of its files, in either format."""

_PART = re.compile(rf"(.*?){CHECKPOINT_SUFFIX}", re.DOTALL)
STATE_FILE = "checkpoint"
_LATEST = re.compile(r'^\s*model_checkpoint_path\s*:\s*"(.*)"', re.MULTILINE)
_VARIABLE_OPS = ("Variable", "VariableV2", "VarHandleOp")


def prefix_of(name: str) -> str:
    match = _PART.fullmatch(name)
    return match[1] if match else name


def files_with_prefix(prefix: Place) -> list[Place]:
    pattern = re.compile(re.escape(prefix.name) + CHECKPOINT_SUFFIX)
    with file_errors("read", prefix):
        names = sorted(file.name for file in prefix.parent.iterdir())
        found = [prefix.parent / name for name in names if pattern.fullmatch(name)]
        for file in found:
            refuse_broken_link(file)
        return [file for file in found if file.is_file()]


def checkpoint_of(graph: Place) -> list[Place]:
    """The files that go with a graph, if it is a `.meta` file."""
    if graph.suffix != ".meta":
        return []
    return files_with_prefix(graph.with_name(graph.name.removesuffix(".meta")))


def checkpoint_paths(path: Place | None) -> list[Place]:
    """The files of the checkpoint that a user names, if they name one."""
    if path is None:
        return []
    with file_errors("read", path):
        if path.name == STATE_FILE and path.is_file():
            path = path.parent
        if path.is_dir() and not (path.parent / f"{path.name}.index").exists():
            prefix = _latest_in(path)
        else:
            prefix = path.with_name(prefix_of(path.name.removesuffix(".meta")))
        if files := files_with_prefix(prefix):
            return files
        raise _not_found(f"There is no checkpoint {prefix}.", prefix.parent)


def unused_checkpoint(model: Place, totals: Totals) -> list[str]:
    """A warning, if a graph has variables and no values, and a checkpoint lies beside it."""
    if not any(op.name in _VARIABLE_OPS for op in totals.ops):
        return []
    with contextlib.suppress(GraphwrightError, OSError):
        is_bare = not model.name.startswith("saved_model.") and model.is_file()
        if not is_bare or checkpoint_of(model):
            return []
        folder = model.parent
        prefix = _recorded_in(folder) or next(reversed(_prefixes_in(folder)), None)
        if prefix and not keras.is_keras(open_files({model.name: model})):
            return [
                "The graph has variables, and a checkpoint lies beside it that was not used. To "
                f"freeze them, add `checkpoint={display_name(prefix)!r}`"
            ]
    return []


def _latest_in(folder: Place) -> Place:
    if prefix := _recorded_in(folder):
        return prefix
    prefixes = _prefixes_in(folder)
    if len(prefixes) != 1:
        problem = "several checkpoints, and does not say which is the latest"
        raise _not_found(f"{folder} has {problem if prefixes else 'no checkpoint'}.", folder)
    return prefixes[0]


def _recorded_in(folder: Place) -> Place | None:
    """The state file has the path at which it was trained, so only the name in that counts."""
    state = folder / STATE_FILE
    match = state.is_file() and _LATEST.search(read_file(state).decode("utf-8-sig", "replace"))
    if not match:
        return None
    with contextlib.suppress(ValueError):
        prefix = folder / PureWindowsPath(os.fsdecode(text_encoding.CUnescape(match[1]))).name
        if files_with_prefix(prefix):
            return prefix
    return None


def _prefixes_in(folder: Place) -> list[Place]:
    """Those of the checkpoints in a folder, with the highest step last."""
    names = [
        file.name.removesuffix(".index") for file in folder.iterdir() if file.suffix == ".index"
    ]
    return [folder / name for name in sorted(names, key=lambda name: (len(name), name))]


def _not_found(problem: str, folder: Place) -> InvalidInputError:
    prefixes = ", ".join(map(str, _prefixes_in(folder)[-3:]))
    advice = f"such as {prefixes}" if prefixes else "which is its .index file without that suffix"
    return file_error(f"{problem} Give `checkpoint` a prefix, {advice}.")
