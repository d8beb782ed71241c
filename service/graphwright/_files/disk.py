"""Reading the caller's own disk, with errors that name the file."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from graphwright_protos.errors import InvalidInputError, LimitError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.support import buffers
from graphwright_rewriters.support.buffers import Content
from graphwright_rewriters.support.limits import MAX_FILES
from graphwright_rewriters.support.plugins import Plugin

_MAX_OPEN_FILES = 32


def read_file(path: Path) -> bytes:
    with file_errors("read", path):
        return path.read_bytes()


def open_files(paths: Mapping[str, Path]) -> dict[str, Content]:
    """Large files are opened and not read. Descriptors are few, so some may be spooled."""
    files: dict[str, Content] = {}
    with buffers.Spool() as spool:
        for place, name in enumerate(sorted(paths, key=lambda name: -_size(paths[name]))):
            with file_errors("read", paths[name]):
                content = buffers.open_file(paths[name])
            files[name] = content if place < _MAX_OPEN_FILES else spool.detach(content)
    return {name: files[name] for name in paths}


def open_files_under(root: Path, paths: Iterable[Path]) -> dict[str, Content]:
    return open_files({display_name(path.relative_to(root)): path for path in paths})


def write_file(path: Path, content: Content) -> None:
    with path.open("wb") as file:
        file.writelines(buffers.chunks(content))


def _size(path: Path) -> int:
    with file_errors("read", path):
        return path.stat().st_size


def display_name(path: Path) -> str:
    """A path, in a form that a message can carry whatever bytes it has."""
    return path.as_posix().encode(errors="replace").decode()


def entries_under(root: Path) -> list[Path]:
    """All but the folders, at any depth. Links are followed, unless they lead back up."""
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
    return sorted(entries)


def refuse_broken_link(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise InvalidInputError(
            ErrorReason.FILE_ERROR,
            f"{path} is a link to {path.readlink()}, which leads to nothing. Fetch or mount what "
            "it stands for.",
        )


@contextlib.contextmanager
def file_errors(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInputError(
            ErrorReason.FILE_ERROR, f"Cannot {action} {path}: {error.strerror}."
        ) from None


def read_plugins(paths: Iterable[str | os.PathLike[str]]) -> list[Plugin]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    return [Plugin.of_file(path, read_file(path)) for path in map(Path, listed)]
