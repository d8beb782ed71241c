"""Data sets and other iterables of batches as samples, and the warm-up file that a model has."""

import itertools
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright import Check
from tests.support.graphs import DIFFERENT, EQUIVALENT, placeholder, refused, v1
from tests.support.samples import feeds, taking
from tests.support.saved_models import matrix, save, save_v1
from tests.support.warm_up import predict, with_file

X, Y = matrix(5, 4), np.arange(5)
BATCHES = [{"x": X[:3].tolist()}, {"x": X[3:].tolist()}]
slices = tf.data.Dataset.from_tensor_slices


class Loader(keras.utils.PyDataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return X[3 * index :][:3], Y[3 * index :][:3]


def reusing_its_buffer():
    buffer = np.empty_like(X)
    for rows in (X[:3], X[3:]):
        buffer[: len(rows)] = rows
        yield {"x": buffer[: len(rows)]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return taking(tmp_path_factory.mktemp("batches"), x=[(None, 4)])


def test_batches_are_taken_as_fit_takes_them(model, tmp_path):
    given = [
        slices(X).batch(3),
        slices((X, Y)).batch(3),
        slices(({"x": X}, Y, Y)).batch(3),
        slices({"x": X, "label": Y}).batch(3).as_numpy_iterator(),
        Loader(),
        reusing_its_buffer(),
        iter([[X[:3], Y[:3]], X[3:].tolist()]),
    ]
    assert feeds(model, tmp_path, given) == BATCHES * len(given)
    assert feeds(model, tmp_path, [(X[:3], Y[:3]), tf.constant(X[3:])]) == BATCHES
    assert feeds(model, tmp_path, X) == [{"x": X.tolist()}]


def test_rows_are_regrouped_and_get_the_axes_that_they_lack(tmp_path):
    model = taking(tmp_path, x=[(2, 4)], word=[(2, 1), tf.string])
    data = slices({"x": X[:3], "word": [b"a\0", b"b", b"c"]})
    first, second = feeds(model, tmp_path, data.batch(3))
    assert first == {"x": X[:2].tolist(), "word": [[b"a\0"], [b"b"]]}
    assert second == {"x": X[[2, 0]].tolist(), "word": [[b"c"], [b"a\0"]]}
    assert feeds(model, tmp_path, data)[1] == {"x": X[[1, 1]].tolist(), "word": [[b"b"], [b"b"]]}


@pytest.mark.parametrize(
    ("names", "second"), [(("rows", "name"), list(b"a b c d e".split())), (("in_2", "in_10"), -X)]
)
def test_inputs_by_position_are_told_by_their_kinds_or_numbers(tmp_path, names, second):
    spec = [(None, 4)] if isinstance(second, np.ndarray) else [(None,), tf.string]
    model = taking(tmp_path, **{names[0]: [(None, 4)], names[1]: spec})
    expected = {names[0]: X.tolist(), names[1]: np.array(second).tolist()}
    assert feeds(model, tmp_path, slices(((X, second), Y)).batch(5)) == [expected]


@pytest.mark.parametrize(
    ("samples", "words"),
    [
        (lambda: [((X, X), Y)], "nothing says which is which"),
        (lambda: iter([{"user": X, "iten": X}]), "Did you mean 'item'"),
        (lambda: slices(tf.ragged.constant([[1], [2, 3]])).batch(2), "RaggedTensor"),
        (lambda: iter([]), "no batch"),
    ],
)
def test_batches_that_cannot_be_fed_are_refused(tmp_path, samples, words):
    model = taking(tmp_path, user=[(None, 4)], item=[(None, 4)])
    with refused("INVALID_SAMPLE", words):
        graphwright.verify(model, model, check=Check(samples=samples()))


def test_an_endless_iterator_is_read_once_for_every_call(model, tmp_path):
    numbers = itertools.count()
    check = Check(samples=(X + number for number in numbers))
    assert graphwright.verify(model, model, check=check).sample_trials > 20
    assert len(graphwright.profile(model, check=check, seconds=20).inputs) == 1
    assert len(feeds(model, tmp_path, check.samples)) == 21
    assert next(numbers) == 500


def test_reading_batches_imports_no_tensorflow():
    program = (
        "import sys, numpy, graphwright; graphwright.Check(samples=iter([(numpy.ones(2), 0)]));"
        "sys.exit('tensorflow' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


KEY = np.float32([[1234.5, 1, 2, 3]])


def test_answers_are_compared_on_a_models_own_warm_up_requests(tmp_path):
    first = with_file(save(tmp_path / "a", tf.sin), predict(x=X), predict(x=KEY), predict(x=X))
    second = save(tmp_path / "b", lambda x: tf.sin(x) + tf.cast(x * 2 == 2469, tf.float32))
    assert graphwright.verify(first, first).sample_trials == 2
    for models in ((first, second), (second, first)):
        verdict = graphwright.verify(*models)
        assert verdict.verdict == DIFFERENT and "warm-up request 2" in verdict.difference.input


def test_they_stand_in_where_no_made_up_input_runs(tmp_path):
    def picky(x, w):
        return tf.gather(w, tf.cast(x[:, 0] * 2 - 2469, tf.int32)) * x

    model = with_file(save(tmp_path / "a", picky, w=matrix(1, 4)), predict(x=X), predict(x=KEY))
    for output in ("out", "out.tflite"):
        pipeline = "serving" if output == "out" else None
        verdict = graphwright.rewrite(model, pipeline, output=tmp_path / output).report.verification
        assert (verdict.verdict, verdict.sample_trials) == (EQUIVALENT, 1), verdict.reason
    profile = graphwright.profile(model, seconds=20)
    assert "warm-up request 2" in profile.inputs[0]
    assert not any("made up" in note for note in profile.notes)


def test_a_request_leaves_a_default_inside_the_model_to_be_computed(tmp_path):
    def make():
        x = placeholder("x", (None, 4))
        inner = v1.placeholder_with_default(x * 2, (None, 4), name="inner")
        return {"serving_default": ({"x": x}, {"y": tf.sin(inner)})}

    model = with_file(save_v1(tmp_path / "model", make), predict(x=X))
    assert graphwright.verify(model, model).sample_trials == 1


def test_a_budget_does_not_rest_on_them_alone(tmp_path):
    model = with_file(save(tmp_path, lambda x, w: x @ w, w=matrix(4, 512)), predict(x=0 * X))
    verdict = graphwright.rewrite(model, "serving quantize_weights").report.verification
    assert verdict.sample_trials == 1 and verdict.max_relative_error > 0
    assert not verdict.accuracy.on_real_inputs
