"""Writing the SavedModel of a Keras model, as `model.export` lays it out, but in inference mode."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from graphwright._files.keras.refusals import RefusedError, refusing

Guard = Callable[[], contextlib.AbstractContextManager[None]]

_ADVICE = "If a layer needs to know a size that is open, fix that size in the model's `Input`."


class Traced(NamedTuple):
    model: Any
    specs: Any
    """Its inputs, as the structure of tensor specs that the endpoint `serve` takes."""
    folder: Path
    variables: list[tf.Variable]
    """Those that a call uses, with any states and seeds."""
    ops: set[str]


def export(model: Any, keras: Any, folder: Path, guard: Guard = contextlib.nullcontext) -> Traced:
    """`model.export` leaves `training` to each layer, and augmentation is then on by default."""
    refusals = []
    for specs in _input_specs(model):
        try:
            return _export(model, keras, specs, folder, guard)
        except RefusedError as refused:
            refusals.append(refused)
    raise refusals[0]


def _export(model: Any, keras: Any, specs: Any, folder: Path, guard: Guard) -> Traced:
    """Keras's `ExportArchive` would also trace the model three times more, to look for tables."""
    step = type(model).predict_step  # `rewrite_keras` puts one of its own on the instance.
    is_keras2 = keras.__version__.startswith("2.")

    def serve(*args: Any) -> Any:
        with guard():
            # A step takes a bare sequence for inputs, labels and weights.
            return step(model, args if isinstance(args[0], list | tuple) else args[0])

    root = tf.__internal__.tracking.AutoTrackable()
    for name in ("variables", "trainable_variables", "non_trainable_variables"):
        variables = (v if is_keras2 else v.value for v in getattr(model, name))
        setattr(root, name, [v for v in variables if isinstance(v, tf.Variable)])
    root.serve = tf.function(serve, input_signature=[specs], autograph=is_keras2)
    layers = [] if is_keras2 else model._flatten_layers()
    with refusing("cannot be exported", _ADVICE), _time_folded(layers, keras):
        function = root.serve.get_concrete_function()
        used = sorted(function.variables, key=lambda variable: variable.name)  # It is a set.
        root._all_variables, root._misc_assets = used, _tables_and_files(model)
        signatures = dict.fromkeys(("serve", "serving_default"), root.serve)
        tf.saved_model.save(root, str(folder), signatures)
    graph_def = function.graph.as_graph_def()
    bodies = [graph_def.node, *(called.node_def for called in graph_def.library.function)]
    ops = {node.op for body in bodies for node in body}
    return Traced(model, specs, folder, used, ops)


def _tables_and_files(model: Any) -> list[Any]:
    """TensorFlow's own walk does not go into the lists and dicts of Keras 3."""
    seen: dict[int, Any] = {}
    waiting = [model]
    while waiting:
        part = waiting.pop()
        if id(part) in seen or isinstance(part, tf.Variable):
            continue
        seen[id(part)] = part
        if isinstance(part, dict | list | tuple):
            waiting.extend(part.values() if isinstance(part, dict) else part)
        elif isinstance(part, tf.__internal__.tracking.Trackable):
            waiting += [*tf.train.TrackableView.children(part).values(), *vars(part).values()]
    kinds = tf.saved_model.experimental.TrackableResource, tf.saved_model.Asset
    return [part for part in seen.values() if isinstance(part, kinds)]


@contextlib.contextmanager
def _time_folded(layers: Iterable[Any], keras: Any) -> Iterator[None]:
    """Where time is open, the `TimeDistributed` of Keras 3 takes as many steps as there are rows.

    `predict` never meets that, since it knows the size. Here each step becomes a row of one step.
    """
    found = [layer for layer in layers if isinstance(layer, keras.layers.TimeDistributed)]
    earlier = [vars(layer).get("call") for layer in found]
    for layer in found:
        vars(layer)["call"] = functools.partial(_call_folded, layer.call)
    try:
        yield
    finally:
        for layer, call in zip(found, earlier, strict=True):
            del vars(layer)["call"]
            vars(layer).update({"call": call} if call else {})


def _call_folded(call: Any, inputs: Any, *others: Any, **keywords: Any) -> Any:
    if inputs.shape[1] is not None:
        return call(inputs, *others, **keywords)
    if keywords.get("mask") is not None:
        keywords["mask"] = _regrouped(keywords["mask"], [-1, 1])
    outputs = call(_regrouped(inputs, [-1, 1]), *others, **keywords)
    return _regrouped(outputs, [tf.shape(inputs)[0], tf.shape(inputs)[1]])


def _regrouped(tensor: tf.Tensor, rows_and_steps: list[Any]) -> tf.Tensor:
    sizes = enumerate(tensor.shape)
    rest = [tf.shape(tensor)[axis] if size is None else size for axis, size in sizes if axis > 1]
    return tf.reshape(tensor, [*rows_and_steps, *rest])


def _input_specs(model: Any) -> list[Any]:
    """The signatures to try. A declared batch or raggedness binds only if it must."""
    graph = getattr(model, "_functional", None) or model
    if getattr(graph, "inputs", None):
        declared = tf.nest.map_structure(_dense_spec, graph.input)
        ragged = tf.nest.map_structure(_spec_of, graph.input)
    elif saved := getattr(model, "_saved_model_inputs_spec", None):  # Keras 2 records a call.
        declared = ragged = saved
    elif shapes := getattr(model, "_build_shapes_dict", None):  # Keras 3 records only its shapes.
        first = next(iter(shapes.values()))
        guesses = (model.input_dtype, "int32", "string")
        return [_with_dtype(first, dtype, _is_stateful(model)) for dtype in guesses]
    else:
        raise RefusedError("has never been called, so its inputs are unknown. Call it once first.")
    opened = declared if _is_stateful(model) else tf.nest.map_structure(_with_open_batch, declared)
    choices = [_plain(specs) for specs in (opened, declared, ragged)]
    return [specs for place, specs in enumerate(choices) if specs not in choices[:place]]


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
