"""Keras files, which the client exports. Each export takes a new process, so these are few."""

import json

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright._client.remote import RemoteBackend
from graphwright_protos.v1.rewriter_pb2 import Choice
from tests.graphs import refused, rewrite

X = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)


def model_of(*layers):
    return keras.Sequential([keras.Input((4,), name="x"), *layers])


def served(folder):
    loaded = tf.saved_model.load(folder)
    [answer] = loaded.signatures["serving_default"](x=tf.constant(X)).values()
    return answer


def as_keras_2(path, change):
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        change(config["config"]["layers"][-1]["config"])
        file.attrs.update(model_config=json.dumps(config), keras_version="2.2.4")


def test_a_keras_file_is_rewritten_through_a_server_and_verified(cli, server, tmp_path):
    model = model_of(keras.layers.Dense(3), keras.layers.BatchNormalization())
    model.compile("adam", lambda labels, predictions: predictions)  # Loading it would need code.
    model.save(path := tmp_path / "modèle 1.keras")
    flags = ["-o", tmp_path / "out", "-p", "inference", "--server", server]
    status, printed = cli("rewrite", path, *flags)
    assert (status, "signatures shared" in printed, "Verdict: equivalent" in printed) == (0, 1, 1)
    np.testing.assert_allclose(served(tmp_path / "out"), model(X), atol=1e-5)
    assert cli("verify", path, tmp_path / "out", "--server", server)[0] == 0
    with refused("UNSUPPORTED_FORMAT", "A server never opens a Keras file"):
        RemoteBackend(server).inspect({"m.keras": path.read_bytes()}, Choice())


def test_a_batch_takes_an_old_file_with_its_old_hard_sigmoid(cli, server, tmp_path):
    (tmp_path / "store").mkdir()
    model = model_of(keras.layers.Activation("hard_sigmoid"))
    model.save(tmp_path / "store/old.hdf5")
    model.save_weights(tmp_path / "store/old.weights.h5")
    as_keras_2(tmp_path / "store/old.hdf5", lambda config: None)
    flags = ["-o", tmp_path / "out", "-p", "inference", "--server", server]
    assert cli("batch", tmp_path / "store", *flags)[0] == 0
    expected = np.clip(0.2 * X + 0.5, 0, 1)
    np.testing.assert_allclose(served(tmp_path / "out/old.hdf5.savedmodel"), expected, atol=1e-6)


def test_an_old_file_that_keras_cannot_open_gets_the_cause(cli, tmp_path):
    model_of(keras.layers.Dense(3)).save(tmp_path / "m.h5")
    as_keras_2(tmp_path / "m.h5", lambda config: config.update(time_major=False))
    status, printed = cli("inspect", tmp_path / "m.h5")
    assert status == 2
    assert all(word in printed for word in ("2.2.4", "time_major", "tf_keras"))


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_the_code_in_a_file_never_runs(tmp_path, name):
    mark = tmp_path / "ran"
    layer = keras.layers.Lambda(
        lambda x, path: (__import__("os").makedirs(path, exist_ok=True), x)[1],
        arguments={"path": str(mark)},
    )
    model_of(layer).save(tmp_path / name)
    mark.rmdir()
    with refused("MALFORMED_MODEL", "Lambda layer, whose Python code is never run"):
        rewrite(tmp_path / name, "inference")
    assert not mark.exists()


def test_a_damaged_file_is_named():
    with pytest.raises(graphwright.InvalidInputError, match="cut short or damaged"):
        rewrite(b"\x89HDF\r\n\x1a\n\0", "inference")
