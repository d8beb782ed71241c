"""The form of a result and the names of its files, as its output's name asks."""

from __future__ import annotations

from graphwright._files import keras
from graphwright._files.urls import Place
from graphwright._transport.wire import Files
from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Form
from graphwright_rewriters.support.saved_files import GRAPH_FILES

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


def refuse_keras_name(files: Files, output: Place) -> None:
    is_keras = output.name.lower().endswith(keras.SUFFIXES) and not output.is_dir()
    if is_keras and holds_saved_model(files):
        raise InvalidInputError(
            ErrorReason.INVALID_OPTION,
            f"Cannot write {output}: the result is a SavedModel, not a Keras file. Name a "
            "folder, or a .pb file for one frozen graph.",
        )


def holds_saved_model(files: Files) -> bool:
    return any(name in files for name in GRAPH_FILES)


def names_beside(files: Files, output: Place) -> Files:
    """The graph under the output's name, and any checkpoint under that name's prefix."""
    main = next(iter(files))
    prefix, new_prefix = main.removesuffix(".meta"), output.name.removesuffix(".meta")
    return {
        output.name if name == main else new_prefix + name.removeprefix(prefix): content
        for name, content in files.items()
    }
