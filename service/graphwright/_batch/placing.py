"""Putting a model into a batch's output, in place of what an earlier run wrote there."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence

from graphwright._batch.store import StoredModel
from graphwright._files.disk import display_name, entries_under, file_errors, open_files
from graphwright._files.gathering import GRAPHS_OWN, SAVED_MODEL_ENTRIES
from graphwright._files.publishing import write_all
from graphwright._files.urls import Place, is_within, name_in
from graphwright._transport.wire import Files
from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason

_OTHER_KINDS = ("program.mlir", "model.tflite")
FROM_KERAS = ".savedmodel"
SUFFIXES = ("", FROM_KERAS, *(posixpath.splitext(name)[1] for name in _OTHER_KINDS))
"""What a result's name may add to its model's."""


def destination(source: Place, target: Place, name: str) -> Place:
    """An object's key may hold `..`, and a link in the output may lead anywhere."""
    place = target / name
    if {"", ".", ".."} & set(name.split("/")):
        problem = "its name is not a plain path inside the folder. Rename it"
    elif is_within(place.parent.resolve(), source):
        problem = "a link leads from there into the input. Remove the link"
    else:
        return place
    raise InvalidInputError(ErrorReason.FILE_ERROR, f"Cannot write {target}/{name}: {problem}.")


def companions(model: StoredModel, files: Files) -> Files:
    """What a SavedModel's folder holds besides the model, such as labels. Freezing drops it."""
    others = {
        name: part
        for name, part in files.items()
        if name.partition("/")[0] not in SAVED_MODEL_ENTRIES
    }
    return others if model.folder == model.name else {}


def place_model(
    source: Place,
    target: Place,
    model: StoredModel,
    result: Files,
    beside: Files,
    earlier: Sequence[str],
) -> list[str]:
    """Gives the files that were written, by their paths inside the output."""
    is_converted = len(result) == 1 and (made := next(iter(result))) in _OTHER_KINDS
    is_from_keras = model.folder != model.name and "saved_model.pb" in result
    folder = model.name + FROM_KERAS if is_from_keras else model.folder
    # A name that is not UTF-8 has crossed the wire in another form.
    own_names = {display_name(name): name for name in model.files}
    parts = beside if is_converted else {**beside, **result}
    files = {own_names.get(name, name): content for name, content in parts.items()}
    placed = {posixpath.join(folder, name): content for name, content in files.items()}
    if is_converted:
        placed[model.name + posixpath.splitext(made)[1]] = result[made]
    places = {destination(source, target, name): content for name, content in placed.items()}
    if is_from_keras or (folder == model.name and not is_converted):
        write_all({target / folder: {**_added_files(target, folder, earlier), **files}})
    else:
        write_all(places)
    return list(placed)


def _added_files(target: Place, folder: str, earlier: Sequence[str]) -> Files:
    """What someone else has put into a model's folder, and is not ours to remove."""
    root, ours = target / folder, set(earlier)
    with file_errors("read", root):
        found = entries_under(root) if root.is_dir() else []
        files = {name_in(file, root): file for file in found if file.is_file()}
    return open_files(
        {
            name: file
            for name, file in files.items()
            if f"{folder}/{name}" not in ours and name.partition("/")[0] not in GRAPHS_OWN
        }
    )
