"""Writing files and folders so that nobody sees a part of one, or a mix of two models."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from graphwright._files.checkpoints import prefix_of
from graphwright._files.disk import file_errors, write_file
from graphwright._files.drafts import draft_in, swap_in
from graphwright._files.ownership import Change
from graphwright._files.permissions import UNLIMITED, Access, inherit
from graphwright._files.urls import PIECE_BYTES, Pieces, Place, Url
from graphwright_protos.errors import file_error
from graphwright_rewriters.support import buffers
from graphwright_rewriters.support.buffers import Content
from graphwright_rewriters.support.saved_files import GRAPH_FILES, is_loaded

_WARM_UP = "assets.extra/tf_serving_warmup_requests"


def write_all(contents: Mapping[Place, Content], access: Access = UNLIMITED) -> None:
    with staged(contents, access):
        pass


@contextlib.contextmanager
def staged(contents: Mapping[Place, Content], access: Access) -> Iterator[None]:
    """Files that appear if the block succeeds. Those for a disk are drafted before it."""
    with contextlib.ExitStack() as stack:
        drafts = {
            path: stack.enter_context(_drafted(path, _pieces(content), access))
            for path, content in contents.items()
            if isinstance(path, Path)
        }
        yield
        for url, content in contents.items():
            if isinstance(url, Url):
                url.write(_pieces(content))
        for path, draft in drafts.items():
            with file_errors("write", path):
                draft.replace(path)


def write_pieces(
    place: Place, pieces: Pieces, access: Access = UNLIMITED, name: str | None = None
) -> None:
    """One file of any size, of which one piece is in memory at a time."""
    if isinstance(place, Url):
        place.write(pieces)
        return
    with _drafted(place, pieces, access, name) as draft:
        draft.replace(place)


def write_link(path: Path, target: str) -> None:
    with file_errors("write", path), draft_in(path.parent) as draft:
        (draft / "new").symlink_to(target)
        (draft / "new").replace(path)


def publish_folder(change: Change, access: Access, record: Mapping[str, bytes]) -> None:
    """Write a SavedModel, and keep whatever else its folder holds."""
    if isinstance(change.root, Url):
        _upload(change, change.root)
        write_all({change.root / name: content for name, content in record.items()})
        return
    with file_errors("write", change.root):
        root, files = change.root.resolve(), {**change.files, **record}
        # Weights may move from a private graph into a file that is new.
        access = access.within(root / name for name in GRAPH_FILES)
        with draft_in(root.parent) as draft:
            new = draft / "new"
            for name, content in files.items():
                (new / name).parent.mkdir(parents=True, exist_ok=True)
                write_file(new / name, content)
                access.apply(new / name, root / name, name)
            exists = root.is_dir()
            if exists:
                _link_others(root, new, {root / name for name in (*files, *change.removed)})
            folders = {str(up) for name in files for up in PurePosixPath(name).parents}
            for name in sorted(folders, reverse=True):
                access.apply(new / name, root / name, name)
            if exists:
                swap_in(new, root)
            else:
                new.rename(root)


def publish_files(change: Change, access: Access) -> None:
    """Write a result that has no folder of its own. Its first file is the one that is opened."""
    root, names = change.root, list(change.files)
    if isinstance(root, Url):
        _upload(change, root)
        return
    with contextlib.ExitStack() as stack:
        drafts = {
            name: stack.enter_context(_drafted(root / name, _pieces(content), access, name))
            for name, content in change.files.items()
        }
        with file_errors("write", root):
            if _mixes_models(change):  # Better no graph for an instant than a wrong one.
                (root / names[0]).unlink()
            for name in reversed(names):
                drafts[name].replace(root / name)
            for name in change.removed:
                (root / name).unlink(missing_ok=True)


def refuse_unsafe_upload(change: Change) -> None:
    """A store replaces one object at a time, and loaders find weights under fixed names."""
    if isinstance(change.root, Url) and _mixes_models(change):
        place = change.root if _graphs(change) <= {*GRAPH_FILES} else change.root / _main(change)
        raise file_error(
            f"Cannot replace the model at {place}: its weights or assets would change, and a "
            "store cannot swap them together with the graph, so a reader could load a mix of two "
            "models. Write to a new name or version number, or remove the old model first."
        )


def _main(change: Change) -> str:
    return next((n for n in change.files if n in GRAPH_FILES), next(iter(change.files), ""))


def _graphs(change: Change) -> set[str]:
    """Those that are there now."""
    return {name for name, _ in change.before if name in (*GRAPH_FILES, _main(change))}


def _mixes_models(change: Change) -> bool:
    """Whether it takes several steps to change what a graph that is there now loads."""
    main = _main(change)

    def is_weight(name: str) -> bool:
        if main in GRAPH_FILES:
            return is_loaded(name)
        return main.endswith(".meta") and prefix_of(name) == main.removesuffix(".meta")

    steps = [n for n in change.files.keys() - change.unchanged if n == main or is_weight(n)]
    return bool(_graphs(change)) and any(map(is_weight, change.replaced)) and len(steps) > 1


def _upload(change: Change, root: Url) -> None:
    """The graph arrives in one step, after all that it needs and before the old one's needs go."""
    main, names = _main(change), sorted(change.files.keys() - change.unchanged)
    # Requests that are meant for one graph can stop another from loading.
    late = [_WARM_UP] if _graphs(change) and main in names and _WARM_UP in names else []
    needed = {name for name in change.removed if is_loaded(name) or name in GRAPH_FILES}
    early = (change.removed - needed if main in GRAPH_FILES else set()) | {*late}
    for name in sorted(early):
        (root / name).unlink()
    for name in sorted(names, key=lambda name: (name in late, name == main)):
        (root / name).write(_pieces(change.files[name]))
    for name in sorted(change.removed - early):
        (root / name).unlink()


@contextlib.contextmanager
def _drafted(path: Path, pieces: Pieces, access: Access, name: str | None = None) -> Iterator[Path]:
    with file_errors("write", path), draft_in(path.parent) as draft:
        with (new := draft / "new").open("wb") as file:
            file.writelines(pieces())
        access.apply(new, path, name)
        yield new


def _link_others(old: Path, new: Path, replaced: set[Path]) -> None:
    """Hard links keep each file itself, with its owner, and take no time or room."""
    for entry in old.iterdir():
        twin = new / entry.name
        if entry.is_dir() and not entry.is_symlink():
            is_new = not twin.exists()
            twin.mkdir(exist_ok=True)
            _link_others(entry, twin, replaced)
            if any(entry.iterdir()) and not any(twin.iterdir()):
                twin.rmdir()
            elif is_new:
                inherit(twin, entry)
        elif entry not in replaced:
            try:
                os.link(entry, twin, follow_symlinks=False)
            except OSError:  # It is another user's, or the file system has no hard links.
                shutil.copy2(entry, twin, follow_symlinks=False)


def _pieces(content: Content) -> Pieces:
    return functools.partial(buffers.chunks, content, PIECE_BYTES)
