"""Files and folders that fsspec reaches, with as much of `Path`'s interface as models need.

fsspec's `rm`, `mv`, `cp`, `get` and `cat` take a name with `[`, `*` or `?` for a pattern. Only
calls that take it as it is are made here.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from graphwright._files import gcs
from graphwright._files.store_errors import is_damaged, is_denied, lacks_bucket, store_errors
from graphwright_protos.errors import file_error

PIECE_BYTES = 16 << 20

Pieces = Callable[[], Iterable[bytes]]
"""Gives a file's content, as often as it is called."""

_URL = re.compile(r"([a-z][\w+.-]*::)*(?P<scheme>[a-z][\w+.-]+)://")
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
# These have no folders, and asking for one would make the bucket.
_BUCKET_SCHEMES = (*_EXTRAS, "abfs", "az")
_VERSION = "?versionId="
_HADOOP_MARKER = "_$folder$"
_PASSWORD = re.compile(r"(://[^/:@]*):[^/]*@")


@dataclass(frozen=True, order=True)
class Url:
    _shown: str = field(compare=False)
    """For messages, without the password or the signature that a URL may hold."""
    _store: str
    _path: str
    _fs: Any = field(compare=False, repr=False)
    _has_buckets: bool = field(compare=False)
    _listed: dict[str, Any] | None = field(default=None, compare=False)
    """What a listing has just said of it, which spares a request."""

    def __str__(self) -> str:
        return self._shown

    def __truediv__(self, name: str) -> Url:
        if not name:
            return self
        return replace(
            self, _shown=f"{self._shown}/{name}", _path=f"{self._path}/{name}", _listed=None
        )

    @property
    def parent(self) -> Url:
        shown, path = (text.rpartition("/")[0] for text in (self._shown, self._path))
        return replace(self, _shown=shown, _path=path, _listed=None)

    @property
    def name(self) -> str:
        return self._shown.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def with_name(self, name: str) -> Url:
        return self.parent / name

    def resolve(self) -> Url:
        return self

    def exists(self) -> bool:
        return self._info() is not None

    def is_dir(self) -> bool:
        return (self._info() or {}).get("type") == "directory"

    def is_file(self) -> bool:
        return (self._info() or {}).get("type") == "file"

    def size(self) -> int:
        return (self._info() or {}).get("size") or 0

    def modified(self) -> float:
        with store_errors("look up", self):
            return float(self._fs.modified(self._key()).timestamp())

    def iterdir(self) -> list[Url]:
        with store_errors("list", self), contextlib.suppress(FileNotFoundError):
            return list(self._named(self._fs.ls(self._path, detail=True)))
        return []

    def descendants(self) -> list[Url]:
        """The files at any depth, and the folders that have a marker."""
        with store_errors("list", self):
            return list(self._named(self._objects()))

    def pieces(self) -> Iterator[bytes]:
        with store_errors("read", self), self._fs.open(self._key(), "rb") as file:
            while piece := file.read(PIECE_BYTES):
                yield piece

    def head(self, size: int) -> bytes:
        with store_errors("read", self):
            return bytes(self._fs.cat_file(self._key(), start=0, end=size)) if self.size() else b""

    def write(self, pieces: Pieces) -> None:
        """Until all has arrived, any earlier object stays as it was."""
        with store_errors("write", self):
            if not self._has_buckets:
                self._fs.makedirs(self.parent._path, exist_ok=True)
            options = gcs.upload_options(pieces()) if gcs.is_gcs(self._fs) else {}
            try:
                self._send(iter(pieces()), options)
            except Exception as error:
                if is_damaged(error):
                    self.unlink()
                raise

    def make_empty_folder(self) -> None:
        with store_errors("write", self):
            if self._has_buckets:
                self._fs.pipe_file(f"{self._key()}/", b"")
            else:
                self._fs.makedirs(self._path, exist_ok=True)

    def unlink(self) -> None:
        with store_errors("remove", self), contextlib.suppress(FileNotFoundError):
            self._fs.rm_file(self._key())

    def _send(self, pieces: Iterator[bytes], options: dict[str, Any]) -> None:
        first, second = next(pieces, b""), next(pieces, None)
        if second is None:
            self._fs.pipe_file(self._key(), first, **options)
            return
        # Closing it would otherwise store the part that was sent before an error.
        file = self._fs.open(self._key(), "wb", autocommit=False, **options)
        try:
            with file:
                for piece in itertools.chain((first, second), pieces):
                    file.write(piece)
            file.commit()
        except BaseException:
            with contextlib.suppress(Exception):
                file.discard()
            raise

    def _key(self) -> str:
        if self._has_buckets and _VERSION in self._path:
            raise ValueError(
                f"s3fs would take `{_VERSION}` for a version of another object. Rename it"
            )
        return self._path

    def _info(self) -> dict[str, Any] | None:
        if self._listed:
            return self._listed
        with store_errors("look up", self):
            try:
                info: dict[str, Any] | None = self._fs.info(self._path)
            except FileNotFoundError as error:
                if lacks_bucket(error):
                    raise
                if self._has_buckets and gcs.is_gcs(self._fs):
                    gcs.require_bucket(self._fs, self._path.partition("/")[0])
                return None
            except OSError as error:
                # This is also what a missing object gives, to credentials for one prefix.
                if not (self._has_buckets and is_denied(error)):
                    raise
                info = None
            may_be_marker = not info or (info["type"] == "file" and not info["size"])
            is_folder = self._has_buckets and may_be_marker and self._objects()
            return {"type": "directory"} if is_folder else info

    def _objects(self) -> list[dict[str, Any]]:
        if self._has_buckets and "/" in self._path:
            # Given a folder that is empty, `find` goes on to ask for an object of that name.
            folder, _, name = self._path.rpartition("/")
            return list(self._fs.find(folder, prefix=f"{name}/", detail=True).values())
        self._fs.invalidate_cache()
        return list(self._fs.find(self._path, detail=True).values())

    def _named(self, infos: Iterable[dict[str, Any]]) -> Iterator[Url]:
        """Consoles, TensorFlow and Hadoop each mark a folder with an empty object."""
        start = f"{self._path.lstrip('/')}/".lstrip("/")
        paths = {info["name"].lstrip("/"): info for info in infos}
        found = {p.removeprefix(start): info for p, info in paths.items() if p.startswith(start)}
        folders = {str(folder) for name in found for folder in PurePosixPath(name).parents}
        for name, info in sorted(found.items()):
            bare = name.removesuffix("/").removesuffix(_HADOOP_MARKER)
            is_marker = not info["size"] and (bare != name or name in folders)
            if name and (bare or not is_marker):
                yield replace(
                    self / (bare if is_marker else name),
                    _listed={"type": "directory"} if is_marker else info,
                )


