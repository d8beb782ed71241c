"""Keras files for tests. Keras 2 gets a process of its own, as importing it changes TensorFlow."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import graphwright
from tests.support.saved_models import in_python


def python_with(package, *arguments, python=sys.executable):
    """What a Python prints, in which `tf.keras` is that package."""
    settings = os.environ | {"TF_USE_LEGACY_KERAS": str(int(package == "tf_keras"))}
    command, root = [python, *map(str, arguments)], Path(__file__).parents[2]
    done = subprocess.run(command, capture_output=True, text=True, cwd=root, env=settings)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def assert_served_as_predicted(path, **options):
    """For a file with its inputs and predictions beside it, as `keras_layers` saves them."""
    graphwright.rewrite(path, "serving", verify="require", output=f"{path}.out", **options)
    answers = in_python(f"{path}.out", **np.load(f"{path}.inputs.npz"))
    with np.load(f"{path}.outputs.npz", allow_pickle=True) as expected:
        assert answers.keys() == set(expected)
        for key, value in expected.items():
            if value.dtype.kind == "f":
                np.testing.assert_allclose(answers[key], value, 1e-4, 1e-4, err_msg=key)
            else:
                np.testing.assert_array_equal(answers[key], value, key)
