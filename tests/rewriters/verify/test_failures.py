"""A result that alone crashes, hangs or cannot be loaded is different."""

import signal

import jax
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import graphwright
from graphwright import Check
from graphwright_rewriters.formats.serving import warm_up
from graphwright_rewriters.isolation import sandbox
from tests.support import child_calls
from tests.support.graphs import (
    DIFFERENT,
    EQUIVALENT,
    checked,
    compare,
    endless,
    nodes,
    of_x,
    placeholder,
    rewrite,
    weights,
)
from tests.support.lite import converted
from tests.support.plugins import write_plugin
from tests.support.saved_models import save, save_v1

IMAGE = (None, 6, 6, 3)
ON = "default settings, oneDNN on"


def depthwise(add):
    """TensorFlow fuses it with a `BiasAdd`, and oneDNN's kernel then aborts on the padding."""
    padding = [[0, 0], [1, 1], [1, 1], [0, 0]]
    return lambda x: add(
        tf.nn.depthwise_conv2d(x, weights(3, 3, 3, 1), [1] * 4, padding), weights(3)
    )


def subtract(x, bias):
    return x - -tf.get_static_value(bias)


def test_a_pass_whose_result_aborts_tensorflow_is_named(tmp_path):
    body = "return build.op('BiasAdd', match.x, build.constant(-match.c))"
    plugin = write_plugin(tmp_path, body, 'op("Sub", "x", constant("c"))')
    with pytest.raises(graphwright.ModelsDifferError, match=r"The pass mine.*crashes") as caught:
        checked(of_x(depthwise(subtract), IMAGE), "prune mine prune", plugins=[plugin])
    assert caught.value.verification.difference.runtime == ON
    assert "End the pipeline with guard_fusions" in str(caught.value)


def test_a_budget_excuses_no_crash():
    def lossy(x):
        return depthwise(tf.nn.bias_add)(x) * 1.01

    found = compare(depthwise(subtract), lossy, IMAGE, check=Check(max_error=0.1))
    assert (found.verdict, "crashes" in found.reason) == (DIFFERENT, True)


def test_a_crash_of_the_original_too_is_a_note():
    found = compare(depthwise(tf.nn.bias_add), depthwise(tf.nn.bias_add), IMAGE)
    assert (found.verdict, "crashes TensorFlow" in found.notes[0]) == (EQUIVALENT, True)


def test_a_result_that_crashes_with_the_optimizers_off_is_different():
    """The fused kernel divides by the size of an empty image."""
    padding = [[0, 0], [2, 2], [2, 2], [0, 0]]

    def model(shape):
        return of_x(
            lambda x: tf.nn.relu(tf.nn.conv2d(x, weights(3, 3, 3, 4), 1, padding) + weights(4)),
            shape,
        )

    fused = rewrite(model((1, 4, 4, 3)), "serving(drop_nan=true)", outputs="y").model
    nodes(fused)["x"].attr["shape"].shape.dim[1].size = -1
    found = graphwright.verify(model((1, None, 4, 3)), fused)
    assert (found.difference.runtime, "crashes" in found.reason) == ("optimizers off", True)


def test_a_result_that_never_ends_is_different():
    found = compare(tf.identity, endless, check=Check(max_seconds=8))
    assert (found.verdict, "gives no answer" in found.reason) == (DIFFERENT, True)


def test_a_tflite_file_that_never_ends_is_different(tmp_path):
    def forever(x):
        return tf.while_loop(lambda v: v[0, 0] < np.inf, lambda v: [tf.tanh(v)], [x])[0]

    (tmp_path / "m.tflite").write_bytes(converted(save(tmp_path / "b", forever, (2, 4))))
    original = save(tmp_path / "a", tf.tanh, (2, 4))
    found = graphwright.verify(original, tmp_path / "m.tflite", check=Check(max_seconds=8))
    assert (found.verdict, "gives no answer" in found.reason) == (DIFFERENT, True)


