"""Keras's recurrent and half-precision models as TFLite files, held against Keras itself."""

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from ai_edge_litert.interpreter import Interpreter

import graphwright
from graphwright import Check
from tests.support.graphs import DIFFERENT, EQUIVALENT, NOT_VERIFIED, normal
from tests.support.lite import converted
from tests.support.saved_models import matrix, save


def chain(library, shape, *layers, **settings):
    library.utils.set_random_seed(0)
    return library.Sequential([library.Input(shape, name="x", **settings), *layers])


def exported(model, folder):
    spec = tf.TensorSpec(model.input_shape, model.inputs[0].dtype, name="x")
    module = tf.Module()
    module.model = model
    serve = tf.function(lambda x: {"y": model(x, training=False)}, input_signature=[spec])
    tf.saved_model.save(module, folder, serve)
    return folder


def runner_for(source, *pipeline, **options):
    path = source.with_suffix(".tflite")
    report = graphwright.rewrite(source, *pipeline, output=path, **options).report
    assert report.verification.verdict == EQUIVALENT
    assert not any("sizes open" in warning for warning in report.warnings)
    runner = Interpreter(str(path)).get_signature_runner("serving_default")
    return lambda x: next(iter(runner(x=x).values()))


def test_masks_dropout_and_both_directions_with_open_sizes(tmp_path):
    layers = keras.layers
    model = chain(
        keras,
        (None,),
        layers.Embedding(9, 4, mask_zero=True),
        layers.Bidirectional(layers.LSTM(3, return_sequences=True, recurrent_dropout=0.3)),
        layers.GRU(2, dropout=0.3),
        dtype="int32",
    )
    model.save(tmp_path / "m.keras")
    run = runner_for(tmp_path / "m.keras", check=Check(max_seconds=20))
    for x in ([[1, 2, 0, 0, 3], [4, 0, 0, 0, 0]], [[5]], [[7, 8, 0] * 13] * 3):
        np.testing.assert_allclose(run(np.int32(x)), model(np.int32(x)), atol=1e-5)


def test_the_lstm_of_keras_2_keeps_no_state_under_any_pipeline_that_freezes(tmp_path):
    model = chain(tf_keras, (5, 4), tf_keras.layers.LSTM(3), batch_size=2)
    run, x = runner_for(exported(model, tmp_path / "m"), "inference"), normal(2, 5, 4)
    for _ in range(2):
        np.testing.assert_allclose(run(x), model(x), atol=1e-5)


def test_a_stateful_layer_carries_on_from_call_to_call(tmp_path):
    model = chain(tf_keras, (3, 4), tf_keras.layers.GRU(3, stateful=True), batch_size=1)
    run = runner_for(exported(model, tmp_path / "m"))
    for seed in range(3):
        x = normal(1, 3, 4, seed=seed)
        np.testing.assert_allclose(run(x), model(x), atol=1e-5)


def test_state_that_goes_wrong_after_the_first_call_is_different(tmp_path):
    def adding(name, step):
        def model(x, total):
            answer = x + total.read_value()
            total.assign_add(step)
            return answer

        return save(tmp_path / name, model, total=0.0)

    original, content = adding("one", 1.0), converted(adding("two", 2.0))
    assert graphwright.verify(original, content).verdict == DIFFERENT
    verdict = graphwright.verify(tmp_path / "two", content)
    assert verdict.verdict == EQUIVALENT and "3 calls in a row" in verdict.notes[0]


def test_state_that_signatures_share_is_not_verified(tmp_path):
    module = tf.Module()
    module.total = tf.Variable(0.0)
    functions = {"add": lambda x: module.total.assign_add(x), "get": lambda x: x * module.total}
    traces = {
        key: tf.function(lambda x, f=f: {"y": f(x) + 0}).get_concrete_function(tf.TensorSpec([]))
        for key, f in functions.items()
    }
    tf.saved_model.save(module, tmp_path / "m", traces)
    verdict = graphwright.rewrite(tmp_path / "m", output=tmp_path / "m.tflite").report.verification
    assert verdict.verdict == NOT_VERIFIED and "one in `signatures`" in verdict.reason


def test_a_mixed_policy_converts_and_both_signatures_share_the_loop(tmp_path):
    policy = {"dtype": "mixed_float16"}
    layers = keras.layers.LSTM(3, return_sequences=True, **policy), keras.layers.Dense(2, **policy)
    model, x = chain(keras, (None, 4), *layers), normal(2, 40, 4)
    model.save(tmp_path / "m.keras")
    answer = runner_for(tmp_path / "m.keras")(x)
    assert answer.dtype == np.float16
    np.testing.assert_allclose(answer, model(x), atol=5e-3)


def test_half_precision_excuses_no_more_than_its_rounding(tmp_path):
    def dense(name, scale):
        def model(x, w):
            return tf.cast(tf.nn.relu(tf.cast(x, tf.half) @ tf.cast(w, tf.half)), tf.float32)

        return save(tmp_path / name, model, w=matrix(4, 8) * scale)

    graphwright.rewrite(dense("m", 1), output=tmp_path / "m.tflite", verify="require")
    assert graphwright.verify(dense("off", 1.03), tmp_path / "m.tflite").verdict == DIFFERENT
