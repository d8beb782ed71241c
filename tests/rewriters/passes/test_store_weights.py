import functools
import math

import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import declined, ops, placeholder, rewrite, switch_merge_control_flow, v1
from tests.support.saved_models import (
    assert_serves_alike,
    matrix,
    meta_graph,
    save,
    save_v1,
    stored,
)

W, BIAS = matrix(64, 64), matrix(64)


def served(tmp_path, function, shape=(None, 64), pipeline="serving", **variables):
    original = save(tmp_path / "in", function, shape, **variables)
    result = rewrite(original, pipeline, output=tmp_path / "out", verify="require")
    assert_serves_alike(original, tmp_path / "out", x=matrix(*(size or 3 for size in shape)))
    return result, meta_graph(tmp_path / "out").graph_def


def guards(graph_def):
    nodes = (node for function in graph_def.library.function for node in function.node_def)
    return sum("_grappler_do_not_remove" in node.attr for node in nodes)


def test_folded_weights_and_the_originals_constants_are_stored_but_no_small_ones(tmp_path):
    table = np.arange(4096, dtype=np.int32)[::-1]

    def function(x, w, small):
        found = tf.gather(table, tf.argmax(x @ w * BIAS, 1))
        return tf.cast(found, tf.float32)[:, None] + x @ small

    served(tmp_path, function, pipeline="inference", w=W, small=matrix(64, 8))
    assert stored(tmp_path / "out") == [[64, 64], [4096]]


@pytest.mark.parametrize(
    "activation", [tf.identity, tf.nn.relu, lambda x: tf.nn.leaky_relu(x, 0.3)]
)
def test_a_product_of_stored_weights_is_left_for_tensorflow_to_fuse(tmp_path, activation):
    _, graph_def = served(tmp_path, lambda x, w: activation(x @ w + BIAS), w=W)
    assert (ops(graph_def)["MatMul"], "_FusedMatMul" in ops(graph_def)) == (1, False)
    assert not guards(graph_def)


def test_a_layer_of_rank_3_stays_as_unfused_as_it_was(tmp_path):
    _, graph_def = served(tmp_path, lambda x, w: tf.tensordot(x, w, 1) + BIAS, (None, 5, 64), w=W)
    assert ("_FusedMatMul" in ops(graph_def), guards(graph_def)) == (False, 1)


def test_a_product_that_had_no_bias_gains_none(tmp_path):
    _, graph_def = served(tmp_path, lambda x, w: tf.nn.relu(x @ w), w=W)
    assert "BiasAdd" not in ops(graph_def)


@pytest.mark.may_not_fire
def test_constants_can_be_kept_and_are_then_fused(tmp_path):
    pipeline = "serving(keep_constants=true)"
    _, graph_def = served(tmp_path, lambda x, w: x @ w + BIAS, pipeline=pipeline, w=W)
    assert (stored(tmp_path / "out"), ops(graph_def)["_FusedMatMul"]) == ([], 1)


@pytest.mark.may_not_fire
@pytest.mark.parametrize(("output", "last"), [("f.pb", ""), ("f.mlir", "lower_to_corert")])
def test_a_result_with_no_checkpoint_keeps_its_constants(tmp_path, output, last):
    original = save(tmp_path / "in", lambda x, w: x @ w, (None, 64), w=W)
    for form in ({"output": tmp_path / output}, {})[: 1 + bool(last)]:
        result = rewrite(original, f"inference {last}", **form)
        assert "VarHandleOp" not in {op.name for op in result.report.diff.after.ops}


def test_a_constant_that_tensorflow_expands_as_it_loads_stays(tmp_path):
    halves = matrix(64, 2048).astype(np.float16)
    pipeline = "inference(max_growth=0)"
    result, _ = served(
        tmp_path, lambda x: x @ tf.raw_ops.Cast(x=halves, DstT=tf.float32), pipeline=pipeline
    )
    assert any("in every call" in reason for reason in declined(result).values())
    assert stored(tmp_path / "out") == []


def test_constants_in_switch_loops_and_branches_are_stored(tmp_path):
    def repeated(step, start):
        return v1.while_loop(lambda i, _: i < 2, lambda i, v: (i + 1, step(v)), [0, start])[1]

    def make():
        x, (a, b, c) = placeholder("x", (None, 64)), matrix(3, 64, 64) / 8
        with switch_merge_control_flow():
            y = tf.cond(x[0, 0] > 0, lambda: repeated(lambda v: v @ a, x @ W), lambda: x)
            y = repeated(lambda v: repeated(lambda u: tf.tanh(u @ b), v) @ c, y)
        return {"serving_default": ({"x": x}, {"y": y})}

    original = save_v1(tmp_path / "in", make)
    rewrite(original, "inference", output=tmp_path / "out", verify="require")
    assert stored(tmp_path / "out") == [[64, 64]] * 4
    for sign in (1, -1):
        assert_serves_alike(original, tmp_path / "out", x=sign * abs(W))


