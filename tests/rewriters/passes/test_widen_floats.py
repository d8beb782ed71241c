import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.framework.types_pb2 import DT_BFLOAT16, DT_HALF

from tests.support.control_flow import PLACES
from tests.support.graphs import build, checked, normal, of_x, placeholder, rewrite, run

W = normal(4, 4) / 2


def layer(x):
    return tf.tanh(x @ tf.constant(W, x.dtype)) * 0.5


def ops_on_halves(graph_def):
    bodies = [graph_def.node, *(function.node_def for function in graph_def.library.function)]
    return {
        node.op
        for body in bodies
        for node in body
        for value in node.attr.values()
        if {value.type, *value.list.type} & {DT_HALF, DT_BFLOAT16}
    }


@pytest.mark.parametrize("place", PLACES)
def test_only_the_interface_stays_in_half_precision(place):
    before = of_x(PLACES[place](layer), dtype=tf.float16)
    after = rewrite(before, "widen_floats prune", outputs=["y"]).model
    assert ops_on_halves(after) == {"Placeholder", "Cast", "Identity"}
    x = np.float16(np.abs(normal(3, 4)))
    answer = run(after, "y:0", x=x)
    assert answer.dtype == np.float16
    np.testing.assert_allclose(answer, run(before, "y:0", x=x), atol=2e-3)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_it_is_verified_at_the_originals_precision(dtype):
    before = of_x(lambda x: tf.cast(layer(tf.cast(x, dtype)), tf.float32))
    result = checked(before, "widen_floats")
    assert not ops_on_halves(result.model)
    assert f"computes in {dtype.name}" in result.report.verification.notes[0]


def test_an_output_that_is_read_and_bits_that_are_cast_keep_their_dtype():
    def make():
        middle = tf.add(placeholder("x", (4,), tf.float16), 1, name="middle")
        tf.identity(tf.bitcast(middle * 2, tf.int16), name="y")

    before, x = build(make), np.float16([0, 1, 2.5, -7])
    after = rewrite(before, "widen_floats", outputs=["middle", "y"]).model
    assert not ops_on_halves(after) & {"Add", "AddV2", "Mul"}
    for fetch in ("middle:0", "y:0"):
        np.testing.assert_array_equal(run(after, fetch, x=x), run(before, fetch, x=x), strict=True)


@pytest.mark.may_not_fire
def test_rounding_on_purpose_stays():
    before = of_x(lambda x: tf.cast(tf.cast(x, tf.float16), tf.float32) * 2)
    assert rewrite(before, "widen_floats", outputs=["y"]).model.node == before.node
