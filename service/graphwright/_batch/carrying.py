"""Carrying over what is no model, so that the output can be served as the input was."""

from __future__ import annotations

import functools
import itertools
import posixpath
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from graphwright._batch import manifest
from graphwright._batch.placing import SUFFIXES, destination
from graphwright._batch.store import Inventory
from graphwright._batch.threads import in_threads
from graphwright._files.checkpoints import STATE_FILE, checkpoint_paths
from graphwright._files.disk import file_errors, is_link, read_head, read_pieces, size_of
from graphwright._files.publishing import write_link, write_pieces
from graphwright._files.urls import Place, Url
from graphwright_protos.errors import InvalidInputError

_CONFIG_SUFFIXES = (".config", ".conf", ".cfg", ".pbtxt", ".txt")
_CONFIG_BYTES = 1 << 20


class Carried(NamedTuple):
    name: str
    status: Literal["copied", "linked", "left", "failed"]
    remark: str = ""


def carry_over(source: Place, target: Place, plan: Inventory) -> Iterator[Carried]:
    """This comes after the models, so that no config or link names one that is not there yet."""
    results = {name for entry in manifest.entries(target) for name in entry.outputs}

    def guarded(carry: Callable[[Place], Carried], name: str) -> Carried:
        if name in results:
            return Carried(name, "left", "A model's result has its name.")
        try:
            with file_errors("write", target / name):
                return carry(destination(source, target, name))
        except InvalidInputError as error:
            return Carried(name, "failed", str(error))

    def copy(name: str) -> Carried:
        return guarded(functools.partial(_copy, source, name), name)

    yield from in_threads(copy, plan.files)
    for name in plan.empty_folders:
        yield guarded(functools.partial(_make_folder, name), name)
    results -= plan.links.keys()  # Earlier runs followed them.
    for name, to in plan.links.items():
        yield guarded(functools.partial(_link, target / to, name), name)


def _copy(source: Place, name: str, copy: Place) -> Carried:
    file = source / name
    if isinstance(file, Path) and not file.is_file():
        problem = "It is a link that leads to nothing." if is_link(file) else "It is not a file."
        return Carried(name, "left", problem)
    if not _is_same(file, copy):
        write_pieces(copy, read_pieces(file))
        if isinstance(file, Path) and isinstance(copy, Path):
            shutil.copymode(file, copy)
    return Carried(name, "copied", _on_base_paths(source, file) or _on_checkpoint(file, copy))


def _is_same(file: Place, copy: Place) -> bool:
    if not copy.is_file() or size_of(file) != size_of(copy):
        return False
    return all(a == b for a, b in itertools.zip_longest(read_pieces(file), read_pieces(copy)))


def _on_base_paths(source: Place, file: Place) -> str:
    """TensorFlow Serving's config has each model's whole path."""
    if file.name.endswith(_CONFIG_SUFFIXES):
        text = read_head(file, _CONFIG_BYTES).decode(errors="replace")
        if re.search(rf"""base_path\s*:\s*["']{re.escape(str(source))}[/"']""", text):
            return (
                f"Its base_path still leads to the originals in {source}. Change that in the copy, "
                "and then --exclude the file."
            )
    return ""


def _on_checkpoint(file: Place, copy: Place) -> str:
    if file.name == STATE_FILE and _names_checkpoint(file) and not _names_checkpoint(copy):
        return "The checkpoint that it names is not in the output. Freezing puts it in its .meta."
    return ""


def _names_checkpoint(state: Place) -> bool:
    try:
        return bool(checkpoint_paths(state))
    except InvalidInputError:
        return False


def _make_folder(name: str, folder: Place) -> Carried:
    """Triton takes an empty folder for the version of an ensemble."""
    if isinstance(folder, Url):
        folder.make_empty_folder()
    else:
        folder.mkdir(parents=True, exist_ok=True)
    return Carried(name, "copied")


def _link(to: Place, name: str, link: Place) -> Carried:
    ends = [suffix for suffix in SUFFIXES if Path(f"{to}{suffix}").exists()]
    for suffix in ends:
        relative = posixpath.relpath(f"{to}{suffix}", str(link.parent))
        write_link(Path(f"{link}{suffix}"), relative)
    return Carried(name, "linked") if ends else Carried(name, "left", f"There is no {to}.")
