"""The names, dtypes and shapes that the signature of a Keras model's export gives its inputs."""

from __future__ import annotations

import keyword
import re
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from graphwright._files.keras.refusals import KerasModelError
from graphwright_rewriters.graph.traits import IDENTITY_OPS, RESHAPE_OPS, SELECTING_OPS

Trace = Callable[[Any], Any]
"""Gives the model's `tf.function` for some specs."""

_MADE_UP_NAME = re.compile(r"((keras_tensor|input_layer|input)(_\d+)?)?")
_MOVING_OPS = IDENTITY_OPS | RESHAPE_OPS | SELECTING_OPS


def input_specs(model: Any, trace: Trace) -> tuple[list[Any], bool]:
    """The signatures to try, and whether their dtypes are guesses.

    A declared batch or raggedness binds only if it must.
    """
    graph = getattr(model, "_functional", None) or model
    if getattr(graph, "inputs", None):
        declared = tf.nest.map_structure(_dense_spec, graph.input)
        ragged = tf.nest.map_structure(_spec_of, graph.input)
    elif saved := getattr(model, "_saved_model_inputs_spec", None):  # Keras 2 records a call.
        declared = ragged = saved
    elif shapes := getattr(model, "_build_shapes_dict", None):  # Keras 3 records only its shapes.
        first = next(iter(shapes.values()))
        guesses = (model.input_dtype, "int32", "string")
        specs = [_named(_with_dtype(first, dtype, _is_stateful(model))) for dtype in guesses]
        return [*_as_read(specs[0], trace), *specs], True
    else:
        raise KerasModelError(
            "has never been called, so its inputs are unknown. Call it once first."
        )
    opened = declared if _is_stateful(model) else tf.nest.map_structure(_with_open_batch, declared)
    choices = [_named(_plain(specs)) for specs in (opened, declared, ragged)]
    return [specs for place, specs in enumerate(choices) if specs not in choices[:place]], False


def _as_read(floats: Any, trace: Trace) -> list[Any]:
    """The specs with the dtypes that layers cast them to. A float would round a large id."""
    try:
        graph = trace(floats).get_concrete_function().graph
    except Exception:  # Layers raise errors of any class, and the export reports them.
        return []
    pairs = zip(tf.nest.flatten(floats), graph.inputs, strict=False)
    specs = [tf.TensorSpec(spec.shape, _dtype_wanted(tensor), spec.name) for spec, tensor in pairs]
    return [tf.nest.pack_sequence_as(floats, specs)]


def _dtype_wanted(tensor: tf.Tensor) -> tf.DType:
    wanted, pending = set(), [tensor]
    for moved in pending:
        for reader in (op for op in moved.consumers() if op.inputs[0] is moved):
            if reader.type in _MOVING_OPS:
                pending += reader.outputs
            elif reader.type in ("Cast", "AsString"):
                wanted.add(reader.get_attr("DstT") if reader.type == "Cast" else tf.int64)
    return next((d for d in (tf.string, tf.int64, tf.int32) if d in wanted), tensor.dtype)


def _named(specs: Any) -> Any:
    """With names that a signature can have. A dict's key stands in for one that Keras made up."""
    flat = tf.nest.flatten(specs)
    if not all(isinstance(spec, tf.TensorSpec) for spec in flat):
        return specs
    names = [spec.name for spec in flat]
    if isinstance(specs, dict) and len(specs) == len(flat):
        keyed = zip(sorted(specs), names, strict=True)
        keys = [str(key) if _MADE_UP_NAME.fullmatch(name or "") else name for key, name in keyed]
        names = keys if len({_legal(key).lower() for key in keys}) == len(keys) else names
    pairs = zip(flat, names, strict=True)
    renamed = [tf.TensorSpec(spec.shape, spec.dtype, name and _legal(name)) for spec, name in pairs]
    return tf.nest.pack_sequence_as(specs, renamed)


def _legal(name: str) -> str:
    """As the name of both a node and a Python parameter, once TensorFlow has adjusted it."""
    name = re.sub(r"[^A-Za-z0-9_./-]", "_", name)
    return f"input_{name}" if keyword.iskeyword(name.lower()) or name[:1] in "_/-" else name


def _is_stateful(model: Any) -> bool:
    return any(getattr(layer, "stateful", False) for layer in model._flatten_layers())


def _spec_of(tensor: Any) -> tf.TypeSpec:
    spec = getattr(tensor, "type_spec", None)
    return spec if isinstance(spec, tf.RaggedTensorSpec) else _dense_spec(tensor)


def _dense_spec(tensor: Any) -> tf.TensorSpec:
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
