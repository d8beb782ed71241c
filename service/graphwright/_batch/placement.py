"""Putting a model into a batch's output, in place of what an earlier run wrote there."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from graphwright._batch.store import StoredModel
from graphwright._files.atomic import publish_files, publish_folder, refuse_unsafe_upload
from graphwright._files.checkpoints import checkpoint_of, checkpoint_paths
from graphwright._files.disk import display_name, file_errors
from graphwright._files.forms import CONVERTED_SUFFIXES
from graphwright._files.outputs import access_of_folder
from graphwright._files.ownership import Change, Written, graph_files_in, is_plain, plan_change
from graphwright._files.permissions import Access
from graphwright._files.urls import Place, is_within, name_in
from graphwright._transport.wire import Files
from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.support.saved_files import GRAPH_FILES, belongs_to_graph, is_loaded

_FROZEN = "frozen.pb"
FROM_KERAS = ".savedmodel"
SUFFIXES = ("", FROM_KERAS, *CONVERTED_SUFFIXES)
"""What a result's name may add to its model's."""


class Placement(NamedTuple):
    change: Change
    folder: str
    """The path inside the output of a result that is a folder."""
    access: Access

    @property
    def outputs(self) -> list[str]:
        return [display_name(posixpath.join(self.folder, name)) for name in self.change.files]

    def recorded(self, written: Written) -> Written:
        """By their paths inside the output, as the manifest has them."""
        return frozenset((display_name(posixpath.join(self.folder, n)), d) for n, d in written)

    def publish(self) -> None:
        if self.folder:
            publish_folder(self.change, self.access, {})
        else:
            publish_files(self.change, self.access)


def destination(source: Place, target: Place, name: str) -> Place:
    """An object's key may hold `..`, and a link in the output may lead anywhere."""
    place = target / name
    if not is_plain(name):
        problem = "its name is not a plain path inside the folder. Rename it"
    elif is_within(place.parent.resolve(), source):
        problem = "a link leads from there into the input. Remove the link"
    else:
        return place
    raise InvalidInputError(ErrorReason.FILE_ERROR, f"Cannot write {target}/{name}: {problem}.")


def is_companion(name: str) -> bool:
    """Whether a file of a SavedModel's folder, such as its labels, is no part of the model."""
    return not (belongs_to_graph(name) or is_loaded(name) or name.startswith("assets.extra/"))


def plan_placement(
    source: Place,
    target: Place,
    model: StoredModel,
    checkpoint: str | None,
    given: Files,
    result: Files,
    ours: Written,
) -> Placement:
    """A result that is one file cannot hold the model's companions, so they go beside it."""
    is_converted = len(result) == 1 and (made := next(iter(result))).endswith(CONVERTED_SUFFIXES)
    is_folder = model.folder == model.name
    is_from_keras = not is_folder and "saved_model.pb" in result
    folder = model.name + FROM_KERAS if is_from_keras else model.folder
    # A name that is not UTF-8 has crossed the wire in another form.
    own_names = {display_name(name): name for name in model.files}
    parts = {n: c for n, c in given.items() if is_folder and is_companion(n)}
    files = {own_names.get(n, n): c for n, c in (parts if is_converted else result).items()}
    placed = {posixpath.join(folder, name): content for name, content in files.items()}
    if is_converted:
        placed = {model.name + posixpath.splitext(made)[1]: result[made], **placed}
    elif list(result) == [_FROZEN]:
        placed = {model.name: result[_FROZEN]}
    for name in placed:
        destination(source, target, name)
    access = _access_of(source, model, checkpoint)
    if is_from_keras or (is_folder and not is_converted):
        root, prefix = target / folder, f"{display_name(folder)}/"
        inside = frozenset((n.removeprefix(prefix), d) for n, d in ours if n.startswith(prefix))
        change = plan_change(root, files, _as_named(inside, files), graph_files_in(root))
    else:
        folder, main = "", target / next(iter(placed))
        with file_errors("write", main):
            weights = checkpoint_of(main) if main.suffix == ".meta" and main.parent.is_dir() else []
        misfits = [name_in(file, target) for file in weights]
        names = {*placed, *misfits}
        inside = frozenset(pair for pair in _as_named(ours, names) if pair[0] in names)
        change = plan_change(target, placed, inside, misfits)
        access = access._replace(folder=source if is_folder else None)
    refuse_unsafe_upload(change)
    return Placement(change, folder, access)


def remove_own(target: Place, ours: Written) -> None:
    """Their folders go too, since a model server takes an empty one for a version."""
    change = plan_change(target, {}, frozenset(pair for pair in ours if is_plain(pair[0])))
    # A folder is no model once its graph has gone.
    for name in sorted(change.removed, key=lambda n: posixpath.basename(n) not in GRAPH_FILES):
        with file_errors("remove", target / name):
            (target / name).unlink()
    folders = {str(up) for name in change.removed for up in PurePosixPath(name).parents[:-1]}
    for folder in (target / name for name in sorted(folders, reverse=True)):
        if isinstance(folder, Path):
            with contextlib.suppress(OSError):  # It holds something else.
                folder.rmdir()


def _access_of(source: Place, model: StoredModel, checkpoint: str | None) -> Access:
    root = source / model.folder
    if model.folder == model.name:
        access = access_of_folder(root, model.files)
    else:
        access = Access().within(root / name for name in model.files)
    with contextlib.suppress(InvalidInputError):  # A model that failed for that is being copied.
        access = access.within(checkpoint_paths(root / checkpoint) if checkpoint else ())
    return access.within(source / str(up) for up in PurePosixPath(model.name).parents)


def _as_named(ours: Written, names: Iterable[str]) -> Written:
    own_names = {display_name(name): name for name in names}
    return frozenset((own_names.get(name, name), digest) for name, digest in ours)
