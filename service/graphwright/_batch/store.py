"""What a folder of models holds, on a disk or at a URL."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from graphwright._batch.manifest import NAME as MANIFEST
from graphwright._files import keras
from graphwright._files.checkpoints import prefix_of
from graphwright._files.disk import entries_under, file_errors, read_head
from graphwright._files.model_files import is_content
from graphwright._files.urls import Place, Url, name_in, place_of, with_home
from graphwright_protos.errors import InvalidInputError, invalid_option
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.support.saved_files import GRAPH_FILES

_MODEL_SUFFIX = re.compile(r"(\.(pb|pbtxt|binpb|txtpb|textproto|hlo)|[._]hlo\.txt)(\.gz)?$", re.I)
_TEXT_SUFFIXES = (".pbtxt", ".txtpb", ".textproto")
_HEAD_BYTES = 64 << 10
_COMMENT = re.compile(r"#.*")
_FIELD = re.compile(r"\s*\w+\s*[:{<\[]")
_MODEL_FIELD = re.compile(
    r"\b(node|library|graph_def|meta_info_def|meta_graphs|computations|hlo_module|hlo)\s*:?\s*[{<\[]"
)


class StoredModel(NamedTuple):
    name: str
    """Its path inside the store."""
    folder: str
    """The path inside the store that its files' names start from."""
    files: list[str]


class Inventory(NamedTuple):
    """Paths inside the store. What lies behind a link is there under the link's name too."""

    models: list[StoredModel]
    files: list[str]
    """Those that are part of no model."""
    empty_folders: list[str]
    links: dict[str, str]
    """Those that lead to another place in the store, and that place."""


def open_store(where: str) -> Place:
    return with_home(place_of(where)).resolve()


def take_inventory(root: Place) -> Inventory:
    entries, empty_folders, links = _listing(root)
    roots = {posixpath.dirname(n) for n in entries if posixpath.basename(n) in GRAPH_FILES}
    if "" in roots:
        message = f"{root} is one SavedModel. Use `graphwright rewrite`."
        raise invalid_option(message)

    def model_around(name: str) -> str | None:
        return next(
            (str(p) for p in reversed(PurePosixPath(name).parents) if str(p) in roots), None
        )

    members: defaultdict[str, list[str]] = defaultdict(list)
    files = []
    for name, entry in sorted(entries.items()):
        if folder := model_around(name):
            members[folder].append(name)
        elif name.endswith(".meta") or _is_model_file(entry):
            members[name].insert(0, name)
        elif (meta := f"{prefix_of(name)}.meta") in entries:
            members[meta].append(name)
        else:
            files.append(name)
    models = [
        StoredModel(name, folder, [file.removeprefix(f"{folder}/") for file in parts])
        for name, parts in sorted(members.items())
        for folder in [name if name in roots else posixpath.dirname(name)]
    ]
    # A checkpoint goes by the name of its `.meta`, so a link to one of its files is followed.
    parts = {part for name, parts in members.items() if name.endswith(".meta") for part in parts}
    return Inventory(
        models,
        files,
        [name for name in empty_folders if not model_around(name)],
        {name: to for name, to in links.items() if not model_around(name) and name not in parts},
    )


def _listing(root: Place) -> tuple[dict[str, Place], list[str], dict[str, str]]:
    """The files, the empty folders and the links."""
    with file_errors("read", root):
        if not root.is_dir():
            problem = "it is not a folder" if root.exists() else "there is no such folder"
            raise InvalidInputError(ErrorReason.FILE_ERROR, f"Cannot read {root}: {problem}.")
        found = root.descendants() if isinstance(root, Url) else entries_under(root)
        files = {name_in(entry, root): entry for entry in found if not entry.is_dir()}
        links: dict[str, str] = {}
        if isinstance(root, Url):
            names = [name_in(entry, root) for entry in found]
            full = {str(folder) for name in names for folder in PurePosixPath(name).parents}
            empty = sorted(set(names) - full - files.keys())
        else:
            empty, links = _empty_folders_and_links(root)
    return (
        {name: entry for name, entry in files.items() if _is_content(name)},
        list(filter(_is_content, empty)),
        {name: target for name, target in links.items() if _is_content(name)},
    )


def _empty_folders_and_links(root: Path) -> tuple[list[str], dict[str, str]]:
    empty, links = [], {}
    for folder, folders, files in os.walk(root):
        if not folders and not files:
            empty.append(name_in(Path(folder), root))
        for path in (Path(folder, name) for name in (*folders, *files)):
            if path.is_symlink() and path.exists() and path.resolve().is_relative_to(root):
                links[name_in(path, root)] = name_in(path.resolve(), root)
    return sorted(empty), links


def _is_content(name: str) -> bool:
    return name != MANIFEST and is_content(name)


def _is_model_file(file: Place) -> bool:
    name = file.name.lower()
    if name.endswith(_TEXT_SUFFIXES):
        with contextlib.suppress(InvalidInputError):  # It then fails as a model, by name.
            return not _holds_settings(file)
    is_keras = name.endswith(keras.SUFFIXES) and not name.endswith(".weights.h5")
    return is_keras or _MODEL_SUFFIX.search(name) is not None


def _holds_settings(file: Place) -> bool:
    """Label maps and servers' settings are text protos too, with other fields than a model's."""
    text = _COMMENT.sub("", read_head(file, _HEAD_BYTES).decode("utf-8-sig", "replace"))
    is_proto = file.name == "config.pbtxt" or _FIELD.match(text)
    return bool(is_proto) and not _MODEL_FIELD.search(text)
