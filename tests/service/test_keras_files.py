"""Keras files, which the client exports. Each export takes a new process, so these are few."""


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