Place = Path | Url


def place_of(where: str | os.PathLike[str] | Url) -> Place:
    if isinstance(where, Url):
        return where
    match = _URL.match(where) if isinstance(where, str) else None
    if not match:
        return Path(where)
    import fsspec  # It takes longer to import than the rest of a command does.
    from fsspec.implementations.local import LocalFileSystem

    url, scheme = match.string, match["scheme"]
    shown = _PASSWORD.sub(r"\1@", url.partition("?")[0] if scheme.startswith("http") else url)
    has_buckets = scheme in _BUCKET_SCHEMES and not match[1]
    with store_errors("open", shown):
        try:
            if not has_buckets:
                fs, path = fsspec.url_to_fs(url)
            elif path := url[match.end() :].strip("/"):
                # Other processes write there too, so no listing may be remembered.
                checks = {"consistency": "md5"} if scheme in gcs.SCHEMES else {}
                fs = fsspec.filesystem(scheme, use_listings_cache=False, **checks)
            else:
                raise ValueError("it names no bucket")
        except ImportError:
            if scheme not in _EXTRAS:
                raise
            raise file_error(
                f"{shown} needs the {_EXTRAS[scheme]} extra. Run `pip install "
                f"'.[{_EXTRAS[scheme]}]'` in Graphwright's folder."
            ) from None
    if isinstance(fs, LocalFileSystem):
        return Path(path)
    return Url(shown.rstrip("/"), type(fs).__name__, path.rstrip("/"), fs, has_buckets)


def real_place(place: Place) -> Place:
    """What a place stands for, behind links or a chain such as `simplecache::s3://`."""
    if isinstance(place, Url) and (match := _URL.match(str(place))) and match[1]:
        place = place_of(str(place)[match.start("scheme") :])
    return Path(os.path.realpath(place)) if isinstance(place, Path) else place


def with_home(place: Place) -> Place:
    with contextlib.suppress(RuntimeError):  # There is no such user.
        return place.expanduser() if isinstance(place, Path) else place
    return place


def is_within(place: Place, folder: Place) -> bool:
    """A folder is within itself."""
    if isinstance(place, Url) and isinstance(folder, Url):
        return place._store == folder._store and f"{place._path}/".startswith(f"{folder._path}/")
    return isinstance(place, Path) and isinstance(folder, Path) and place.is_relative_to(folder)


def name_in(place: Place, folder: Place) -> str:
    if isinstance(place, Url):
        return str(place).removeprefix(f"{folder}/")
    return Path(str(place)).relative_to(str(folder)).as_posix()
