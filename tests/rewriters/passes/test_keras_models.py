"""The `inference` preset on frozen Keras 3 models, and the runtimes that must read the result."""

import functools

import cv2
import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import rewrite, run, v1
from tests.support.keras_models import IMAGE, MODELS, after_grappler, frozen, node_count, unfolded
from tests.support.passes import changes

pytestmark = pytest.mark.slow


@functools.cache
def before_and_after(name):
    graph_def = frozen(MODELS[name])
    return graph_def, rewrite(graph_def, "inference", outputs=["Identity"], verify="require").model


@pytest.mark.parametrize("name", ["MobileNetV2", "transformer", "LSTM"])
def test_no_more_nodes_than_grappler_leaves(name):
    before, after = before_and_after(name)
    assert node_count(after) <= node_count(after_grappler(before))


def test_no_scale_or_shift_follows_a_convolution():
    before, after = before_and_after("MobileNetV2")
    assert unfolded(rewrite(before, "fold_constants prune", outputs=["Identity"]).model)
    assert not unfolded(after)


def with_tflite(path, image):
    converter = v1.lite.TFLiteConverter.from_frozen_graph(
        str(path), ["x"], ["Identity"], {"x": image.shape}
    )
    interpreter = tf.lite.Interpreter(model_content=converter.convert())
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], image)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def with_opencv(path, image):
    network = cv2.dnn.readNetFromTensorflow(str(path))
    network.setInput(np.ascontiguousarray(image.transpose(0, 3, 1, 2)))
    return network.forward()


@pytest.mark.parametrize("runtime", [with_tflite, with_opencv])
@pytest.mark.may_not_fire
def test_another_runtime_agrees_with_tensorflow(runtime, tmp_path):
    before, after = before_and_after("MobileNetV2")
    assert len(after.node) < len(before.node) / 2
    path = tmp_path / "model.pb"
    path.write_bytes(after.SerializeToString())
    images = np.random.default_rng(1).normal(size=(2, *IMAGE)).astype(np.float32)
    expected = run(before, "Identity:0", x=images)
    assert abs(expected[0] - expected[1]).max() > 1e-2, "the model must respond to its input"
    np.testing.assert_allclose(runtime(path, images), expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "gone"),
    [("transformer", "Maximum"), ("ranking", "MatMul")],
)
def test_serving_leaves_no_plain_layer(name, gone):
    result = rewrite(before_and_after(name)[1], "serving", outputs=["Identity"], verify="require")
    assert gone not in {node.op for node in result.model.node}


def test_mobilenet_keeps_nan_with_one_rectifier_apart():
    before = before_and_after("MobileNetV2")[0]
    result = rewrite(before, "serving", outputs=["Identity"], verify="require")
    found = changes(result)
    assert (found["rectifiers guarded"], found["rectifiers covered by a test for NaN"]) == (1, 34)
