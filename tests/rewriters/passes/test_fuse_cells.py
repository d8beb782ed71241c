import importlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tests.support.graphs import all_nodes, declined, normal, ops, rewrite, weights
from tests.support.passes import changes
from tests.support.recurrent import (
    STYLES,
    assert_same_on,
    gru,
    joined,
    loop_graph,
    lstm,
    optimized,
    recur,
    unrolled,
    variables_of,
)
from tests.support.saved_models import assert_serves_alike, in_python, meta_graph, save, stored

LARGE_BATCH = 600


def fused(function, *arguments, **options):
    before = loop_graph(function, *arguments, **options)
    result = optimized(before, "fuse_cells")
    return before, result.model, changes(result)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    "options", [{}, {"spelling": "joined"}, {"spelling": "eight"}, {"peepholes": True}]
)
def test_an_lstm_is_known_however_it_is_spelled(options, style):
    before, after, counts = fused(lambda x: joined(recur(lstm(**options), x)), style=style)
    assert counts["LSTM loops fused"] == ops(after)["BlockLSTMV2"] == 1
    assert_same_on(before, after, (11, 2), (1, 1), (3, 0), (2, LARGE_BATCH))


def test_with_known_sizes_no_loop_is_left():
    before, after, _ = fused(lambda x: joined(recur(lstm(), x)), (5, 2, 3))
    assert variables_of(after) == []
    assert_same_on(before, after, (5, 2))


def test_no_steps_give_the_initial_states():
    before, after, _ = fused(lambda x: joined(recur(lstm(), x)[1:]))
    assert_same_on(before, after, (0, 2), (2, 2))


