"""The runtime that a TFLite file says that it needs, and the one that checks it."""

import os
import subprocess
import sys

import pytest
import tensorflow as tf
from tensorflow.lite.tools import flatbuffer_utils

import graphwright
from tests.support.graphs import normal
from tests.support.lite import converted
from tests.support.saved_models import save

IMAGE = (1, 4, 4, 16)
MODELS = {
    "dense": (lambda x, w: x @ w, (1, 64), (64, 32)),
    "convolution": (lambda x, w: tf.nn.conv2d(x, w, 1, "SAME"), IMAGE, (3, 3, 16, 8)),
}


def needs(content):
    model = flatbuffer_utils.convert_bytearray_to_object(content)
    [stated] = (m.buffer for m in model.metadata if m.name == b"min_runtime_version")
    versions = {(code.builtinCode, code.version) for code in model.operatorCodes}
    return bytes(model.buffers[stated].data), versions


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("dense", "quantize_weights"),
        ("convolution", "quantize_weights"),
        ("convolution", "quantize_weights(dtype=float16)"),
        ("convolution", "quantize_activations"),
    ],
)
def test_it_states_what_the_converter_would(tmp_path, name, step):
    model, shape, sizes = MODELS[name]
    original, path = save(tmp_path / "in", model, shape, w=normal(*sizes)), tmp_path / "m.tflite"
    check = graphwright.Check(samples=[{"x": normal(*shape)}], max_error=1)
    graphwright.rewrite(original, f"tflite {step}", check=check, output=path)
    settings = {"optimizations": [tf.lite.Optimize.DEFAULT]}
    if "float16" in step:
        settings["target_spec"] = tf.lite.TargetSpec(supported_types=[tf.float16])
    if "activations" in step:
        settings["representative_dataset"] = lambda: iter([[normal(*shape)]])
    assert needs(path.read_bytes()) == needs(converted(original, **settings))


def test_a_wrong_conversion_is_withheld_without_the_litert_extra(tmp_path):
    # The converter takes an input of unknown rank for a scalar, and so drops the broadcast.
    save(tmp_path / "in", lambda x: x * tf.ones([2, 3]), shape=None)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['ai_edge_litert'] = None")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, "-m", "graphwright", "rewrite", "in", "-p", "", "-o", "m.tflite"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, "Pass at fault: TFLite" in done.stdout) == (1, True), done
    assert not (tmp_path / "m.tflite").exists()
