"""The comparison of a written export, through its usual loader, with Keras's `predict`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from graphwright._files.keras.guard import is_forbidden
from graphwright._files.keras.inputs import BatchMaker
from graphwright._files.keras.refusals import first_cause
from graphwright._files.keras.saved_model import Traced
from graphwright_protos.v1.report_pb2 import Verification
from graphwright_rewriters.graph import arrays
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.inputs.trials import Trial
from graphwright_rewriters.isolation.session import RunError
from graphwright_rewriters.options import Check
from graphwright_rewriters.verify import policy
from graphwright_rewriters.verify.verdicts import DifferentError, not_verified, verdict_of

_ROWS = 3
_NUDGE = 1 + 2**-22
_SET_BY_PREDICT = ("predict_function", "history")


def compare(traced: Traced, options: Check) -> Verification:
    """The reason of a verdict of not verified completes "It was not compared, since"."""
    if forbidden := sorted(filter(is_forbidden, traced.ops)):  # Only a caller's own model has any.
        return not_verified(f"{forbidden[0]} is never run.")
    with _left_as_it_was(traced), np.errstate(all="ignore"):
        try:
            comparison = _ExportComparison(traced, options)
        except Exception as error:
            return not_verified(f"the export does not load ({first_cause(error)}).")
        try:
            return comparison.verdict()
        except DifferentError as error:
            return verdict_of(error, keep_difference=options.keep_difference)


class _ExportComparison:
    """Both sides take the same batches in the same order, so their states and seeds keep step."""

    def __init__(self, traced: Traced, options: Check) -> None:
        self._traced, self._loaded = traced, tf.saved_model.load(str(traced.folder))
        self._batches = BatchMaker(traced, _input_keys(traced, self._loaded), options)
        self._tolerances = {policy.Tolerance(), policy.Tolerance.of(options)}
        dtypes = {str(layer.compute_dtype) for layer in traced.model._flatten_layers()}
        # `predict` takes floats of any width as float32.
        coarsest = next((d for d in ("bfloat16", "float16") if d in dtypes), "float32")
        self._computed_in = np.dtype(tf.as_dtype(coarsest).as_numpy_dtype)
        self._sizes: list[tuple[int, ...]] = []
        self._trials = 0
        self._failure = "it gives only NaN"
        self._is_random = False

    def verdict(self) -> Verification:
        real = sum(map(self._try, self._batches.samples()))
        for style in self._batches.styles():
            if self._try(self._batches.made_up(style, _ROWS)):
                other = style._replace(size=style.size * 2)
                any(self._try(self._batches.made_up(each, 1)) for each in (other, style))
                break
        if self._is_random:
            return not_verified(
                "`predict` draws random numbers, and gives other answers each time."
            )
        if not self._trials:
            return not_verified(
                f"`predict` took none of the inputs ({self._failure}). Supply a real sample with "
                "`check.samples`."
            )
        equivalent = Verification.VERDICT_EQUIVALENT
        verdict = Verification(verdict=equivalent, trials=self._trials, sample_trials=real)
        if self._traced.has_guessed_dtypes and not real:
            dtypes = ", ".join(spec.dtype.name for spec in tf.nest.flatten(self._traced.specs))
            verdict.notes.append(
                f"Keras does not record the dtypes of a subclass's inputs, and they were taken to "
                f"be {dtypes}. For others, wrap it: `keras.Model(inputs, model(inputs))`."
            )
        return verdict

    def _try(self, trial: Trial) -> bool:
        """Whether the batch suits the model. Raises if the export gives something else."""
        values, start = list(trial.inputs.values()), _values_of(self._traced.variables)
        try:
            expected = self._predict(values)
        except Exception as error:  # Layers raise errors of any class.
            self._failure = _cause(error)
            _assign(self._traced.variables, start)
            return False
        try:
            actual = _arrays(self._loaded.serve(self._packed(values)))
        except Exception as error:
            raise DifferentError(trial, detail=f"only the export fails: {_cause(error)}") from None
        if actual.keys() != expected.keys():
            raise DifferentError(trial, detail=f"it gives {list(actual)}, not {list(expected)}")
        for name, value in expected.items():
            if self._mismatch(value, actual[name]):
                self._explain(trial, name, value, actual[name], start)
        is_informative = any(map(arrays.is_informative, expected.values()))
        self._trials += is_informative
        return is_informative

    def _explain(
        self, trial: Trial, name: str, expected: Array, actual: Array, start: list[tf.Tensor]
    ) -> None:
        """Raises, unless `predict` parts from itself as far, by chance or by rounding."""
        variables, values = self._traced.variables, list(trial.inputs.values())
        end = _values_of(variables)
        nudged = [(v * _NUDGE).astype(v.dtype) if v.dtype.kind == "f" else v for v in values]
        answers = []
        for batch in (values, nudged):
            _assign(variables, start)
            answers.append(self._predict(batch)[name])
        _assign(variables, end)
        if self._mismatch(expected, answers[0]):
            self._is_random = True
            return
        noise = policy.distance(expected, answers[1])
        is_tie = noise == math.inf and expected.shape == actual.shape == answers[1].shape
        if is_tie and np.all((actual == expected) | (answers[1] != expected)):
            return
        if mismatch := self._mismatch(expected, actual, noise):
            raise DifferentError(trial, output=name, detail=mismatch)

    def _mismatch(self, expected: Array, actual: Array, noise: float = 0) -> str:
        if arrays.is_float(expected.dtype) and arrays.is_float(actual.dtype):
            actual = actual.astype(expected.dtype)
        slack = policy.Slack(noise, computed_in=self._computed_in)
        return min(each.gap(expected, actual, slack=slack).mismatch for each in self._tolerances)

    def _predict(self, values: list[Array]) -> dict[str, Array]:
        model, sizes = self._traced.model, [value.shape[1:] for value in values]
        if sizes != self._sizes:  # Or it would leave them open, and share the export's faults.
            self._sizes, model.predict_function = sizes, None
        return _arrays(model.predict(self._packed(values), batch_size=len(values[0]), verbose=0))

    def _packed(self, values: list[Array]) -> Any:
        specs = self._traced.specs
        return tf.nest.pack_sequence_as(specs, list(map(_tensor, tf.nest.flatten(specs), values)))


def _input_keys(traced: Traced, loaded: Any) -> list[str]:
    """A ragged input goes by its first part."""
    keys = iter(loaded.signatures["serving_default"]._arg_keywords)
    parts = (
        tf.nest.flatten(spec, expand_composites=True) for spec in tf.nest.flatten(traced.specs)
    )
    return [[next(keys) for _ in each][0] for each in parts]  # noqa: RUF015


def _tensor(spec: tf.TypeSpec, value: Array) -> Any:
    tensor = tf.constant(value, spec.dtype)
    if not isinstance(spec, tf.RaggedTensorSpec):
        return tensor
    padding = tf.zeros(value.shape[spec.ragged_rank + 1 :], spec.dtype)
    return tf.RaggedTensor.from_tensor(tensor, padding=padding, ragged_rank=spec.ragged_rank)


def _arrays(outputs: Any) -> dict[str, Array]:
    """Under the keys that the signature gives them."""
    if not isinstance(outputs, dict):
        outputs = {f"output_{n}": output for n, output in enumerate(tf.nest.flatten(outputs))}
    return {key: _dense(output) for key, output in outputs.items()}


def _dense(output: Any) -> Array:
    if isinstance(output, tf.RaggedTensor):
        output = output.to_tensor()
    elif isinstance(output, tf.SparseTensor):
        output = tf.sparse.to_dense(tf.sparse.reorder(output))
    return np.asarray(output)


def _cause(error: Exception) -> str:
    return str(RunError(error)) if isinstance(error, tf.errors.OpError) else first_cause(error)


def _values_of(variables: list[tf.Variable]) -> list[tf.Tensor]:
    """No weight is copied, unless it is written while this is held."""
    return [variable.read_value() for variable in variables]


def _assign(variables: list[tf.Variable], values: list[tf.Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        if not arrays.is_identical(np.asarray(variable), np.asarray(value)):
            variable.assign(value)


@contextlib.contextmanager
def _left_as_it_was(traced: Traced) -> Iterator[None]:
    """The model may be the caller's own, and `predict` moves its states and seeds on."""
    values, attributes = _values_of(traced.variables), vars(traced.model)
    earlier = {name: attributes[name] for name in _SET_BY_PREDICT if name in attributes}
    try:
        yield
    finally:
        _assign(traced.variables, values)
        for name in _SET_BY_PREDICT:
            attributes.pop(name, None)
        attributes.update(earlier)
