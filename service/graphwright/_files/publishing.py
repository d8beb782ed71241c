"""Writing files and folders so that nobody sees a part of one."""

from __future__ import annotations

import contextlib
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from graphwright._files.disk import file_errors, write_file
from graphwright._files.gathering import ASSET_FOLDERS, SAVED_MODEL_FILES
from graphwright._files.urls import PIECE_BYTES, Place, Url
from graphwright._transport.wire import Files
from graphwright_rewriters.support import buffers
from graphwright_rewriters.support.buffers import Content

DRAFT_PREFIX = ".graphwright-"
_ASSETS = tuple(f"{name}/" for name in ASSET_FOLDERS)

Contents = Mapping[Place, Content | Files]
"""For each place, a file, or a folder that takes the place of all that is there."""


def write_all(contents: Contents) -> None:
    """On a disk, all are written under temporary names, and only then given their own."""
    with contextlib.ExitStack() as stack:
        drafts = {p: stack.enter_context(_draft_for(p)) for p in contents if isinstance(p, Path)}
        for path, draft in drafts.items():
            with file_errors("write", path):
                for name, part in _parts(contents[path]).items():
                    file = draft / "new" / name
                    file.parent.mkdir(parents=True, exist_ok=True)
                    write_file(file, part)
        _upload({url: content for url, content in contents.items() if isinstance(url, Url)})
        for path, draft in drafts.items():
            with file_errors("write", path):
                if isinstance(contents[path], Mapping) and path.is_dir():
                    path.rename(draft / "old")
                (draft / "new").replace(path)


def write_pieces(place: Place, pieces: Iterable[bytes]) -> None:
    """One file of any size, of which one piece is in memory at a time."""
    if isinstance(place, Url):
        place.write(pieces)
        return
    with _draft_for(place) as draft, file_errors("write", place):
        with (draft / "new").open("wb") as file:
            file.writelines(pieces)
        (draft / "new").replace(place)


def write_link(path: Path, target: str) -> None:
    with _draft_for(path) as draft, file_errors("write", path):
        (draft / "new").symlink_to(target)
        (draft / "new").replace(path)


@contextlib.contextmanager
def _draft_for(path: Path) -> Iterator[Path]:
    draft = path.with_name(DRAFT_PREFIX + secrets.token_hex(8))
    try:
        with file_errors("write", path):
            draft.mkdir(parents=True)
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _upload(contents: Mapping[Url, Content | Files]) -> None:
    """A store cannot rename. So the graph, without which files are no model, goes first and comes
    last."""
    files = {url / name: part for url, c in contents.items() for name, part in _parts(c).items()}
    folders = [url for url, content in contents.items() if isinstance(content, Mapping)]
    old = [file for folder in folders for file in _earlier_model(folder)]
    graphs = [folder / name for folder in folders for name in SAVED_MODEL_FILES]
    graphs += [url for url in contents if url.suffix == ".meta" and len(files) > 1]
    for graph in graphs:
        if graph in old or graph.suffix == ".meta":
            graph.unlink()
    for file in old:
        if file not in files and file not in graphs:
            file.unlink()
    for file in sorted(files, key=graphs.__contains__):
        file.write(buffers.chunks(files[file], PIECE_BYTES))


def _earlier_model(folder: Url) -> list[Url]:
    """Assets with no graph may be someone's, put there for the model that is to come."""
    found = {file.name_in(folder): file for file in folder.descendants() if file.is_file()}
    is_model = any(name in found for name in SAVED_MODEL_FILES)
    return [file for name, file in found.items() if is_model or not name.startswith(_ASSETS)]


def _parts(content: Content | Files) -> Files:
    return content if isinstance(content, Mapping) else {"": content}
