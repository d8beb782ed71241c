"""A folder of models, on disk or anywhere that fsspec reaches."""

from __future__ import annotations

import contextlib
import posixpath
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
from fsspec.implementations.local import LocalFileSystem

from graphwright._files import keras
from graphwright._files.checkpoints import prefix_of
from graphwright._files.disk import entries_under, open_files
from graphwright._files.gathering import SAVED_MODEL_FILES, read_model
from graphwright._files.vocabularies import vocabularies
from graphwright._files.writing import write_all
from graphwright._transport.wire import Files
from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.support import buffers
from graphwright_rewriters.support.buffers import Content

_MODEL_SUFFIX = re.compile(r"(\.(pb|pbtxt|binpb|txtpb|textproto|hlo)|[._]hlo\.txt)(\.gz)?$", re.I)
_TRANSFER_BYTES = 16 << 20


def _is_model_file(name: str) -> bool:
    is_keras = name.lower().endswith(keras.SUFFIXES) and not name.lower().endswith(".weights.h5")
    return is_keras or _MODEL_SUFFIX.search(name) is not None


class StoredModel(NamedTuple):
    name: str
    """Its path inside the store."""
    folder: str
    """The path inside the store that its files' names start from."""
    files: list[str]


class Store:
    def __init__(self, url: str) -> None:
        try:
            self.fs, root = fsspec.url_to_fs(url)
        except (ValueError, ImportError) as error:
            raise InvalidInputError(ErrorReason.FILE_ERROR, f"Cannot open {url}: {error}") from None
        self.is_local = isinstance(self.fs, LocalFileSystem)
        self.root: str = str(Path(root).resolve()) if self.is_local else root.rstrip("/")
        self.url = self.root if self.is_local else url.rstrip("/")

    def path(self, *names: str) -> str:
        return posixpath.join(self.root, *names)

    def holds(self, other: Store) -> bool:
        return type(self.fs) is type(other.fs) and f"{other.root}/".startswith(
            f"{self.root.rstrip('/')}/"
        )

    def read(self, name: str) -> bytes:
        with self.errors("read", name):
            return bytes(self.fs.cat_file(self.path(name)))

    def read_model(self, model: StoredModel) -> Files:
        if self.is_local and (model.folder == model.name or model.name.endswith(".meta")):
            return read_model(Path(self.path(model.name)))  # It names a link that is broken.

        def read_beside(name: str) -> bytes | None:
            place = posixpath.join(model.folder, name)
            return self.read(place) if self.fs.isfile(self.path(place)) else None

        places = {name: posixpath.join(model.folder, name) for name in model.files}
        if self.is_local:
            files = open_files({name: Path(self.path(place)) for name, place in places.items()})
        else:
            with buffers.Spool() as spool:
                files = {name: spool.add(self._download(place)) for name, place in places.items()}
        is_meta = model.name.endswith(".meta")
        return files | (vocabularies(files[model.files[0]], read_beside) if is_meta else {})

    def write(self, contents: dict[str, Content | Files]) -> None:
        """Write files and folders, each whole or not at all."""
        for name, content in contents.items():
            with self.errors("write", name):
                self.fs.makedirs(posixpath.dirname(self.path(name)), exist_ok=True)
                if not self.is_local:
                    self._upload(name, content)
        if self.is_local:
            write_all({Path(self.path(name)): content for name, content in contents.items()})

    def remove_drafts(self) -> None:
        """Remove what a killed run was in the middle of writing."""
        for draft in list(Path(self.root).rglob(".graphwright-*")) if self.is_local else ():
            shutil.rmtree(draft, ignore_errors=True)

    def _download(self, name: str) -> Iterator[bytes]:
        with self.errors("read", name), self.fs.open(self.path(name), "rb") as file:
            while piece := file.read(_TRANSFER_BYTES):
                yield piece

    def _upload(self, name: str, content: Content | Files) -> None:
        if not isinstance(content, Mapping):
            self._upload_file(self.path(name), content)
            return
        # An object store cannot rename a folder. Without its graph, a folder is no model yet.
        if self.fs.exists(self.path(name)):
            self.fs.rm(self.path(name), recursive=True)
        for file in sorted(content, key=lambda file: file in SAVED_MODEL_FILES):
            self._upload_file(self.path(name, file), content[file])

    def _upload_file(self, path: str, content: Content) -> None:
        if len(content) <= _TRANSFER_BYTES:
            self.fs.pipe_file(path, bytes(content))
            return
        try:
            with self.fs.open(path, "wb") as file:
                for chunk in buffers.chunks(content, _TRANSFER_BYTES):
                    file.write(chunk)
        except BaseException:
            with contextlib.suppress(OSError):  # Closing it has stored the part that was sent.
                self.fs.rm_file(path)
            raise

    def find_models(self) -> list[StoredModel]:
        with self.errors("read", ""):
            if not self.fs.isdir(self.root):
                raise NotADirectoryError(0, "It is not a folder")
            # The library's own listing does not follow links.
            paths = entries_under(Path(self.root)) if self.is_local else self.fs.find(self.root)
            names = sorted(posixpath.relpath(path, self.root) for path in paths)
        roots = {posixpath.dirname(n) for n in names if posixpath.basename(n) in SAVED_MODEL_FILES}
        if "" in roots:
            raise InvalidInputError(
                ErrorReason.INVALID_OPTION,
                f"{self.url} is one SavedModel. Use `graphwright rewrite`.",
            )
        metas = {name for name in names if name.endswith(".meta")}
        members: defaultdict[str, list[str]] = defaultdict(list)
        for name in names:
            parents = (str(parent) for parent in reversed(Path(name).parents))
            if root := next((parent for parent in parents if parent in roots), None):
                members[root].append(name)
            elif name in metas or _is_model_file(name):
                members[name].insert(0, name)
            elif (meta := f"{prefix_of(name)}.meta") in metas:
                members[meta].append(name)
        return [
            StoredModel(name, folder, [posixpath.relpath(file, folder or ".") for file in files])
            for name, files in sorted(members.items())
            for folder in [name if name in roots else posixpath.dirname(name)]
            if ".graphwright" not in name
        ]

    @contextlib.contextmanager
    def errors(self, action: str, name: str) -> Iterator[Any]:
        try:
            yield
        except OSError as error:
            message = (
                f"Cannot {action} {posixpath.join(self.url, name)}: {error.strerror or error!r}."
            )
            raise InvalidInputError(ErrorReason.FILE_ERROR, message) from None
