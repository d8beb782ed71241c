import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from graphwright import Check
from tests.support.graphs import APPROXIMATE, normal, rewrite
from tests.support.lite import under_litert
from tests.support.saved_models import in_python, save

WIDTH = 16
WEIGHTS = {name: normal(WIDTH, WIDTH, seed=seed) / 4 for seed, name in enumerate("qkv")}


def attention(x, q, k, v):
    """A token whose first feature is negative is padding."""
    mask = tf.cast(x[:, None, :, 0] < 0, tf.float32) * -10000
    scores = tf.matmul(x @ q, x @ k, transpose_b=True) / 4 + mask
    return tf.nn.softmax(scores) @ (x @ v)


def sentences(seed):
    x = np.random.default_rng(seed).uniform(-1, 1, (64, 8, WIDTH)).astype(np.float32)
    x[:, :, 0] = np.where(np.arange(8) < 6, 1, -1)
    return x


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save(tmp_path_factory.mktemp("attention") / "in", attention, (None, 8, WIDTH), **WEIGHTS)


def rewritten(model, path, pipeline="tflite quantize_activations", **budget):
    """The report, and the file's RMS error on inputs that Graphwright has not seen."""
    check, x = Check(samples=[{"x": sentences(0)}], **budget), sentences(1)
    report = rewrite(model, pipeline, verify="require", check=check, output=path).report
    old, new = in_python(model, x=x)["y"], under_litert(path, x=x)["y"]
    return report, np.linalg.norm(new - old) / np.linalg.norm(old)


def int8_products(path):
    """How many weights belong to products that read and write int8."""
    file = Interpreter(str(path))
    tensors = {tensor["index"]: tensor for tensor in file.get_tensor_details()}
    products = (op for op in file._get_ops_details() if op["op_name"] == "FULLY_CONNECTED")
    whole = (op for op in products if tensors[op["outputs"][0]]["dtype"] == np.int8)
    return sum(tensors[op["inputs"][1]]["shape"].prod() for op in whole)


def test_a_mask_keeps_attention_in_float_and_the_layers_in_int8(model, tmp_path):
    path, again = tmp_path / "m.tflite", tmp_path / "again.tflite"
    assert rewritten(model, path, max_error=9)[1] > 0.1
    report, error = rewritten(model, path)
    assert report.verification.verdict == APPROXIMATE
    assert 0 < error < 0.02 and int8_products(path) == 3 * WIDTH**2
    rewritten(model, again, report.pipeline)
    assert again.read_bytes() == path.read_bytes()
