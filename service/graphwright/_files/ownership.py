"""Which files are Graphwright's to replace: those that it wrote, and nobody has changed.

A name cannot tell that, so each file is recorded with a digest of its content.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from graphwright._files.disk import (
    display_name,
    entries_under,
    file_errors,
    modified_at,
    occurs_in,
    read_file,
    read_pieces,
)
from graphwright._files.urls import Place, Url, name_in
from graphwright._transport.wire import Files
from graphwright_protos.errors import InvalidInputError, file_error
from graphwright_rewriters.support import buffers
from graphwright_rewriters.support.phrases import quoted
from graphwright_rewriters.support.saved_files import GRAPH_FILES, belongs_to_graph

RECORD = ".graphwright-written.json"
COPIES = ".graphwright-copied.json"
"""The record of what a batch has carried over."""
RECEIPTS = ".graphwright-receipts"
"""Where a batch records its models until it ends."""

Written = frozenset[tuple[str, str]]
"""Names with their digests. While a file is being replaced, it has the old one and the new."""

_NO_FILE = "not a file"
_LONGEST_WRITE_SECONDS = 600
# The collection that names a frozen model's own init op, as the binary form holds it.
_FROZEN_MARK = re.compile(rb"\n\x13saved_model_main_op\x12.\n.\n.graphwright_init", re.DOTALL)


class Change(NamedTuple):
    """Files to write under a folder, which has been found to harm nobody's."""

    root: Place
    files: Files
    after: Written
    before: Written
    """Those of the files that are there now, and those that are to be removed."""

    @property
    def unchanged(self) -> set[str]:
        return {name for name, _ in self.before & self.after}

    @property
    def replaced(self) -> set[str]:
        return {name for name, _ in self.before - self.after if name in self.files}

    @property
    def removed(self) -> set[str]:
        return {name for name, _ in self.before if name not in self.files}


def plan_change(
    root: Place, files: Files, ours: Written, misfits: Collection[str] = (), named: str = ""
) -> Change:
    """Refuse to write over a file that is not ours, unless it already has the new content.

    Ours go unless they are written again. `misfits` must not stay beside the new files, and the
    file that the user has `named` is theirs to replace.
    """
    after = {name: digest_of(buffers.chunks(content)) for name, content in files.items()}
    before, theirs = set(), []
    for name in sorted({*files, *misfits, *(name for name, _ in ours)}):
        if (found := digest_at(root, name)) is None:
            continue
        if found == after.get(name) or (name, found) in ours or name == named:
            before.add((name, found))
        elif name in files or name in misfits:
            theirs.append(display_name(name))
    if theirs:
        raise not_ours(root, theirs)
    return Change(root, files, frozenset(after.items()), frozenset(before))


def not_ours(root: Place, names: list[str]) -> InvalidInputError:
    it = "it" if len(names) == 1 else "them"
    return file_error(
        f"Cannot write to {display_name(root)}: {quoted(names)} would be lost or would not fit "
        f"the result. This command did not write {it}, or someone has changed {it} since. Move "
        f"{it} away, or choose another output."
    )


def digest_of(pieces: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def digest_of_link(target: Path | str) -> str:
    return f"link to {display_name(target)}"


def digest_at(root: Place, name: str) -> str | None:
    """What is in the way of a file of this name, if anything is. No link is followed."""
    place = root / name
    if isinstance(place, Url):
        return digest_of(place.pieces()) if place.is_file() else None
    with file_errors("read", place):
        for folder in (Path(str(root), up) for up in PurePosixPath(name).parents[:-1]):
            if folder.is_symlink() or (folder.exists() and not folder.is_dir()):
                return _NO_FILE
        if place.is_symlink():
            return digest_of_link(place.readlink())
        if place.is_file():
            return digest_of(read_pieces(place))
        return _NO_FILE if place.exists() else None


def read_record(place: Place) -> Written:
    """A damaged record vouches for nothing."""
    with file_errors("read", place):
        if not place.is_file():
            return frozenset()
    try:
        files = json.loads(read_file(place))["files"]
        return frozenset((f["name"], str(f["sha256"])) for f in files if is_plain(f["name"]))
    except (ValueError, KeyError, TypeError, AttributeError):
        return frozenset()


def as_record(written: Written) -> bytes:
    files = [{"name": name, "sha256": digest} for name, digest in sorted(written)]
    return json.dumps({"format_version": 1, "files": files}, indent=1).encode()


def is_plain(name: str) -> bool:
    """Whether it is a path that stays inside its folder."""
    return not {"", ".", ".."} & set(name.split("/"))


def graph_files_in(folder: Place) -> list[str]:
    """The files of a SavedModel that would spoil another."""
    with file_errors("read", folder):
        found = entries_under(folder) if folder.is_dir() else []
    return [name for entry in found if belongs_to_graph(name := name_in(entry, folder))]


def written_in(folder: Place) -> Written:
    """What `rewrite` or `tune` wrote to a folder.

    Release 0.1.0 kept no record. A model that it froze is known by its graph, and is untouched if
    no part is newer than its last step: renaming the folder, or uploading the graph.
    """
    if recorded := read_record(folder / RECORD):
        return recorded
    graph = folder / GRAPH_FILES[0]
    if not graph.is_file() or not occurs_in(read_pieces(graph), _FROZEN_MARK):
        return frozenset()
    parts = [n for n in graph_files_in(folder) if n == graph.name or n.startswith("variables/")]
    finished = modified_at(graph)
    if isinstance(folder, Path):  # Adding a file to it also counts as a change of the folder.
        started = min(modified_at(folder / name) for name in parts)
        finished = min(folder.stat().st_ctime, started + _LONGEST_WRITE_SECONDS)
    return untouched_since(finished, folder, parts)


def untouched_since(time: float, root: Place, names: Iterable[str]) -> Written:
    found = (name for name in names if (root / name).is_file() and modified_at(root / name) <= time)
    digests = ((name, digest_at(root, name)) for name in found)
    return frozenset((n, digest) for n, digest in digests if digest and digest.isalnum())
