"""The process that opens one Keras file, with the Keras that wrote it, and exports it."""

from __future__ import annotations

import importlib
import importlib.util
import os
import random
import re
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from graphwright._files.disk import write_file
from graphwright._files.keras import comparison, saved_model
from graphwright._files.keras.archive import Header, read_header
from graphwright._files.keras.config_scan import screen
from graphwright._files.keras.guard import only_allowed_ops
from graphwright._files.keras.legacy import modernize
from graphwright._files.keras.refusals import KerasModelError, refusing
from graphwright._transport.wire import Files
from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.report_pb2 import Verification
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.options import Check
from graphwright_rewriters.pipeline.plugins import load_failure
from graphwright_rewriters.support import buffers
from graphwright_rewriters.support.plugins import Plugin, keras_objects

_RELEASE = tuple(map(int, tf.__version__.split(".")[:2]))
_FIRST_WITH_KERAS3 = (2, 16)
_IF_UNOPENED = (
    "If it has layers or functions of your own, name their file with `plugins=['FILE.py']`. Or "
    "else build the model in Python, load its weights, and pass it to `graphwright.rewrite`."
)
_UNLISTED = re.compile(r"keras\.src\..*(applications\.|kernelized|spectral_normalization)")


class Exporter:
    """Its files are in the process's temporary folder, which goes when the process does."""

    def export(self, files: Files, is_hdf5: bool, title: str, plugins: Sequence[Plugin]) -> Path:
        folder = Path(tempfile.gettempdir())
        source = folder / ("model.h5" if is_hdf5 else "model.keras")  # Keras goes by the suffix.
        _write(files, source)
        random.seed(0)  # Layers draw their seeds from it, and a file must give the same request.
        try:
            header = read_header(source)
            keras = _keras_for(header)
            model = _load(source, header, keras, _own_objects(plugins))
            source.unlink()
            self._traced = saved_model.export(model, keras, folder / "export", only_allowed_ops)
        except KerasModelError as refused:
            raise KerasModelError(str(refused).replace(str(source), title)).about(title) from None
        return self._traced.folder

    def compare(self, options: Check) -> Verification:
        # `predict` traces the layers again, for each new shape.
        model = self._traced.model
        vars(model)["predict_step"] = only_allowed_ops()(model.predict_step)
        return comparison.compare(self._traced, options)


EXPORTER = Exporter()


def _write(files: Files, path: Path) -> None:
    if len(files) == 1:
        write_file(path, *files.values())
        return
    with zipfile.ZipFile(path, "w") as archive:
        for name, part in files.items():
            with archive.open(name, "w", force_zip64=True) as member:
                member.writelines(buffers.chunks(part))


def _keras_for(header: Header) -> Any:
    """Keras 3 opens many files of Keras 2, but computes something else with some."""
    saved_by = f"was saved by Keras {header.version:.20}"
    if header.is_keras2 and _RELEASE >= _FIRST_WITH_KERAS3:
        if not importlib.util.find_spec("tf_keras"):
            release = ".".join(map(str, _RELEASE))
            raise KerasModelError(
                f"{saved_by}, and needs the keras2 extra, which is tf_keras. This installs it and "
                f"leaves TensorFlow as it is: pip install --no-deps 'tf-keras=={release}.*'"
            )
        # A plug-in from those days means Keras 2 by `keras` and by `tf.keras`.
        os.environ["TF_USE_LEGACY_KERAS"] = "1"
        with refusing("needs tf-keras, which does not load", "Install TensorFlow's release of it."):
            sys.modules["keras"] = importlib.import_module("tf_keras")
    keras = importlib.import_module("keras")
    if not header.is_keras2 and keras.__version__.startswith("2."):
        raise KerasModelError(
            f"{saved_by}, and this environment has Keras {keras.__version__}. Run Graphwright "
            "beside TensorFlow 2.16 or later."
        )
    return keras


def _own_objects(plugins: Sequence[Plugin]) -> dict[str, Any]:
    objects: dict[str, Any] = {}
    for plugin in plugins:
        try:
            objects |= keras_objects(plugin.run())
        except (Exception, SystemExit) as error:  # It is a user's code, and may raise anything.
            message = load_failure(plugin, error)
            raise InvalidInputError(ErrorReason.INVALID_PLUGIN, message) from None
    return objects


def _unlisted_layers(keras: Any) -> dict[str, type]:
    """Those of Keras's own layers that its loader has to be given, as if they were a user's."""
    kinds = [*keras.layers.Layer.__subclasses__(), *keras.layers.Wrapper.__subclasses__()]
    return {kind.__name__: kind for kind in kinds if _UNLISTED.search(kind.__module__)}


def _load(source: Path, header: Header, keras: Any, own: dict[str, Any]) -> Any:
    own = own | keras.utils.get_custom_objects()
    screen(header.config, keras, own)
    own = _unlisted_layers(keras) | own
    problem = f"is from Keras {header.version:.20}, and Keras {keras.__version__} cannot open it"
    with refusing(problem, _IF_UNOPENED), only_allowed_ops():
        if header.is_keras2:
            modernize(source, header.config)
        model = keras.models.load_model(str(source), own, compile=False, safe_mode=True)
    if not isinstance(model, keras.Model):
        raise KerasModelError(f"holds a {type(model).__name__}, and not a model.")
    convolutions = (layer for layer in model._flatten_layers() if hasattr(layer, "kernel_size"))
    if header.backend == "theano" and any(convolutions):
        raise KerasModelError(
            "was saved on Theano, whose convolutions flip their kernels. Load its weights in "
            "Keras 2.2 on TensorFlow, which turns them round, and save it again."
        )
    return model
