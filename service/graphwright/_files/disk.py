"""Reading the caller's own files, on a disk or at a URL, with errors that name the file."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from graphwright._files.urls import PIECE_BYTES, Place, Url, name_in
from graphwright_protos.errors import LimitError, file_error
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.support import buffers
from graphwright_rewriters.support.buffers import Content
from graphwright_rewriters.support.disk_space import lack_of_space
from graphwright_rewriters.support.limits import MAX_FILES
from graphwright_rewriters.support.plugins import Plugin

_MAX_OPEN_FILES = 32
_LONGEST_MATCH = 100


def read_file(path: Place) -> bytes:
    with file_errors("read", path):
        return b"".join(path.pieces()) if isinstance(path, Url) else path.read_bytes()


def read_pieces(path: Place) -> Iterator[bytes]:
    if isinstance(path, Url):
        yield from path.pieces()
        return
    with file_errors("read", path), path.open("rb") as file:
        while piece := file.read(PIECE_BYTES):
            yield piece


def read_head(path: Place, size: int) -> bytes:
    if isinstance(path, Url):
        return path.head(size)
    with file_errors("read", path), path.open("rb") as file:
        return file.read(size)


def occurs_in(pieces: Iterable[bytes], pattern: re.Pattern[bytes]) -> bool:
    """For a short pattern, which may lie across two pieces."""
    pairs = itertools.pairwise(itertools.chain([b""], pieces))
    return any(pattern.search(last[-_LONGEST_MATCH:] + piece) for last, piece in pairs)


def open_files(paths: Mapping[str, Place]) -> dict[str, Content]:
    """Large files on a disk are opened, not read. Descriptors are few, so some are spooled."""
    on_disk = {name: path for name, path in paths.items() if isinstance(path, Path)}
    with buffers.Spool() as spool:
        files = {n: spool.add(path.pieces()) for n, path in paths.items() if isinstance(path, Url)}
        for place, name in enumerate(sorted(on_disk, key=lambda name: -size_of(paths[name]))):
            with file_errors("read", paths[name]):
                content = buffers.open_file(on_disk[name])
            files[name] = content if place < _MAX_OPEN_FILES else spool.detach(content)
    return {name: files[name] for name in paths}


def open_files_under(root: Place, paths: Iterable[Place]) -> dict[str, Content]:
    return open_files({display_name(name_in(path, root)): path for path in paths})


def write_file(path: Path, content: Content) -> None:
    with path.open("wb") as file:
        file.writelines(buffers.chunks(content))


def size_of(path: Place) -> int:
    with file_errors("read", path):
        return path.size() if isinstance(path, Url) else path.stat().st_size


def modified_at(path: Place) -> float:
    with file_errors("read", path):
        return path.modified() if isinstance(path, Url) else path.stat().st_mtime


def display_name(path: Place | str) -> str:
    """A path, in a form that a message can carry whatever bytes it has."""
    return str(path).encode(errors="replace").decode()


def entries_under(root: Place) -> list[Place]:
    """All but the folders, at any depth. Links are followed, unless they lead back up."""
    if isinstance(root, Url):
        return [entry for entry in root.descendants() if entry.is_file()]
    entries, linked = [], 0
    pending = [(root, [root.resolve()], False)]
    while pending:
        folder, trail, is_linked = pending.pop()
        with file_errors("read", folder):
            for entry in folder.iterdir():
                linked += is_linked
                if not entry.is_dir():
                    entries.append(entry)
                elif not any(place.is_relative_to(entry.resolve()) for place in trail):
                    pending.append(
                        (entry, [*trail, entry.resolve()], is_linked or entry.is_symlink())
                    )
        # Links that fork and join again can stand for any number of paths.
        if linked > MAX_FILES:
            message = f"The links in {root} lead to more than the limit of {MAX_FILES:,} entries."
            raise LimitError(ErrorReason.LIMIT_EXCEEDED, message)
    return [*sorted(entries)]


def is_link(path: Place) -> bool:
    return isinstance(path, Path) and path.is_symlink()


def refuse_broken_link(path: Place) -> None:
    if isinstance(path, Path) and path.is_symlink() and not path.exists():
        raise file_error(
            f"{path} is a link to {path.readlink()}, which leads to nothing. Fetch or mount what "
            "it stands for."
        )


@contextlib.contextmanager
def file_errors(action: str, path: Place) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = " Free some space there, or write to another disk." if lack_of_space(error) else ""
        raise file_error(f"Cannot {action} {path}: {error.strerror or error}.{advice}") from None


def read_plugins(paths: Iterable[Path]) -> list[Plugin]:
    return [Plugin.of_file(path, read_file(path)) for path in paths]
