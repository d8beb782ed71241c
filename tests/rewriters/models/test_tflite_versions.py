"""What a quantized TFLite file says that it needs, against what TensorFlow's own tools say."""

import pytest
import tensorflow as tf
from tensorflow.lite.tools import flatbuffer_utils

import graphwright
from tests.graphs import normal
from tests.lite import converted
from tests.saved_models import save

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
    check = graphwright.Check(samples=[{"x": normal(*shape)}])
    graphwright.rewrite(original, f"tflite {step}", verify="off", check=check, output=path)
    settings = {"optimizations": [tf.lite.Optimize.DEFAULT]}
    if "float16" in step:
        settings["target_spec"] = tf.lite.TargetSpec(supported_types=[tf.float16])
    if "activations" in step:
        settings["representative_dataset"] = lambda: iter([[normal(*shape)]])
    assert needs(path.read_bytes()) == needs(converted(original, **settings))
