"""Writing the SavedModel of a Keras model, as `model.export` lays it out, but in inference mode."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from graphwright._files.keras.refusals import RefusedError, refusing

Guard = Callable[[], contextlib.AbstractContextManager[None]]

_ADVICE = "Export it yourself, with `keras.export.ExportArchive`, and rewrite that folder."


class Traced(NamedTuple):
    model: Any
    specs: Any
    """Its inputs, as the structure of tensor specs that the endpoint `serve` takes."""
    folder: Path
    variables: list[tf.Variable]
    """Those that a call uses, with any states and seeds."""


def export(model: Any, keras: Any, folder: Path, guard: Guard = contextlib.nullcontext) -> Traced:
    """`model.export` leaves `training` to each layer, and augmentation is then on by default."""
    *preferred, last = _input_specs(model)
    for specs in preferred:
        with contextlib.suppress(RefusedError):
            return _export(model, keras, specs, folder, guard)
    return _export(model, keras, last, folder, guard)


def _export(model: Any, keras: Any, specs: Any, folder: Path, guard: Guard) -> Traced:
    # `rewrite_keras` puts a step of its own on the instance.
    step, pack = type(model).predict_step, keras.utils.pack_x_y_sample_weight

    def serve(*args: Any) -> Any:
        with guard():
            return step(model, pack(*args))

    with refusing("cannot be exported by Keras", _ADVICE):
        archive = keras.export.ExportArchive()
        archive.track(model)
        archive.add_endpoint("serve", serve, input_signature=[specs])
        with contextlib.redirect_stdout(io.StringIO()):
            archive.write_out(str(folder))
    endpoint = getattr(archive, "_tf_trackable", archive).serve
    return Traced(model, specs, folder, list(endpoint.get_concrete_function().variables))


def _input_specs(model: Any) -> list[Any]:
    """The signatures to try. As in `predict`, a declared batch binds only where the layers say."""
    graph = getattr(model, "_functional", None) or model
    if getattr(graph, "inputs", None):
        declared = tf.nest.map_structure(_spec_of, graph.input)
    elif saved := getattr(model, "_saved_model_inputs_spec", None):  # Keras 2 records a call.
        declared = saved
    elif shapes := getattr(model, "_build_shapes_dict", None):  # Keras 3 records only its shapes.
        first = next(iter(shapes.values()))
        guesses = (model.input_dtype, "int32", "string")
        return [_with_dtype(first, dtype, _is_stateful(model)) for dtype in guesses]
    else:
        raise RefusedError("has never been called, so its inputs are unknown. Call it once first.")
    declared = _plain(declared)
    opened = tf.nest.map_structure(_with_open_batch, declared)
    return [declared] if _is_stateful(model) or opened == declared else [opened, declared]


def _is_stateful(model: Any) -> bool:
    return any(getattr(layer, "stateful", False) for layer in model._flatten_layers())


def _spec_of(tensor: Any) -> tf.TypeSpec:
    if isinstance(spec := getattr(tensor, "type_spec", None), tf.RaggedTensorSpec):
        return spec
    return tf.TensorSpec(tensor.shape, tensor.dtype, tensor.name)


def _with_open_batch(spec: tf.TypeSpec) -> tf.TypeSpec:
    if not isinstance(spec, tf.TensorSpec) or not spec.shape.rank:
        return spec
    return tf.TensorSpec([None, *spec.shape[1:]], spec.dtype, spec.name)


def _with_dtype(shapes: Any, dtype: str, keeps_batch: bool) -> Any:
    if isinstance(shapes, dict):
        return {key: _with_dtype(part, dtype, keeps_batch) for key, part in shapes.items()}
    if not all(size is None or isinstance(size, int) for size in shapes):
        return [_with_dtype(part, dtype, keeps_batch) for part in shapes]
    spec = tf.TensorSpec(shapes, dtype)
    return spec if keeps_batch else _with_open_batch(spec)


def _plain(structure: Any) -> Any:
    """Without the containers that Keras and TensorFlow track a model's attributes with."""
    if isinstance(structure, dict):
        return {key: _plain(part) for key, part in structure.items()}
    if isinstance(structure, list | tuple):
        return (tuple if isinstance(structure, tuple) else list)(map(_plain, structure))
    return structure
