"""Writing results whole or not at all, and never over an input."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from graphwright._files import keras
from graphwright._files.disk import file_errors, open_files_under, write_file
from graphwright._files.gathering import (
    SAVED_MODEL_FILES,
    is_saved_model,
    model_paths,
    vocabularies_beside,
)
from graphwright._transport.wire import Files
from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Form
from graphwright_rewriters.support.buffers import Content

_TEXT_SUFFIXES = (".pbtxt", ".txt", ".textproto", ".txtpb", ".prototxt", ".hlo")
_SAVED_MODEL_ENTRIES = (
    *SAVED_MODEL_FILES,
    "variables",
    "assets",
    "assets.extra",
    "fingerprint.pb",
    "keras_metadata.pb",
)
_BINARY_SUFFIXES = (".pb", ".bin", ".binpb")


def form_for(path: Path) -> Form.ValueType:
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


def check_outputs(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Refuse, before any work, outputs that cannot be written or would harm another file."""
    taken: set[Path] = set()
    for path in inputs:
        root, files = model_paths(path)
        if files[0].suffix == ".meta":
            [meta] = open_files_under(root, files[:1]).values()
            names = vocabularies_beside(files[0], meta)
            files += (root / Path(name).name for name in names)
        taken.update(file.resolve() for file in files)
        taken.update([root.resolve()] if is_saved_model(root) and len(files) > 1 else ())
    for path in outputs:
        with file_errors("write", path):
            place = path.resolve()
            if any(place.is_relative_to(other) or other.is_relative_to(place) for other in taken):
                problem = "the same command reads or writes there. Choose another name"
            elif not (nearest := next(filter(os.path.lexists, path.parents), path)).is_dir():
                problem = f"{nearest} is not a folder. Choose another name"
            elif path.exists() and not path.is_file() and not _is_replaceable_folder(path):
                problem = "it is neither a file nor a SavedModel to replace. Choose another name"
            else:
                taken.add(place)
                continue
        raise InvalidInputError(ErrorReason.FILE_ERROR, f"Cannot write {path}: {problem}.")


def _is_replaceable_folder(path: Path) -> bool:
    """Only a folder that holds nothing but what a SavedModel does may be replaced."""
    if not path.is_dir():
        return False
    names = {entry.name for entry in path.iterdir()}
    return not names or (is_saved_model(path) and names.issubset(_SAVED_MODEL_ENTRIES))


def refuse_keras_name(files: Files, output: Path) -> None:
    is_keras = output.name.lower().endswith(keras.SUFFIXES) and not output.is_dir()
    if is_keras and _holds_saved_model(files):
        raise InvalidInputError(
            ErrorReason.INVALID_OPTION,
            f"Cannot write {output}: the result is a SavedModel, not a Keras file. Name a "
            "folder, or a .pb file for one frozen graph.",
        )


def _holds_saved_model(files: Files) -> bool:
    return any(name in files for name in SAVED_MODEL_FILES)


def lay_out(files: Files, output: Path) -> dict[Path, Content | Files]:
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


def write_all(contents: Mapping[Path, Content | Files]) -> None:
    """Write every file and folder under a temporary name, and only then give them their own."""
    drafts = {path: path.with_name(f".graphwright-{secrets.token_hex(8)}") for path in contents}
    try:
        for path, content in contents.items():
            with file_errors("write", path):
                drafts[path].mkdir(parents=True)
                parts = content if isinstance(content, Mapping) else {"": content}
                for name, part in parts.items():
                    file = drafts[path] / "new" / name
                    file.parent.mkdir(parents=True, exist_ok=True)
                    write_file(file, part)
        for path, draft in drafts.items():
            with file_errors("write", path):
                if isinstance(contents[path], Mapping) and _is_replaceable_folder(path):
                    path.rename(draft / "old")
                (draft / "new").replace(path)
    finally:
        for draft in drafts.values():
            shutil.rmtree(draft, ignore_errors=True)
