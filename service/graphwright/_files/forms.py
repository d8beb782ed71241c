"""The form of a result and the names of its files, as its output's name asks."""

from __future__ import annotations

from graphwright._files import keras
from graphwright._files.urls import Place
from graphwright._transport.wire import Files
from graphwright_protos.errors import invalid_option
from graphwright_protos.v1.rewriter_pb2 import Form
from graphwright_rewriters.support.saved_files import GRAPH_FILES

_FORMS = {
    **dict.fromkeys([".pb", ".bin", ".binpb"], Form.FORM_BINARY),
    **dict.fromkeys(
        [".pbtxt", ".txt", ".textproto", ".txtpb", ".prototxt", ".hlo"], Form.FORM_TEXT
    ),
    ".mlir": Form.FORM_MLIR,
    ".tflite": Form.FORM_TFLITE,
}
CONVERTED_SUFFIXES = tuple(
    suffix for suffix, form in _FORMS.items() if form not in (Form.FORM_BINARY, Form.FORM_TEXT)
)
"""Those of the results that are no longer in a format of TensorFlow's or XLA's own."""


def form_for(path: Place) -> Form.ValueType:
    """The form that an output's suffix asks for. With any other suffix, a model keeps its form."""
    name = path.name.lower()
    forms = (form for suffix, form in _FORMS.items() if name.removesuffix(".gz").endswith(suffix))
    form = next(forms, Form.FORM_UNSPECIFIED)
    if name.endswith(".gz"):
        return Form.FORM_TEXT_GZIP if form == Form.FORM_TEXT else Form.FORM_BINARY_GZIP
    return form


def refuse_keras_name(files: Files, output: Place) -> None:
    is_keras = output.name.lower().endswith(keras.SUFFIXES) and not output.is_dir()
    if is_keras and holds_saved_model(files):
        raise invalid_option(
            f"Cannot write {output}: the result is a SavedModel, not a Keras file. Name a "
            "folder, or a .pb file for one frozen graph."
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