def test_an_hlo_module_that_never_ends_is_different(tmp_path):
    def forever(x):
        return jax.lax.while_loop(lambda v: v[0] != 7, jax.numpy.tanh, x)

    for name, function in (("a", jax.numpy.tanh), ("b", forever)):
        module = jax.jit(function).lower(np.ones(4, np.float32)).compiler_ir("hlo")
        (tmp_path / f"{name}.hlo").write_text(module.as_hlo_text())
    found = graphwright.verify(tmp_path / "a.hlo", tmp_path / "b.hlo", check=Check(max_seconds=12))
    assert (found.verdict, "gives no answer" in found.reason) == (DIFFERENT, True)


def test_only_a_crash_from_inside_is_blamed_on_what_runs():
    assert child_calls.in_checker(child_calls.die_of, signal.SIGSEGV) == "crashed"
    for number in (signal.SIGKILL, signal.SIGUSR1):
        with pytest.raises(sandbox.CrashedError):
            child_calls.in_checker(child_calls.die_of, number)


def compiled(x):
    return tf.function(tf.tanh, jit_compile=True, autograph=False)(x)


@pytest.mark.parametrize("size", [1, 5 << 18], ids=["small", "large"])
def test_a_result_that_alone_needs_xla_is_different(tmp_path, size):
    first, second = (
        save(tmp_path / name, lambda x, w, f=f: f(x) + w[0], w=np.ones(size, np.float32))
        for name, f in (("plain", tf.tanh), ("compiled", compiled))
    )
    found = graphwright.verify(first, second)
    assert (found.verdict, "needs XLA" in found.reason) == (DIFFERENT, True)
    found = graphwright.verify(second, second)
    assert (found.verdict, "needs XLA" in found.notes[0]) == (EQUIVALENT, True)


def test_a_pipeline_may_ask_for_xla(tmp_path):
    model = save(tmp_path / "m", lambda x, w: tf.tanh(x @ w) * x + 1, (2, 4), w=weights(4, 4))
    found = checked(model, "serving compile_with_xla", outputs=[]).report.verification
    assert "--xla_cpu_compilation_enabled" in found.notes[0]


def test_warm_up_requests_are_replayed(tmp_path):
    def model(name, key="x", value=None):
        folder = save(tmp_path / name, lambda x: tf.debugging.check_numerics(x, "bad"))
        if value is not None:
            request = "serving_default", {key: tf.make_tensor_proto([[value] * 4], tf.float32)}
            (folder / warm_up.FILE_NAME).parent.mkdir()
            (folder / warm_up.FILE_NAME).write_bytes(warm_up.write([request]))
        return folder

    bare, good, bad = model("bare"), model("good", value=1), model("bad", value=np.inf)
    assert graphwright.verify(bare, good).verdict == EQUIVALENT
    assert graphwright.verify(bad, bad).verdict == EQUIVALENT
    for first, second in ((bare, bad), (good, bad), (good, model("misfit", "z", 1))):
        found = graphwright.verify(first, second)
        assert (found.verdict, "warm-up" in found.reason) == (DIFFERENT, True)


@pytest.mark.parametrize("fault", ["gone", "unfed"])
def test_a_signature_that_the_loader_refuses_is_a_difference(tmp_path, fault):
    def make():
        x = placeholder("x", (None, 4))
        y = tf.negative(tf.tanh(x, name="hidden"))
        return {"serving_default": ({"x": x}, {"y": y})}

    first, second = (save_v1(tmp_path / name, make) for name in "ab")
    stored = SavedModel.FromString((second / "saved_model.pb").read_bytes())
    graph = stored.meta_graphs[0].graph_def
    hidden = next(node for node in graph.node if node.name == "hidden")
    hidden.CopyFrom(graph.node[0])
    hidden.name = "hidden"
    if fault == "gone":
        del graph.node[0]
    (second / "saved_model.pb").write_bytes(stored.SerializeToString())
    with pytest.raises(Exception, match=r"x:0|hidden"):
        tf.saved_model.load(second)
    found = graphwright.verify(first, second, inputs=["hidden"])
    assert (found.verdict, "cannot be loaded" in found.reason) == (DIFFERENT, True)
