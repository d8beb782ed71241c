"""`inference` results convert with stock tf2onnx, and give their answers in ONNX Runtime."""

import subprocess

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support import keras_models
from tests.support.graphs import rewrite
from tests.support.installs import SCRIPTS, python_of
from tests.support.saved_models import in_python, save


def assert_alike_in_onnx(original, folder, inputs, rtol=0, share=1e-4):
    """`share` is the error allowed, as a share of an output's largest value."""
    result, model, answers = folder / "result", folder / "model.onnx", folder / "answers.npz"
    rewrite(original, "inference", output=result)
    np.savez(folder / "inputs.npz", **inputs)
    convert = ["-m", "tf2onnx.convert", "--saved-model", result, "--output", model]
    for command in (convert, [SCRIPTS / "run_onnx.py", model, folder / "inputs.npz", answers]):
        done = subprocess.run([python_of("onnx"), *command], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-1500:]
    for name, expected in in_python(original, **inputs).items():
        atol = share and share * np.abs(expected).max()
        np.testing.assert_allclose(np.load(answers)[name], expected, rtol=rtol, atol=atol)


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "distilbert/distilbert-base-uncased",
        "microsoft/resnet-50",
    ],
)
def test_pretrained_models(name, tmp_path):
    original, given = tmp_path / "original", tmp_path / "given.npz"
    for script, path in (("export_pretrained.py", original), ("real_inputs.py", given)):
        subprocess.run([python_of("exporter"), SCRIPTS / script, name, path], check=True)
    assert_alike_in_onnx(original, tmp_path, {k: rows[:4] for k, rows in np.load(given).items()})


def application(name):
    def make():
        return getattr(keras.applications, name)(
            weights=None, input_shape=(64, 64, 3), classifier_activation=None
        )

    return make


def two_way_rnn():
    inputs = keras.Input((8, 4))
    buckets = keras.ops.cast(keras.layers.Discretization([-1.0, 0.5])(inputs), "float32")
    hidden = keras.layers.Bidirectional(keras.layers.SimpleRNN(3, return_sequences=True))(buckets)
    return keras.Model(inputs, keras.layers.Bidirectional(keras.layers.LSTM(3))(hidden))


KERAS_MODELS = {
    "two_way_rnn": two_way_rnn,
    "transformer": keras_models.transformer,
    **{name: application(name) for name in ("MobileNetV3Small", "EfficientNetB0", "ConvNeXtTiny")},
}


@pytest.mark.parametrize("name", KERAS_MODELS)
def test_keras_models(name, tmp_path):
    keras.utils.set_random_seed(0)
    model, rng = KERAS_MODELS[name](), np.random.default_rng(0)
    # Fresh statistics and biases would make the answers of a deep net vanish.
    for weight in model.weights:
        if weight.ndim == 1:
            weight.assign(weight + rng.uniform(0, 0.2, weight.shape))
    spec = tf.TensorSpec(model.input_shape, name="x")
    model.export(tmp_path / "original", input_signature=[spec], verbose=False)
    x = rng.uniform(-3, 3, (2, *model.input_shape[1:])).astype(np.float32)
    assert_alike_in_onnx(tmp_path / "original", tmp_path, {"x": x})


def test_decomposed_ops_keep_their_tails(tmp_path):
    def functions(x):
        return tf.stack([tf.math.erfc(x), tf.math.expm1(x), tf.math.log1p(x), tf.nn.gelu(x)])

    sizes = [*np.geomspace(1e-20, 9, 100), 0, 1, 2, 1e10, np.inf, np.nan]
    inputs = {"x": np.float32([sizes, np.negative(sizes)])}
    original = save(tmp_path / "original", functions, (2, None))
    assert_alike_in_onnx(original, tmp_path, inputs, rtol=2e-5, share=0)
