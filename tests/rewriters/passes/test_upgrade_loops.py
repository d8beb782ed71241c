import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import (
    assert_same_answers,
    declined,
    normal,
    of_x,
    ops,
    rewrite,
    run,
    switch_merge_control_flow,
    v1,
)
from tests.support.lite import under_litert

W = normal(3, 3) / 2


def old_graph(function, shape=(None, None, 3)):
    with switch_merge_control_flow():
        return of_x(function, shape)


def recurrent(x):
    """With a branch in the loop, as `dynamic_rnn` has for the lengths of sequences."""

    def step(state, row):
        return v1.cond(tf.reduce_sum(row) > 0, lambda: tf.tanh(row + state @ W), lambda: state)

    return v1.scan(step, x, tf.zeros_like(x[0]))


def nested(x):
    return v1.map_fn(lambda rows: v1.map_fn(lambda row: row * tf.reduce_max(x), rows), x)


def in_a_branch(x):
    return v1.cond(tf.shape(x)[0] > 1, lambda: recurrent(x), lambda: -x)


@pytest.mark.parametrize("function", [recurrent, nested, in_a_branch])
def test_arrays_and_frames_are_gone(function):
    before = old_graph(function)
    after = rewrite(before, "prune upgrade_loops prune", outputs=["y"]).model
    assert not any(op.startswith(("TensorArray", "Enter", "LoopCond")) for op in ops(after))
    for steps in (1, 5):
        assert_same_answers(before, after, "y:0", x=normal(steps, 2, 3))


def test_a_fixed_length_converts_with_an_open_batch(tmp_path):
    before = old_graph(recurrent, (6, None, 3))
    rewrite(before, "tflite", outputs=["y"], output=tmp_path / "m.tflite", verify="require")
    x = normal(6, 4, 3)
    answer = under_litert(tmp_path / "m.tflite", x=x)["y"]
    np.testing.assert_allclose(answer, run(before, "y:0", x=x), atol=1e-5)


def read_after_a_control_edge(x):
    array = tf.TensorArray(x.dtype, 1)
    with tf.control_dependencies([array.write(0, x).flow]):
        return array.read(0)


REFUSALS = {
    "its flow does not order all its writes": read_after_a_control_edge,
    "it is given to TensorArrayConcatV3": lambda x: tf.TensorArray(x.dtype, 1).write(0, x).concat(),
    "a scatter does more to it than unstack a tensor": lambda x: (
        tf.TensorArray(x.dtype, 2).scatter([1, 0], x).read(0)
    ),
}


@pytest.mark.parametrize(("reason", "function"), REFUSALS.items())
def test_refusals(reason, function):
    before = old_graph(function, (2, 3))
    result = rewrite(before, "upgrade_loops", outputs=["y"])
    assert list(declined(result).values()) == [reason]
    assert_same_answers(before, result.model, "y:0", x=normal(2, 3))