MASKS = {
    "anywhere": lambda x: {"keeps": lambda t, flags=x[..., :1] > 0: flags[t]},
    "zeros for it": lambda x: {"keeps": lambda t, flags=x[..., :1] > 0: flags[t], "filler": 0.0},
    "lengths": lambda x: {"keeps": tf.range(tf.shape(x)[1])[:, None].__gt__},
    "fewer steps": lambda x: {"steps": (tf.shape(x)[0] + 1) // 2},
}


@pytest.mark.parametrize("name", MASKS)
def test_masks_keep_their_meaning(name):
    before, after, counts = fused(lambda x: joined(recur(lstm(), x, **MASKS[name](x))))
    assert counts["LSTM loops fused"] == 1
    assert_same_on(before, after, (11, 6), (1, 1), (1, 5), (3, 0))


def test_nan_in_a_masked_step_goes_nowhere():
    def function(x):
        flags = x[..., :1] > 0
        return joined(recur(lstm(), tf.where(flags, x, np.nan), keeps=lambda t: flags[t]))

    before, after, _ = fused(function)
    assert_same_on(before, after, (9, 4))


def test_a_state_of_one_row_is_broadcast():
    def function(x):
        starts = [x[0, :1, :1] + weights(1, 4, seed=n) for n in range(2)]
        return joined(recur(lstm(), x, starts=starts))

    before, after, _ = fused(function)
    assert_same_on(before, after, (4, 3), (4, 1))


def test_an_unrolled_lstm_becomes_one_kernel():
    before, after, counts = fused(
        lambda x: joined(unrolled(lstm(spelling="joined"), x)), (5, None, 3)
    )
    assert (counts["LSTM cells fused"], ops(after)["BlockLSTMV2"]) == (5, 1)
    assert_same_on(before, after, (5, 2), (5, 0), (5, LARGE_BATCH))


@pytest.mark.parametrize("spelling", ["joined", "two"])
def test_unrolled_layers_of_one_width_each_get_their_kernel(spelling):
    def function(x):
        return unrolled(lstm(4, spelling=spelling), unrolled(lstm(spelling=spelling), x)[0])[0]

    before, after, _ = fused(function, (3, None, 3))
    assert ops(after)["BlockLSTMV2"] == 2
    assert_same_on(before, after, (3, 2), (3, LARGE_BATCH))


@pytest.mark.parametrize("batch", [None, 2])
def test_an_unrolled_gru_keeps_its_ops_for_a_large_batch(batch):
    before, after, _ = fused(lambda x: joined(unrolled(gru(resets_after=False), x)), (5, batch, 3))
    assert (ops(after)["GRUBlockCell"], "Sigmoid" in ops(after)) == (5, not batch)
    assert_same_on(before, after, (5, 2), (5, batch or LARGE_BATCH))


def test_steps_that_read_their_own_output_are_fused_one_by_one():
    def function(x):
        cell, row = lstm(4, 4), x[0] @ weights(3, 4)
        h = c = tf.cos(row)
        for _ in range(3):
            h, c = cell(row, h, c)
            row = tf.sin(h)
        return h

    before, after, _ = fused(function, (1, 2, 3))
    assert ops(after)["BlockLSTMV2"] == 3
    assert_same_on(before, after, (1, 2))


@pytest.mark.parametrize("style", STYLES)
def test_a_gru_that_resets_first_gets_its_kernel(style):
    before, after, _ = fused(lambda x: joined(recur(gru(resets_after=False), x)), style=style)
    # The separate ops stay for a large batch.
    assert ops(after)["GRUBlockCell"] == ops(after)["Sigmoid"] == 1
    assert_same_on(before, after, (11, 2), (1, 1), (3, 0), (2, LARGE_BATCH))


@pytest.mark.parametrize(
    ("version", "layer", "options", "batch", "kernel"),
    [
        (2, "LSTM", {"dropout": 0.1, "recurrent_dropout": 0.1}, None, "BlockLSTMV2"),
        (3, "LSTM", {"unroll": True}, None, "BlockLSTMV2"),
        (2, "GRU", {"reset_after": False}, 2, "GRUBlockCell"),
    ],
)
def test_other_layers_of_keras(version, layer, options, batch, kernel):
    library = keras if version == 3 else importlib.import_module("tf_keras")
    model = getattr(library.layers, layer)(4, **options)
    model.build((batch, 5, 3))
    function = tf.function(lambda x: tf.identity(model(x), "y"), autograph=False)
    traced = function.get_concrete_function(tf.TensorSpec((batch, 5, 3), name="x"))
    before = convert_variables_to_constants_v2(traced, lower_control_flow=False)
    before = before.graph.as_graph_def()
    after = rewrite(before, "serving", outputs=["y"]).model
    assert ops(after)[kernel]
    assert not ops(after).keys() & {"OnesLike", "BatchMatMulV2"}
    assert_same_on(before, after, (batch or 2, 5), (batch or LARGE_BATCH, 5))


@pytest.mark.may_not_fire
@pytest.mark.parametrize("make", [gru, lambda: lstm(squash=tf.nn.softsign)])
def test_other_cells_are_left(make):
    _, after, _ = fused(lambda x: recur(make(), x)[0])
    assert not [op for op in ops(after) if "Block" in op]


@pytest.mark.parametrize(
    ("cell", "shape", "options", "reason"),
    [
        (lambda: lstm(3, 200), (None, None, 3), {}, "this wide"),
        (lstm, (None, LARGE_BATCH, 3), {}, "batch this large"),
        (lstm, (None, None, 3), {"goes_on": lambda h: h[0, 0] > 0}, "trip count"),
        (lstm, (None, None, 3), {"emit": tf.sin}, "does more"),
    ],
)
def test_what_is_left_is_explained(cell, shape, options, reason):
    before = loop_graph(lambda x: recur(cell(), x, **options)[0], shape)
    result = optimized(before, "fuse_cells")
    assert any(reason in each for each in declined(result).values())
    assert "BlockLSTMV2" not in ops(result.model)


def test_the_kernel_gives_no_gradient_rather_than_its_wrong_one(tmp_path):
    original = save(tmp_path / "m", lambda x: recur(lstm(), x)[1], (5, 2, 3))
    rewrite(original, "serving", output=tmp_path / "out")
    model, x = tf.saved_model.load(tmp_path / "out"), tf.constant(normal(5, 2, 3))

    def gradient():
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model.signatures["serving_default"](x=x)["y"]
        return tape.gradient(y, x)

    with pytest.raises(LookupError, match="gradient is wrong"):
        gradient()


@pytest.mark.parametrize("version", [2, 3])
def test_masked_and_reversed_layers_of_keras_with_their_weights_stored(version, tmp_path):
    library = keras if version == 3 else importlib.import_module("tf_keras")
    layers, x = library.layers, library.Input((None,), dtype="int32", name="x")
    y = layers.Embedding(20, 24, mask_zero=True)(x)
    y = layers.Bidirectional(layers.LSTM(24, return_sequences=True))(y)
    model = library.Model(x, layers.GRU(32, go_backwards=True)(y))
    model.export(tmp_path / "m")
    result = rewrite(tmp_path / "m", "serving", output=tmp_path / "out", verify="require")
    assert changes(result)["LSTM loops fused"] == 2
    assert stored(tmp_path / "out").count([48, 96]) >= 2
    assert max(node.ByteSize() for node in all_nodes(meta_graph(tmp_path / "out").graph_def)) < 9000
    ids = np.random.default_rng(0).integers(0, 3, (90, 9), np.int32)
    for rows in (ids[:5], ids):
        assert_serves_alike(tmp_path / "m", tmp_path / "out", x=rows)


def test_a_stateful_layer_carries_its_state_from_call_to_call(tmp_path):
    def function(x, h, c):
        _, *last = recur(lstm(), x, starts=[h.read_value(), c.read_value()])
        return h.assign(last[0]) + c.assign(last[1])

    zeros = np.zeros((2, 4), np.float32)
    original = save(tmp_path / "m", function, (None, 2, 3), h=zeros, c=zeros)
    assert changes(rewrite(original, "serving", output=tmp_path / "out"))["LSTM loops fused"] == 1
    models = [tf.saved_model.load(folder) for folder in (original, tmp_path / "out")]
    for seed in range(3):
        x = tf.constant(normal(4, 2, 3, seed=seed))
        expected, actual = (model.signatures["serving_default"](x=x)["y"] for model in models)
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert not np.allclose(actual, in_python(original, x=x)["y"], atol=1e-3)
