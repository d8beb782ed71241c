import numpy as np
import pytest
import tensorflow as tf

from tests.support.control_flow import PLACES
from tests.support.graphs import (
    applied,
    assert_same_answers,
    build,
    declined,
    of_x,
    ops,
    placeholder,
    v1,
    weights,
)

COUNT = 5
WIDE = (None, 3 * COUNT)


def dense(x, width, seed, activation=tf.nn.relu):
    product = tf.matmul(x, weights(x.shape[-1], width, seed=seed))
    return activation(tf.nn.bias_add(product, weights(width, seed=seed)))


def tower(x, seed, activation=tf.nn.relu):
    return dense(dense(x, 4, seed, activation), 2, seed + 100, activation)


def towers(inputs, make=tower):
    return [make(x, seed) for seed, x in enumerate(inputs)]


def ranking(x, make=tower):
    return tf.concat(towers(tf.split(x, COUNT, 1), make), 1)


def batched(function, shape=WIDE, name="batch_towers", **options):
    return applied(of_x(function, shape), name, **options)


def separate_inputs():
    return [placeholder(f"x{index}", (None, 3)) for index in range(COUNT)]


def test_towers_between_a_split_and_a_concatenation_need_neither():
    layers = {"BatchMatMulV2": 2, "AddV2": 2, "Relu": 2}
    assert ops(batched(ranking).model) == {**layers, "Reshape": 2, "Transpose": 2}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tf.concat(towers(tf.split(x, COUNT, 1)[::-1]), 1),
        lambda x: tf.concat([x, *towers(tf.split(x, COUNT, 1)), x], -1),
        lambda x: tf.concat(towers(tf.split(x, COUNT, 1)), 0),
        lambda x: tf.concat(towers(x[:, 3 * i : 3 * i + 3] for i in range(COUNT)), 1),
        lambda x: sum(towers(x[:, 3 * i : 3 * i + 3] for i in range(COUNT))),
        lambda x: sum(towers(tf.unstack(tf.reshape(x, [-1, COUNT, 3]), axis=1))),
        lambda x: tf.stack(towers(tf.gather(x, [i, 0, 7], axis=1) for i in range(COUNT))),
        lambda x: tf.add_n(towers([x] * COUNT)),
        lambda x: ranking(x, lambda v, seed: tower(v, seed, lambda h: h * tf.sigmoid(h))),
        lambda x: ranking(x, lambda v, seed: 1 / (weights(1, 2, seed=seed) - tower(v, seed))),
    ],
    ids=[
        *("reversed", "among others", "by rows", "slices", "summed slices", "unstacked"),
        *("stacked", "one input", "swish", "constant first"),
    ],
)
def test_towers_are_batched_however_they_start_and_end(function):
    found = ops(batched(function).model)
    assert found["BatchMatMulV2"] == 2
    assert "MatMul" not in found


def test_towers_are_batched_only_as_far_as_they_agree():
    def make(x, seed):
        return dense(x, 4, seed, lambda h: tf.nn.leaky_relu(h, 0.1 * (1 + seed % 2)))

    found = ops(batched(lambda x: ranking(x, make)).model)
    assert (found["BatchMatMulV2"], found["AddV2"], found["LeakyRelu"]) == (1, 1, COUNT)


def test_a_layer_that_something_else_reads_keeps_its_value():
    def function(x):
        hidden = towers(tf.split(x, COUNT, 1), lambda v, seed: dense(v, 4, seed))
        return tf.concat([*towers(hidden), hidden[2]], 1)

    assert ops(batched(function).model)["BatchMatMulV2"] == 3


def test_separate_inputs_are_batched_if_a_concatenation_shows_their_rows_equal():
    graph = build(lambda: tf.concat(towers(separate_inputs()), 1, name="y"))
    assert ops(applied(graph, "batch_towers").model)["Pack"] == 1


@pytest.mark.parametrize("join", [lambda ends: tf.concat(ends, 0), lambda ends: sum(ends)])
@pytest.mark.may_not_fire
def test_towers_whose_rows_may_differ_stay_apart(join):
    graph = build(lambda: tf.identity(join(towers(separate_inputs())), name="y"))
    result = applied(graph, "batch_towers").model
    feeds = {f"x{i}": np.ones((3 if i else 1, 3)) for i in range(COUNT)}
    assert_same_answers(graph, result, "y:0", **feeds)


@pytest.mark.may_not_fire
def test_slices_of_other_rows_stay_apart():
    def function(x):
        return tf.concat(towers(x[start:, :3] for start in range(COUNT)), 0)

    assert "BatchMatMulV2" not in ops(batched(function).model)


def test_a_tower_that_is_fetched_alone_needs_only_its_own_input():
    def model():
        ends = towers(placeholder(f"x{index}", (1, 3)) for index in range(COUNT))
        tf.identity(ends[0], name="first")
        tf.concat(ends, 1, name="y")

    graph = build(model)
    result = applied(graph, "batch_towers", outputs=["y", "first"]).model
    assert "BatchMatMulV2" in ops(result)
    assert_same_answers(graph, result, "first:0", x0=np.ones((1, 3)))


@pytest.mark.may_not_fire
def test_a_tower_behind_a_default_does_not_run_when_that_is_fed():
    def model():
        ends = towers(placeholder(f"x{index}", (1, 3)) for index in range(4))
        ends[0] = v1.placeholder_with_default(ends[0], (1, 2), name="given")
        tf.concat(ends, 1, name="y")

    assert "Pack" not in ops(applied(build(model), "batch_towers").model)


@pytest.mark.may_not_fire
def test_layers_in_a_row_are_not_towers():
    def function(x):
        for seed in range(COUNT):
            x = dense(x, 3, seed)
        return x

    assert ops(batched(function, (None, 3)).model)["MatMul"] == COUNT


@pytest.mark.parametrize(
    ("shape", "name"), [((64, 3 * COUNT), "batch_towers"), (WIDE, "batch_towers(rows=64)")]
)
def test_towers_with_many_rows_are_left(shape, name):
    result = batched(ranking, shape, name)
    assert "too large to gain" in " ".join(declined(result).values())
    assert "BatchMatMulV2" not in ops(result.model)


@pytest.mark.parametrize("shape", [(None, 3), (None, 2, 3)])
def test_products_of_one_input_become_one(shape):
    def function(x):
        return tf.concat([dense(x, width, width) for width in (1, 4, 2)], -1) * x[..., :1]

    found = ops(batched(function, shape).model)
    assert found.get("MatMul", 0) + found.get("BatchMatMulV2", 0) == 1
    assert (found["BiasAdd"], found["Relu"], found["SplitV"]) == (1, 1, 1)


def test_joined_products_keep_their_own_activations():
    found = ops(batched(lambda x: dense(x, 2, 0, tf.tanh) * dense(x, 2, 1, tf.sigmoid)).model)
    assert (found["MatMul"], found["BiasAdd"], found["Tanh"], found["Sigmoid"]) == (1, 1, 1, 1)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.may_not_fire
def test_it_works_in_functions_and_leaves_switches_alone(place):
    def body(x):
        return ranking(x, lambda v, seed: dense(v, 3, seed))

    found = ops(batched(PLACES[place](body), (2, 3 * COUNT)).model)
    assert ("BatchMatMulV2" in found) == ("Switch" not in place)
