"""A SavedModel as Python's users run it: through `tf.saved_model.load` and a signature."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from graphwright_rewriters.formats.bundle import names_in, python_arguments
from graphwright_rewriters.formats.interface.keys import DEFAULT_SIGNATURE, match_names
from graphwright_rewriters.formats.saved_model import SavedModelFolder
from graphwright_rewriters.isolation.session import as_array
from graphwright_rewriters.runtimes.base import (
    Binding,
    BindingError,
    Repeat,
    Request,
    Runner,
    Values,
    Wanted,
)
from graphwright_rewriters.runtimes.session import ShapedSession
from graphwright_rewriters.runtimes.tf_common import (
    TAG,
    SavedModelRuntime,
    TensorFlowRunner,
    as_run_errors,
)


class PythonLoader(SavedModelRuntime):
    title = "tf.saved_model.load"
    precedence = 10

    @property
    def stand_in(self) -> ShapedSession:
        return ShapedSession(self.target)

    def onednn_settings(self, *, is_small: bool) -> Sequence[bool]:
        return [False, True] if is_small else [True]

    def bind(
        self, model: SavedModelFolder, signature: str, inputs: Wanted, outputs: Wanted
    ) -> Binding:
        """With no signature, it is the first that has these inputs and outputs."""
        if has_keras_2_optimizer(model) or model.requested_keys:
            raise BindingError("has Python objects that do not fit its signatures")
        offered = [key for key, _, _ in model.signatures]
        for key in [signature] if signature else [DEFAULT_SIGNATURE, *offered]:
            if key not in offered:
                continue
            declared = model.meta.signature_def[key]
            arguments = python_arguments(declared)
            parts = ((name, list(names_in(info))) for name, info in declared.outputs.items())
            results = dict(part for name, tensors in parts for part in _numbered(name, tensors))
            fed, fetched = match_names(arguments, inputs), match_names(results, outputs)
            if len(fed) == len(arguments) and (signature or len(fetched) == len(outputs)):
                return Binding(key, fed, fetched)
        raise BindingError(f"has no signature {signature!r} with those inputs")

    def load(self, program: Path) -> Runner:
        with contextlib.chdir(program), as_run_errors():
            return _LoadedObject(tf.saved_model.load(".", [TAG]))


def has_keras_2_optimizer(model: SavedModelFolder) -> bool:
    """Beside Keras 3, the loader fails on one."""
    return any(node.slot_variables for node in model.meta.object_graph_def.nodes)


class _LoadedObject(TensorFlowRunner):
    def __init__(self, model: Any) -> None:
        self._model = model

    def run(self, request: Request, seconds: float) -> Values:
        with as_run_errors():
            results: Any = self.repeat(request)()
            parts = (p for key, value in results.items() for p in _numbered(key, _parts(value)))
            return {name: as_array(part.numpy()) for name, part in parts if name in request.outputs}

    def repeat(self, request: Request) -> Repeat:
        inputs = {key: tf.constant(value) for key, value in request.inputs.items()}
        # A signature works only for as long as its model is held.
        return lambda: self._model.signatures[request.signature](**inputs)

    def restart(self) -> None:
        """Kernels, tables and named variables would last as long as the eager context."""
        self._model = None
        context._reset_context()


def _parts(value: Any) -> list[Any]:
    """The dense tensors of a result, in the order in which a signature lists them."""
    if isinstance(value, tf.SparseTensor):
        return [value.values, value.indices, value.dense_shape]
    return list(tf.nest.flatten(value, expand_composites=True))


def _numbered(key: str, parts: list[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{key}.{n}" if len(parts) > 1 else key, part) for n, part in enumerate(parts))