def test_a_variable_in_a_scope_that_xla_compiles_is_stored(tmp_path):
    def make():
        x = placeholder("x", (None, 64))
        with tf.xla.experimental.jit_scope():
            y = x @ v1.get_variable("w", initializer=W)
        return {"serving_default": ({"x": x}, {"y": y})}

    original = save_v1(tmp_path / "in", make)
    rewrite(original, "serving", output=tmp_path / "out", verify="require")
    assert stored(tmp_path / "out") == [[64, 64]]
    assert_serves_alike(original, tmp_path / "out", x=W)


def in_a_loop(h, table):
    def step(i, v):
        return i + 1, tf.tanh(v @ tf.transpose(table) * 0.5) @ table

    return tf.while_loop(lambda i, _: i < 2, step, [0, h])[1]


@pytest.mark.parametrize(
    "head",
    [
        lambda h, table: tf.matmul(h, tf.stack([table]), transpose_b=True),
        lambda h, table: h @ tf.transpose(table),
        lambda h, table: tf.matmul(h * 0.125, table, transpose_b=True),
        lambda h, table: tf.matmul(h, tf.nn.l2_normalize(table, 1), transpose_b=True),
        lambda h, table: tf.matmul(h, table[:900], transpose_b=True),
        in_a_loop,
    ],
    ids=["stacked", "transposed", "scaled", "normalized", "sliced", "looped"],
)
def test_a_tied_table_is_stored_once(tmp_path, head):
    def function(x, table):
        return head(tf.gather(table, tf.argmax(x, 1)), table)

    _, graph_def = served(tmp_path, function, table=matrix(1000, 64) / 8)
    assert [math.prod(shape) for shape in stored(tmp_path / "out")] == [64_000]
    assert graph_def.ByteSize() < 20_000


def test_a_variable_that_each_call_widened_is_stored(tmp_path):
    halves = matrix(64, 2048).astype(np.float16)
    served(tmp_path, lambda x, w: x @ tf.cast(w, tf.float32), w=halves)
    assert stored(tmp_path / "out") == [[64, 2048]]


def test_many_small_weights_are_stored_though_a_few_stay(tmp_path):
    def chain(x, **weights):
        return functools.reduce(lambda v, w: tf.tanh(v @ w), weights.values(), x)

    for count, expected in ((4, 0), (40, 40)):
        weights = {f"w{n}": matrix(44, 44, seed=n) / 6 for n in range(count)}
        served(tmp_path / str(count), chain, (None, 44), **weights)
        assert len(stored(tmp_path / str(count) / "out")) == expected


def standardized(w):
    mean, variance = tf.nn.moments(w, [0])
    return (w - mean) * tf.math.rsqrt(variance + 1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x @ standardized(w),
        lambda x, w: x @ tf.nn.l2_normalize(w, 0),
        lambda x, w: tf.tanh(x @ w[:, :512]) * (x @ w[:, 512:]),
        lambda x, w: x @ (w + tf.constant(matrix(64, 2)) @ tf.constant(matrix(2, 1024))),
    ],
    ids=["standardized", "normalized", "gates", "low rank"],
)
def test_what_is_computed_from_a_weight_alone_is_stored_in_its_place(tmp_path, function):
    _, graph_def = served(tmp_path, function, pipeline="inference", w=matrix(64, 1024))
    assert sum(map(math.prod, stored(tmp_path / "out"))) == 64 * 1024
    assert not {"Rsqrt", "StridedSlice", "AddV2"} & set(ops(graph_def))


@pytest.mark.parametrize("dtype", [tf.int8, tf.uint8, tf.bfloat16])
def test_narrow_constants_are_stored(tmp_path, dtype):
    table = (abs(matrix(256, 64)) * 20).astype(dtype.as_numpy_dtype)

    def function(x):
        return tf.cast(tf.gather(table, tf.argmax(x, 1)), tf.float32)

    served(tmp_path, function, pipeline="inference")
    assert stored(tmp_path / "out") == [[256, 64]]
