"""Every built-in layer of Keras 3 and Keras 2, in both formats, is served as it predicts."""

import zipfile

import h5py
import keras
import pytest

from tests.support import keras_layers
from tests.support.keras_files import assert_served_as_predicted, python_with


def test_no_layer_of_keras_3_is_left_out():
    assert keras_layers.uncovered(keras) == []


@pytest.mark.very_slow
def test_no_layer_of_keras_2_is_left_out():
    assert python_with("tf_keras", "-m", "tests.support.keras_layers", "tf_keras").split() == []


@pytest.mark.very_slow
@pytest.mark.parametrize("group", keras_layers.GROUPS)
@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_built_in_layers(tmp_path, package, group):
    paths = [tmp_path / f"{group}{suffix}" for suffix in keras_layers.SUFFIXES]
    python_with(package, "-m", "tests.support.keras_layers", package, *paths)
    for path in paths:
        assert_served_as_predicted(path)


@pytest.mark.very_slow
def test_an_application_of_keras_2(tmp_path):
    script = """if True:
        import sys, numpy as np, tf_keras as keras
        model = keras.applications.MobileNetV3Small((64, 64, 3), weights=None, include_top=False)
        x = np.random.default_rng(0).uniform(0, 255, (8, 64, 64, 3)).astype("f")
        for layer in model.layers:
            layer.momentum = 0  # One batch then sets the statistics, so that the output moves.
        model(x, training=True)
        model.save(path := sys.argv[1])
        np.savez(f"{path}.inputs.npz", **{model.input.name: x})
        np.savez(f"{path}.outputs.npz", output_0=model.predict(x))
    """
    python_with("tf_keras", "-c", script, tmp_path / "m.h5")
    assert_served_as_predicted(tmp_path / "m.h5")


@pytest.mark.very_slow
def test_a_file_that_keras_2_wrote_on_windows(tmp_path):
    python_with(
        "tf_keras", "-m", "tests.support.keras_layers", "tf_keras", path := tmp_path / "masks.keras"
    )
    with zipfile.ZipFile(path) as archive:
        archive.extractall(tmp_path)
        names = archive.namelist()
    with h5py.File(tmp_path / "model.weights.h5", "r+") as file:
        for name in list(file["layers"]):
            file.move(f"layers/{name}", f"layers\\{name}")
    with zipfile.ZipFile(path, "w") as archive:
        for name in names:
            archive.write(tmp_path / name, name)
    assert_served_as_predicted(path)
