import numpy as np
import pytest
import tensorflow as tf

from tests.support.control_flow import PLACES
from tests.support.default_settings import deployed_answers
from tests.support.graphs import (
    APPROXIMATE,
    EQUIVALENT,
    checked,
    declined,
    nodes,
    normal,
    of_x,
    ops,
    placeholder,
    run,
    switch_merge_control_flow,
    v1,
)
from tests.support.saved_models import in_python, in_session, meta_graph, save, save_v1, stored

W, X = normal(128, 256), normal(3, 128, seed=1)


def dense(weights):
    return of_x(lambda x: x @ tf.constant(weights, name="w"), (None, len(weights)))


def share(actual, expected):
    return abs(actual - expected).max() / abs(expected).max()


@pytest.mark.parametrize(("dtype", "times", "error"), [("int8", 3.6, 0.02), ("float16", 1.9, 1e-3)])
def test_the_file_shrinks_and_the_answers_are_close(dtype, times, error):
    result = checked(before := dense(W), f"quantize_weights(dtype={dtype})")
    assert before.ByteSize() / result.model.ByteSize() > times
    assert 0 < share(run(result.model, "y:0", x=X), X @ W) < error
    assert result.report.verification.verdict == APPROXIMATE


@pytest.mark.parametrize("axis", [0, 1])
def test_each_channel_gets_its_own_range_where_that_is_closer(axis):
    scales = np.expand_dims(np.geomspace(1e-3, 1, W.shape[axis], dtype=np.float32), 1 - axis)
    after = checked(dense(W * scales), "quantize_weights").model
    assert nodes(after)["w"].attr["axis"].i == axis
    assert abs(run(after, "w:0") / scales - W).max() < 0.02
    whole = checked(dense(W * scales), "quantize_weights(per_channel=false)").model
    assert (nodes(whole)["w"].attr["mode"].s, "axis" in nodes(whole)["w"].attr) == (
        b"MIN_FIRST",
        False,
    )


@pytest.mark.parametrize(
    "weights",
    [np.full((64, 64), 3.0) + np.eye(64) * 1e-6, np.eye(64), -1 - abs(W[:64, :64]), W[:64] * 1e-20],
    ids=["narrow", "sparse", "negative", "tiny"],
)
@pytest.mark.parametrize("per_channel", ["true", "false"])
def test_odd_ranges_are_kept(weights, per_channel):
    after = checked(
        dense(np.float32(weights)), f"quantize_weights(per_channel={per_channel})"
    ).model
    assert share(run(after, "w:0"), weights) < 0.005


@pytest.mark.parametrize("place", PLACES)
def test_it_works_in_any_place(place):
    before, x = of_x(PLACES[place](lambda x: x @ (W[:, :128] / 8)), (None, 128)), abs(X)
    after = checked(before, "quantize_weights").model
    assert ops(after)["Dequantize"] == 1
    assert share(run(after, "y:0", x=x), run(before, "y:0", x=x)) < 0.03


@pytest.mark.slow
def test_default_settings_give_the_same():
    after = checked(dense(W), "inference quantize_weights").model
    for answer in deployed_answers({"": (after, X)})[""].values():
        np.testing.assert_allclose(answer.value, run(after, "y:0", x=X), atol=1e-3)


@pytest.mark.parametrize(
    "pipeline",
    ["quantize_weights", "quantize_weights(per_channel=false)", "quantize_weights(dtype=float16)"],
)
def test_only_the_rows_of_a_large_table_are_widened(pipeline):
    table = normal(21_000, 128) * np.geomspace(0.1, 1, 21_000, dtype=np.float32)[:, None]
    before = of_x(lambda x: tf.gather(tf.identity(table), x), (None,), tf.int32)
    after = checked(before, pipeline).model
    assert ("Dequantize" in ops(after), nodes(after)["GatherV2/rows"].op) == (False, "GatherV2")
    assert share(run(after, "y:0", x=[0, 20_999]), table[[0, -1]]) < 0.01


@pytest.mark.parametrize("pipeline", ["quantize_weights", "serving quantize_weights"])
def test_a_saved_models_variables_are_quantized(tmp_path, pipeline):
    weights, folder = normal(128, 2048), tmp_path / "out"
    original = save(tmp_path / "in", lambda x, w: tf.nn.relu(x @ w + 1), (None, 128), w=weights)
    diff = checked(original, pipeline, outputs=[], output=folder).report.diff
    assert diff.before.bytes / diff.after.bytes > 3.5
    for load in (in_python, in_session):
        assert 0 < share(load(folder, x=X)["y"], np.maximum(X @ weights + 1, 0)) < 0.02


@pytest.mark.parametrize(("dtype", "target"), [("int8", "x86"), ("float16", "portable")])
def test_a_saved_model_widens_each_weight_for_its_layer_and_keeps_no_copy(tmp_path, dtype, target):
    def model(x, table, a, b):
        return tf.tanh((x + tf.gather(table, [0, 5, 9])) @ a + 1) @ b

    weights, folder = {"table": W.T, "a": W / 16, "b": normal(256, 64)}, tmp_path / "out"
    original = save(tmp_path / "in", model, (None, 128), **weights)
    checked(
        original,
        f"serving quantize_weights(dtype={dtype})",
        outputs=[],
        target=target,
        output=folder,
    )
    for load in (in_python, in_session):
        assert 0 < share(load(folder, x=X)["y"], model(X, **weights).numpy()) < 0.03
    graph_def = meta_graph(folder).graph_def
    assert graph_def.ByteSize() < 30_000 and len(stored(folder)) >= 2
    body = [node for function in graph_def.library.function for node in function.node_def]
    assert [node.input[-1][0] for node in body if node.op == "Cast"].count("^") == 2
    kernels = [node for node in body if node.op.startswith("_Mkl")]
    assert [node.attr["is_filter_const"].b for node in kernels] == [False] * 2 * (target == "x86")


def test_stored_weights_are_widened_in_branches_in_loops_and_for_several_readers(tmp_path):
    def make():
        x, (a, b, c) = placeholder("x", (None, 128)), normal(3, 128, 128) / 12
        with switch_merge_control_flow():
            y = tf.cond(x[0, 0] > 0, lambda: x @ a, lambda: x)
            y = v1.while_loop(lambda i, _: i < 2, lambda i, v: (i + 1, v @ b), [0, y])[1]
        shared = tf.constant(c)
        return {"serving_default": ({"x": x}, {"y": tf.tanh(y @ shared) @ shared})}

    original, folder = save_v1(tmp_path / "in", make), tmp_path / "out"
    checked(original, "inference quantize_weights", outputs=[], output=folder)
    assert stored(folder) == [[128, 128]] * 3
    for x in (X, -X):
        for load in (in_python, in_session):
            assert 0 < share(load(folder, x=x)["y"], in_session(original, x=x)["y"]) < 0.05


@pytest.mark.parametrize("arguments", ["keep=w", "minimum_size=40000"])
def test_with_nothing_quantized_the_result_is_equivalent(arguments):
    result = checked(dense(W), f"quantize_weights({arguments}) quantize_weights(keep=w)")
    assert declined(result) == {"w": "it is kept in float"}
    assert result.report.verification.verdict == EQUIVALENT


def test_a_weight_on_a_gpu_is_widened_on_its_host():
    after = checked(dense(W), "set_device(device=/job:ps/gpu:1) quantize_weights").model
    assert (nodes(after)["w"].op, nodes(after)["w"].device) == ("Dequantize", "/job:ps")
