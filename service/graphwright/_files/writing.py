"""Where a result's files go, which is never over an input."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from graphwright._files import keras
from graphwright._files.disk import entries_under, file_errors, open_files_under
from graphwright._files.gathering import (
    SAVED_MODEL_ENTRIES,
    SAVED_MODEL_FILES,
    is_saved_model,
    model_paths,
    vocabularies_beside,
)
from graphwright._files.urls import Place, is_within, name_in
from graphwright._transport.wire import Files
from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Form
from graphwright_rewriters.support.buffers import Content

_TEXT_SUFFIXES = (".pbtxt", ".txt", ".textproto", ".txtpb", ".prototxt", ".hlo")
_BINARY_SUFFIXES = (".pb", ".bin", ".binpb")


def form_for(path: Place) -> Form.ValueType:
    """The form that an output's suffix asks for. With any other suffix, a model keeps its form."""
    name = path.name.lower()
    is_text = name.removesuffix(".gz").endswith(_TEXT_SUFFIXES)
    if name.endswith(".gz"):
        return Form.FORM_TEXT_GZIP if is_text else Form.FORM_BINARY_GZIP
    if name.endswith(".tflite"):
        return Form.FORM_TFLITE
    if name.endswith(".mlir"):
        return Form.FORM_MLIR
    if is_text:
        return Form.FORM_TEXT
    return Form.FORM_BINARY if name.endswith(_BINARY_SUFFIXES) else Form.FORM_UNSPECIFIED


def check_outputs(outputs: Iterable[Place], inputs: Iterable[Place]) -> None:
    """Refuse, before any work, outputs that cannot be written or would harm another file."""
    outputs = list(outputs)
    taken: set[Place] = set()
    carried: set[str] = set()
    for path in inputs if outputs else ():
        root, files = model_paths(path)
        if files[0].suffix == ".meta":
            [meta] = open_files_under(root, files[:1]).values()
            names = vocabularies_beside(files[0], meta)
            files += (root / Path(name).name for name in names)
        taken.update(file.resolve() for file in files)
        if len(files) > 1 and is_saved_model(root):
            taken.add(root.resolve())
            carried.update(name_in(file, root) for file in files)
    for path in outputs:
        with file_errors("write", path):
            place = path.resolve()
            if any(is_within(place, other) or is_within(other, place) for other in taken):
                problem = "the same command reads or writes there. Choose another name"
            elif isinstance(path, Path) and not (nearest := _nearest_parent(path)).is_dir():
                problem = f"{nearest} is not a folder. Choose another name"
            elif path.exists() and not path.is_file() and not _is_replaceable(path, carried):
                problem = "it is neither a file nor a SavedModel to replace. Choose another name"
            else:
                taken.add(place)
                continue
        raise InvalidInputError(ErrorReason.FILE_ERROR, f"Cannot write {path}: {problem}.")


def _nearest_parent(path: Path) -> Path:
    return next(filter(os.path.lexists, path.parents), path)


def _is_replaceable(folder: Place, carried: set[str]) -> bool:
    """It may hold what any SavedModel does, and files that the result will have again."""
    if not folder.is_dir():
        return False
    entries: list[Place] = [*folder.iterdir()]
    # An upload that was cut short has no graph yet.
    if entries and isinstance(folder, Path) and not is_saved_model(folder):
        return False
    for entry in entries:
        if entry.name not in SAVED_MODEL_ENTRIES:
            files = entries_under(entry) if entry.is_dir() else [entry]
            if not files or not carried.issuperset(name_in(file, folder) for file in files):
                return False
    return True


def refuse_keras_name(files: Files, output: Place) -> None:
    is_keras = output.name.lower().endswith(keras.SUFFIXES) and not output.is_dir()
    if is_keras and _holds_saved_model(files):
        raise InvalidInputError(
            ErrorReason.INVALID_OPTION,
            f"Cannot write {output}: the result is a SavedModel, not a Keras file. Name a "
            "folder, or a .pb file for one frozen graph.",
        )


def _holds_saved_model(files: Files) -> bool:
    return any(name in files for name in SAVED_MODEL_FILES)


def lay_out(files: Files, output: Place) -> dict[Place, Content | Files]:
    """What to write where, for a result that is asked for at this path."""
    for name in files:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise InvalidInputError(
                ErrorReason.FILE_ERROR, f"The result's file {name!r} is outside its folder."
            )
    refuse_keras_name(files, output)
    if _holds_saved_model(files) and not form_for(output):
        return {output: files}
    main = next(iter(files))
    prefix, new_prefix = main.removesuffix(".meta"), output.name.removesuffix(".meta")
    return {
        output
        if name == main
        else output.with_name(new_prefix + name.removeprefix(prefix)): content
        for name, content in files.items()
    }
