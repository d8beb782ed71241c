"""Files that the Keras of an older TensorFlow wrote are served as that Keras predicts."""

import pytest

from tests.support import keras_layers
from tests.support.installs import OLDER, python_of
from tests.support.keras_files import assert_served_as_predicted, python_with


@pytest.mark.parametrize("suffix", keras_layers.SUFFIXES)
@pytest.mark.parametrize("release", OLDER)
def test_built_in_layers(tmp_path, release, suffix):
    paths = [tmp_path / f"{group}{suffix}" for group in keras_layers.GROUPS]
    python = python_of(f"tensorflow-{release}")
    python_with("keras", "-m", "tests.support.keras_layers", "keras", *paths, python=python)
    for path in paths:
        assert_served_as_predicted(path)
