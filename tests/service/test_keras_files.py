"""Keras files, which the client exports. Each export takes a new process, so these are few."""

import io
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright._client.remote import RemoteBackend
from graphwright._files.model_files import gather
from graphwright_rewriters.options import Options
from tests.support.graphs import normal, refused, rewrite, write_checkpoint
from tests.support.keras_files import assert_served_as_predicted, python_with
from tests.support.saved_models import in_python

X = normal(3, 4)
OWN_LAYERS = """
import keras
import tensorflow as tf

class Scale(keras.layers.Layer):
    def call(self, x):
        return x * {factor}

@keras.utils.register_keras_serializable("tests")
class Shift(tf.keras.layers.Layer):
    def call(self, x):
        return x + 1

def cube(x):
    return x**3
"""
KERAS_2_JOB = """
import runpy, sys
import numpy as np, tf_keras as keras
sys.modules["keras"] = keras
import graphwright

folder, layers = sys.argv[1], keras.layers
own = runpy.run_path(f"{folder}/layers.py")
ids, tags = keras.Input((None,), name="ids"), keras.Input((None,), name="tags")
words = layers.Embedding(5, 3, mask_zero=True)(ids)
both = layers.Concatenate()([words, layers.Embedding(5, 2)(tags)])
y = layers.Dense(2, own["cube"])(layers.SimpleRNN(3, "hard_sigmoid")(both))
model = keras.Model([ids, tags], own["Shift"]()(own["Scale"]()(y * 2)))
x = np.float32([[1, 4, 2, 0, 0]])
model.save(f"{folder}/store/m.h5")
np.savez(f"{folder}/store/m.h5.inputs.npz", ids=x, tags=x)
np.savez(f"{folder}/store/m.h5.outputs.npz", output_0=model.predict([x, x], verbose=0))

recurrent = layers.SimpleRNN(2, stateful=True, batch_input_shape=(1, 3, 1))
model = keras.Sequential([recurrent, layers.Lambda(lambda x: x * 2)])
history = model.history = object()
graphwright.Client(sys.argv[2]).rewrite(model, "serving", verify="require")
assert not recurrent.states[0].numpy().any() and model.history is history
"""


def model_of(*layers):
    return keras.Sequential([keras.Input((4,), name="x"), *layers])


def test_a_keras_file_is_rewritten_through_a_server_and_verified(cli, server, tmp_path):
    model = model_of(keras.layers.Dense(3), keras.layers.BatchNormalization())
    model.compile("adam", lambda labels, predictions: predictions)  # Loading it would need code.
    model.save(path := tmp_path / "modèle 1.keras")
    flags = ["-o", tmp_path / "out", "-p", "inference", "--server", server]
    status, printed = cli("rewrite", path, *flags)
    assert (status, "1 signature shared" in printed, "Verdict: equivalent" in printed) == (0, 1, 1)
    np.testing.assert_allclose(in_python(tmp_path / "out", x=X)["output_0"], model(X), atol=1e-5)
    assert cli("verify", path, tmp_path / "out", "--server", server)[0] == 0
    with refused("UNSUPPORTED_FORMAT", "A server never opens a Keras file"):
        RemoteBackend(server).inspect({"m.keras": path.read_bytes()}, Options())


def test_augmentation_is_off_and_a_checkpoint_beside_is_no_concern(cli, tmp_path):
    layers = keras.layers
    nested = keras.Sequential([layers.RandomFlip(), layers.Dropout(0.5)])
    stack = layers.Reshape((2, 2, 1)), nested, layers.RandomRotation(0.4), layers.Dense(2)
    (model := model_of(*stack)).save(tmp_path / "m.keras")
    write_checkpoint(tmp_path / "older", {"w": [1.0]})
    status, printed = cli("rewrite", tmp_path / "m.keras", "-p", "serving", "-o", tmp_path / "out")
    assert (status, "--checkpoint" in printed) == (0, False)
    answer = in_python(tmp_path / "out", x=X)["output_0"]
    np.testing.assert_allclose(answer, model.predict(X, verbose=0), atol=1e-5)


def test_the_same_file_gives_the_same_request(tmp_path):
    stack = (keras.layers.Dropout(0.5), *(keras.layers.Dense(2) for _ in range(4)))
    model_of(*stack).save(tmp_path / "m.keras")
    first, second = (gather(tmp_path / "m.keras") for _ in range(2))
    assert first == second


def test_keras_2_opens_its_own_models_with_the_layers_of_a_plugin(cli, server, tmp_path):
    (store := tmp_path / "store").mkdir()
    (plugin := tmp_path / "layers.py").write_text(OWN_LAYERS.format(factor=3))
    python_with("tf_keras", "-c", KERAS_2_JOB, tmp_path, server)
    assert_served_as_predicted(store / "m.h5", plugins=[plugin])
    status, printed = cli("inspect", store / "m.h5")
    assert (status, "--plugin FILE.py" in printed) == (2, True)
    status, printed = cli("inspect", store / "m.h5", "--plugin", plugin, "--server", server)
    assert (status, "A request cannot load a plug-in" in printed) == (2, True)


def test_a_batch_follows_a_plugin_and_fails_a_wrong_export(cli, tmp_path):
    (store := tmp_path / "store").mkdir()
    (plugin := tmp_path / "layers.py").write_text(OWN_LAYERS.format(factor=3))
    own = runpy.run_path(plugin)
    model_of(own["Scale"](), own["Shift"](), keras.layers.Lambda(own["cube"])).save(
        store / "m.keras"
    )
    command = ["batch", store, "-o", tmp_path / "out", "--plugin", plugin, "--workers", 1]
    assert cli(*command)[0] == 0
    answers = in_python(tmp_path / "out/m.keras.savedmodel", x=X)
    np.testing.assert_allclose(answers["output_0"], (X * 3 + 1) ** 3, rtol=1e-5)
    plugin.write_text(OWN_LAYERS.format(factor="(3 if x.shape[0] else 4)"))
    status, printed = cli(*command)
    assert status != 0
    assert "does not give what Keras predicts" in " ".join(printed.split())


@pytest.mark.very_slow
def test_without_keras_2_the_error_gives_the_command(tmp_path):
    python_with("tf_keras", "-m", "tests.support.keras_layers", "tf_keras", tmp_path / "tokens.h5")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "job"], check=True)
    [site] = (tmp_path / "job").glob("lib/*/site-packages")
    for entry in Path(tf.__file__).parents[1].iterdir():
        if not entry.name.startswith("tf_keras"):
            (site / entry.name).symlink_to(entry)
    command = [tmp_path / "job/bin/python", "-m", "graphwright", "inspect", tmp_path / "tokens.h5"]
    done = subprocess.run(command, capture_output=True, text=True)
    release = tf.__version__.rpartition(".")[0]
    assert f"pip install --no-deps 'tf-keras=={release}.*'" in done.stderr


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


def test_a_large_archive_is_known_by_its_listing():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("model.weights.h5", bytes(3 << 20))
        archive.writestr("config.json", "{}")
    with refused("MALFORMED_MODEL", "cut short or damaged"):
        rewrite(content.getvalue(), "inference")
