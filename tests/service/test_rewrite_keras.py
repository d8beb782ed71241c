import pickle
import socket
import subprocess
import sys
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import graphwright
from tests.support.graphs import EQUIVALENT
from tests.support.keras_jobs import ROWS, assert_fits_alike, compiled_model, data, fused_updates
from tests.support.servers import closed_port


@pytest.mark.parametrize(
    "options",
    [{}, {"steps_per_execution": 3}, {"policy": "mixed_float16"}, {"jit_compile": True}],
    ids=str,
)
def test_fit_evaluate_and_predict(server, options):
    reports = assert_fits_alike(server, **options)
    assert len(reports) >= 3
    assert bool(fused_updates(reports[0])) == ("jit_compile" not in options)


def test_a_mirrored_model(server):
    # Logical devices have to be made before TensorFlow starts.
    subprocess.run(
        [sys.executable, "-m", "tests.support.keras_jobs", "mirrored", server], check=True
    )


def test_a_job_can_stop_at_any_time_and_keep_its_files(server, tmp_path):
    stock, model = compiled_model(), compiled_model()
    stock.fit(*data(), epochs=2, shuffle=False, verbose=0)
    with graphwright.rewrite_keras(model, server, on_error="raise") as hook:
        model.fit(*data(), shuffle=False, verbose=0)
        model.save(tmp_path / "model.keras")
        copies = [
            keras.saving.load_model(tmp_path / "model.keras"),
            pickle.loads(pickle.dumps(model)),
        ]
    count = len(hook.reports)
    assert "train_step" not in vars(model)
    for one in (model, *copies):
        assert [v.shape for v in one.optimizer.variables] == [
            v.shape for v in stock.optimizer.variables
        ]
    model.fit(*data(), shuffle=False, verbose=0)
    assert len(hook.reports) == count > 0
    np.testing.assert_allclose(model.predict(data()[0]), stock.predict(data()[0]), atol=1e-3)


def test_compiling_again_trains_with_the_new_optimizer(server):
    model = compiled_model()
    graphwright.rewrite_keras(model, server, verify="off")
    hook = graphwright.rewrite_keras(model, server, on_error="raise")
    model.fit(*data(), batch_size=ROWS, verbose=0)
    model.compile(keras.optimizers.SGD(0.0), "mse")
    before = [weight.numpy() for weight in model.trainable_weights]
    model.fit(*data(), batch_size=ROWS, verbose=0)
    np.testing.assert_equal([weight.numpy() for weight in model.trainable_weights], before)
    assert int(model.optimizer.iterations) == 1
    assert len(hook.reports) == 2


def test_the_background_rewrite_takes_over_during_fit(server):
    model = compiled_model()
    hook = graphwright.rewrite_keras(model, server, on_error="raise", background=True)
    seen, functions = [], set()

    def after_batch(batch, logs):
        seen.append(len(hook.reports))
        functions.add(model.train_function)
        model.stop_training = len(functions) > 1
        time.sleep(0.02)

    batches = tf.data.Dataset.from_tensors(data()).repeat()
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=after_batch)
    model.fit(batches, steps_per_epoch=3000, callbacks=[callback], verbose=0)
    assert (seen[-1], len(functions)) == (1, 2)
    assert int(model.optimizer.iterations) == len(seen)
    assert hook.reports[0].verification.verdict == EQUIVALENT


def test_a_server_that_never_answers_holds_up_no_job(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        model = compiled_model()
        with graphwright.rewrite_keras(model, address, background=True) as hook:
            model.fit(*data(), verbose=0)
        assert hook.reports == []
        monkeypatch.setenv("GRAPHWRIGHT_TIMEOUT", "0.5")
        graphwright.rewrite_keras(model, address)
        with pytest.warns(RuntimeWarning, match="the original runs"):
            model.fit(*data(), verbose=0)


@pytest.mark.parametrize("options", [{}, {"pipeline": "no_such_pass"}])
def test_failures_only_warn(server, options):
    with closed_port() as address:
        model = compiled_model()
        graphwright.rewrite_keras(model, server if options else address, **options)
        with pytest.warns(RuntimeWarning, match="the original runs"):
            model.fit(*data(), verbose=0)
        graphwright.rewrite_keras(
            model, server if options else address, **options, on_error="raise"
        )
        with pytest.raises(graphwright.GraphwrightError):
            model.fit(*data(), verbose=0)


def test_an_error_in_the_model_is_its_own(server, recwarn):
    model = compiled_model()
    graphwright.rewrite_keras(model, server)
    with pytest.raises(ValueError, match="expected"):
        model.fit(data()[0][:, :3], data()[1], verbose=0)
    assert not [w for w in recwarn if "Graphwright" in str(w.message)]


def test_eager_models_and_other_objects(server):
    model = compiled_model(run_eagerly=True)
    hook = graphwright.rewrite_keras(model, server, on_error="raise")
    model.fit(*data(), verbose=0)
    assert hook.reports == []
    with pytest.raises(graphwright.InvalidInputError, match="takes a Keras model"):
        graphwright.rewrite_keras(keras.layers.Dense(1), server)


def test_a_step_may_take_more_arguments_and_call_another(server):
    class Model(keras.Sequential):
        def train_step(self, data):
            return self.test_step(data, scale=2.0)

        def test_step(self, data, scale=1.0):
            return {"largest": scale * tf.reduce_max(tf.cast(data[0], tf.float32))}

    model = Model([keras.Input((6,)), keras.layers.Identity()])
    model.compile()
    graphwright.rewrite_keras(model, server, on_error="raise")
    assert model.fit(*data(), batch_size=ROWS, verbose=0).history["largest"] == [22]
