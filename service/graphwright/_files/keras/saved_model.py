"""Writing the SavedModel of a Keras model, as `model.export` lays it out, but in inference mode."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from graphwright._files.keras.refusals import KerasModelError, refusing
from graphwright._files.keras.specs import input_specs

Guard = Callable[[], contextlib.AbstractContextManager[None]]

_ADVICE = "If a layer needs to know a size that is open, fix that size in the model's `Input`."


class Traced(NamedTuple):
    """A model, with the export that was traced from it."""

    model: Any
    specs: Any
    """Its inputs, as the structure of tensor specs that the endpoint `serve` takes."""
    folder: Path
    variables: list[tf.Variable]
    """Those that a call uses, with any states and seeds."""
    ops: set[str]
    has_guessed_dtypes: bool = False


def export(model: Any, keras: Any, folder: Path, guard: Guard = contextlib.nullcontext) -> Traced:
    """`model.export` leaves `training` to each layer, and augmentation is then on by default."""
    choices, are_guessed = input_specs(model, lambda specs: _serving(model, specs, guard))
    refusals = []
    for specs in choices:
        try:
            return _export(model, keras, specs, folder, guard)._replace(
                has_guessed_dtypes=are_guessed
            )
        except KerasModelError as refused:
            refusals.append(refused)
    raise refusals[0]


def _export(model: Any, keras: Any, specs: Any, folder: Path, guard: Guard) -> Traced:
    """Keras's `ExportArchive` would also trace the model three times more, to look for tables."""
    is_keras2 = keras.__version__.startswith("2.")
    root = tf.__internal__.tracking.AutoTrackable()
    for name in ("variables", "trainable_variables", "non_trainable_variables"):
        variables = (v if is_keras2 else v.value for v in getattr(model, name))
        setattr(root, name, [v for v in variables if isinstance(v, tf.Variable)])
    root.serve = _serving(model, specs, guard, autograph=is_keras2)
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


def _serving(model: Any, specs: Any, guard: Guard, *, autograph: bool = False) -> Any:
    step = type(model).predict_step  # `rewrite_keras` puts one of its own on the instance.

    def serve(*args: Any) -> Any:
        with guard():
            # A step takes a bare sequence for inputs, labels and weights.
            return step(model, args if isinstance(args[0], list | tuple) else args[0])

    return tf.function(serve, input_signature=[specs], autograph=autograph)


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
