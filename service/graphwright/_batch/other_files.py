"""Carrying over what is no model, so that the output can be served as the input was."""

from __future__ import annotations

import functools
import posixpath
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from graphwright._batch import manifest
from graphwright._batch.base_paths import MAX_BYTES, BasePaths
from graphwright._batch.placement import SUFFIXES, destination
from graphwright._batch.store import Inventory
from graphwright._batch.threads import in_threads
from graphwright._files.atomic import write_all, write_link, write_pieces
from graphwright._files.checkpoints import STATE_FILE, checkpoint_paths
from graphwright._files.disk import (
    display_name,
    file_errors,
    is_link,
    read_file,
    read_pieces,
    size_of,
)
from graphwright._files.ownership import (
    COPIES,
    as_record,
    digest_at,
    digest_of,
    digest_of_link,
    not_ours,
    read_record,
)
from graphwright._files.permissions import Access
from graphwright._files.urls import Pieces, Place, Url
from graphwright_protos.errors import InvalidInputError

_EDITED = "Its copy in the output has been changed, and stays as it is."


class Carried(NamedTuple):
    name: str
    status: Literal["copied", "linked", "left", "failed"]
    remark: str = ""


def carry_over(source: Place, target: Place, plan: Inventory) -> Iterator[Carried]:
    """This comes after the models, so that no config or link names one that is not there yet."""
    if not (plan.files or plan.empty_folders or plan.links):
        return  # Reading a large manifest takes seconds.
    carrier = _Carrier(source, target, plan)
    try:
        yield from in_threads(functools.partial(carrier.carry, carrier.copy), plan.files)
        yield from (carrier.carry(carrier.make_folder, name) for name in plan.empty_folders)
        yield from (carrier.carry(carrier.link, name) for name in plan.links)
    finally:
        carrier.write_record()


class _Carrier:
    def __init__(self, source: Place, target: Place, plan: Inventory) -> None:
        self._source, self._target, self._links = source, target, plan.links
        self._base_paths = BasePaths(source, target, [model.name for model in plan.models])
        self._earlier = read_record(target / COPIES)
        self._digests = dict(self._earlier)
        self._ours = set(self._earlier)
        self._results: set[str] = set()
        for entry in manifest.entries(target):
            self._results.update(entry.outputs)
            self._ours |= manifest.written_of(entry)
        self._results -= plan.links.keys()  # Earlier runs followed them.

    def carry(self, how: Callable[[str, Place], Carried], name: str) -> Carried:
        if name in self._results:
            return Carried(name, "left", "A model's result has its name.")
        try:
            with file_errors("write", self._target / name):
                return how(name, destination(self._source, self._target, name))
        except InvalidInputError as error:
            return Carried(name, "failed", str(error))

    def copy(self, name: str, copy: Place) -> Carried:
        file = self._source / name
        if isinstance(file, Path) and not file.is_file():
            problem = (
                "It is a link that leads to nothing." if is_link(file) else "It is not a file."
            )
            return Carried(name, "left", problem)
        pieces: Pieces = functools.partial(read_pieces, file)
        remark, found = "", digest_at(self._target, name)
        if size_of(file) <= MAX_BYTES:
            content, remark = self._base_paths.redirect(original := read_file(file))
            pieces = functools.partial(iter, [content])
            if found == digest_of([original]):  # Replacing a config's plain copy loses nothing.
                self._ours.add((name, found))
        digest = digest_of(pieces())
        if found != digest:
            if not self._may_replace(name, found, digest):
                return Carried(name, "left", _EDITED)
            write_pieces(copy, pieces, Access(folder=self._source), name)
        self._digests[name] = digest
        return Carried(name, "copied", remark or _on_checkpoint(file, copy))

    def make_folder(self, name: str, folder: Place) -> Carried:
        """Triton takes an empty folder for the version of an ensemble."""
        if isinstance(folder, Url):
            folder.make_empty_folder()
        else:
            folder.mkdir(parents=True, exist_ok=True)
        return Carried(name, "copied")

    def link(self, name: str, link: Place) -> Carried:
        to = self._target / self._links[name]
        ends = [suffix for suffix in SUFFIXES if Path(f"{to}{suffix}").exists()]
        for suffix in ends:
            relative = posixpath.relpath(f"{to}{suffix}", str(link.parent))
            found, digest = digest_at(self._target, name + suffix), digest_of_link(relative)
            if found != digest:
                if not self._may_replace(name + suffix, found, digest):
                    return Carried(name, "left", _EDITED)
                write_link(Path(f"{link}{suffix}"), relative)
            self._digests[name + suffix] = digest
        return Carried(name, "linked") if ends else Carried(name, "left", f"There is no {to}.")

    def write_record(self) -> None:
        if (written := frozenset(self._digests.items())) != self._earlier:
            write_all({self._target / COPIES: as_record(written)})

    def _may_replace(self, name: str, found: str | None, new: str) -> bool:
        """Someone's edit of a copy stands, and is an error only once the original changes too."""
        if found is None or (name, found) in self._ours:
            return True
        if (name, new) in self._earlier:
            return False
        raise not_ours(self._target, [display_name(name)])


def _on_checkpoint(file: Place, copy: Place) -> str:
    if file.name == STATE_FILE and _names_checkpoint(file) and not _names_checkpoint(copy):
        return "The checkpoint that it names is not in the output. Freezing puts it in its .meta."
    return ""


def _names_checkpoint(state: Place) -> bool:
    try:
        return bool(checkpoint_paths(state))
    except InvalidInputError:
        return False
