import itertools

import pytest
import tensorflow as tf

from tests.support.control_flow import PLACES
from tests.support.graphs import applied, nodes, of_x, ops, weights


def folded(function, shape, **options):
    return applied(of_x(function, shape), "fold_transposes", **options).model


def orders(graph_def):
    found = nodes(graph_def)
    constants = (found[node.input[1]] for node in graph_def.node if node.op == "Transpose")
    return [tf.make_ndarray(node.attr["value"].tensor).tolist() for node in constants]


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize("shape", [(3, 3), (None, 3, 3)])
def test_swaps_of_the_last_two_axes_go(flags, shape):
    swap = tf.linalg.matrix_transpose

    def function(x):
        return swap(tf.matmul(swap(x), swap(tf.tanh(x)), *flags))

    assert "Transpose" not in ops(folded(function, shape))


def test_attention_is_left_with_transposes_that_copy_whole_rows():
    def scores(x):
        keys, queries = tf.transpose(x, [0, 2, 1, 3]), tf.transpose(tf.tanh(x), [0, 2, 3, 1])
        return tf.transpose(keys @ queries, [0, 1, 3, 2])

    assert orders(folded(scores, (None, 5, 2, 3))) == [[0, 2, 1, 3]] * 2


@pytest.mark.may_not_fire
def test_a_transpose_that_is_read_twice_or_moves_the_batch_stays():
    def function(x):
        twice = tf.transpose(x, [0, 2, 1])
        return tf.transpose(twice @ x, [1, 0, 2]) + twice

    assert ops(folded(function, (3, 3, 3)))["Transpose"] == 2


def test_constant_weights_are_stored_as_they_are_read():
    result = folded(lambda x: tf.matmul(x, weights(5, 3), transpose_b=True), (None, 3))
    assert not nodes(result)["MatMul"].attr["transpose_b"].b


@pytest.mark.parametrize("place", PLACES)
def test_it_works_inside_control_flow(place):
    def body(x):
        return tf.transpose(x @ tf.transpose(tf.tanh(x), [1, 2, 0]), [0, 2, 1])

    assert ops(folded(PLACES[place](body), (3, 3, 3)))["Transpose"] == 1
