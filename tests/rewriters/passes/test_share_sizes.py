import contextlib
import itertools

import numpy as np
import pytest
import tensorflow as tf

from tests.support.control_flow import PLACES
from tests.support.graphs import (
    assert_same_answers,
    build,
    of_x,
    ops,
    placeholder,
    rewrite,
    session_for,
)
from tests.support.transformer_layers import OPEN, assert_alike_at_any_size, dense, encoder, heads

PIPELINE = "remove_identities share_sizes repeat(merge_duplicates remove_identities prune)"


def shared(function, shape=OPEN, pipeline=PIPELINE):
    before = of_x(function, shape)
    after = rewrite(before, pipeline, outputs=["y"], verify="require").model
    assert_alike_at_any_size(before, after, shape)
    return ops(after)


def test_a_stack_of_layers_measures_only_its_input():
    before = of_x(lambda x: dense(tf.sin(dense(tf.sin(dense(x, 16)), 4))), OPEN)
    after = rewrite(before, "serving", outputs=["y"], verify="require").model
    assert {node.input[0] for node in after.node if node.op == "Shape"} == {"x"}
    assert_alike_at_any_size(before, after)


def test_an_encoder_keeps_little_arithmetic():
    found = shared(encoder, pipeline="serving")
    assert not found.keys() & {"GatherV2", "ConcatV2", "Prod", "Slice"}
    assert found["Shape"] <= 6


def test_a_mask_that_each_layer_makes_from_its_sizes_is_made_once():
    def layers(x):
        for _ in range(3):
            scores = tf.matmul(x, x, transpose_b=True)
            places = tf.range(length := tf.shape(scores)[1])
            mask = tf.reshape(tf.cast(places[:, None] < places, tf.float32), [1, length, length])
            x = x + tf.nn.softmax(scores - 9 * mask) @ x
        return x

    found = shared(layers)
    assert (found["Shape"], found["Range"], found["Less"]) == (1, 1, 1)


def test_a_wildcard_that_static_sizes_decide_makes_a_constant_shape():
    assert "Shape" not in shared(lambda x: heads(tf.sin(x), tf.shape(x)[0]), (None, 5, 8))


@pytest.mark.parametrize("place", ["call", "If", "While", "Switch branch"])
def test_it_works_in_control_flow(place):
    body = PLACES[place](lambda x: tf.reshape(tf.cos(x), tf.shape(tf.sin(x))))
    before = of_x(body)
    after = rewrite(before, PIPELINE, outputs=["y"], verify="require").model
    assert "Sin" not in ops(after)
    assert_same_answers(before, after, "y:0", x=np.ones((3, 4)))


def test_sizes_that_broadcast_are_not_taken_to_be_equal():
    def make():
        a, b = placeholder("a", (None, 2)), placeholder("b", (None, 2))
        both = tf.sin(a + b) * a
        tf.stack([tf.shape(t)[0] for t in (tf.sin(a), tf.sin(b), both, both * b)], name="y")

    before = build(make)
    after = rewrite(before, PIPELINE, outputs=["y"]).model
    assert not ops(after).keys() & {"Sin", "Mul"}
    for rows in ((1, 3), (3, 1), (0, 1), (1, 0), (2, 2)):
        assert_same_answers(before, after, "y:0", a=np.ones((rows[0], 2)), b=np.ones((rows[1], 2)))


def test_a_wildcard_beside_an_open_size_stays_unknown():
    """If both are 0, TensorFlow makes the wildcard 1."""
    found = shared(lambda x: tf.shape(tf.sin(heads(x, tf.shape(x)[0]))) + 0)
    assert ("Reshape" in found, "Sin" in found) == (True, False)


def test_an_assertion_before_the_measured_tensor_still_runs():
    def checked(x):
        with tf.control_dependencies([tf.debugging.assert_positive(x)]):
            later = tf.sin(x)
        return tf.reshape(x, tf.shape(later))

    assert "Assert" in ops(rewrite(of_x(checked), PIPELINE, outputs=["y"]).model)


@pytest.mark.parametrize("seed", range(40))
def test_random_chains_keep_their_shapes(seed):
    rng = np.random.default_rng(seed)
    steps = [
        lambda x, _: tf.transpose(x, rng.permutation(3)),
        lambda x, other: x + tf.reduce_sum(other, rng.integers(-3, 3, 1), keepdims=True),
        lambda x, _: tf.matmul(x, x, *rng.permutation([True, False]).tolist()),
        lambda x, _: tf.reshape(x, [tf.shape(x)[int(rng.integers(3))], -1, 1]),
        lambda x, _: tf.reshape(tf.reshape(x, [-1]), tf.gather(tf.shape(x), rng.permutation(3))),
        lambda x, _: tf.reshape(x, [-1, 1, 2]),
        lambda x, _: tf.split(x, 2, -1)[1],
        lambda x, _: tf.unstack(tf.reshape(x, tf.concat([tf.shape(x), [1]], 0)), 1, -1)[0],
    ]

    def chain(x):
        made = [x]
        while len(made) < 7:
            with contextlib.suppress(ValueError):
                made.append(
                    steps[rng.integers(len(steps))](made[-1], made[rng.integers(len(made))])
                )
        return tf.concat([tf.shape(tf.sin(t))[::-1] for t in made], 0)

    before = of_x(chain, (None, None, 4))
    after = rewrite(before, PIPELINE, outputs=["y"]).model
    with session_for(before) as old, session_for(after) as new:
        for sizes in itertools.product((0, 1, 2, 4), repeat=2):
            feed = {"x:0": np.ones((*sizes, 4))}
            try:
                expected = old.run("y:0", feed)
            except tf.errors.InvalidArgumentError:
                continue
            assert new.run("y:0", feed).tolist() == expected.tolist()
