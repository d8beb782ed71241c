import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from tests.support.control_flow import PLACES
from tests.support.graphs import (
    applied,
    assert_same_answers,
    build,
    declined,
    nodes,
    of_x,
    ops,
    rewrite,
    run,
    v1,
    weights,
)


def simplified(function, shape=(None, 2, 3), dtype=tf.float32, **options):
    return applied(of_x(function, shape, dtype), "simplify", **options)


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: tf.reshape(x, [-1, 2, 3]), {}),
        (lambda x: tf.reshape(x, tf.shape(x)), {}),
        (lambda x: tf.squeeze(tf.expand_dims(x, 1), [1]), {}),
        (lambda x: tf.reshape(tf.reshape(x, [-1, 6]), [-1, 3]), {"Reshape": 1}),
        (lambda x: tf.expand_dims(tf.reshape(x, [-1, 6]), 1), {"Reshape": 1}),
        (lambda x: tf.reshape(x, [tf.shape(x)[0], 6]), {"Reshape": 1}),
        (lambda x: tf.transpose(x, [0, 1, 2]), {}),
        (lambda x: tf.transpose(tf.transpose(x, [1, 2, 0]), [2, 0, 1]), {}),
        (lambda x: tf.transpose(tf.transpose(x, [1, 2, 0]), [0, 2, 1]), {"Transpose": 1}),
        (lambda x: tf.raw_ops.Cast(x=x, DstT=tf.float32), {}),
        (lambda x: tf.cast(tf.cast(x, tf.float64), tf.float32), {}),
        (lambda x: tf.pad(x, [[0, 0]] * 3, constant_values=5), {}),
        (lambda x: tf.pad(tf.pad(x, [[0, 1]] * 3), [[2, 0]] * 3), {"Pad": 1}),
    ],
)
def test_exact_rewrites(function, left):
    graph = of_x(function, (None, 2, 3))
    result = applied(graph, "simplify")
    assert ops(result.model) == left
    assert_same_answers(graph, result.model, "y:0", x=np.zeros((0, 2, 3)))


@pytest.mark.parametrize("place", PLACES)
def test_inside_control_flow(place):
    def body(x):
        flat = tf.transpose(tf.transpose(tf.reshape(x, [tf.shape(x)[0], 6])))
        return tf.reshape(tf.tanh(flat), [-1, 2, 3])

    assert not {"Transpose", "Shape"} & ops(simplified(PLACES[place](body)).model).keys()


@pytest.mark.parametrize("shape", [(None, None), (None, 0)])
@pytest.mark.may_not_fire
def test_a_shape_that_minus_one_cannot_say_stays_computed(shape):
    graph = of_x(lambda x: tf.reshape(x, [tf.shape(x)[1], tf.shape(x)[0]]), shape)
    result = applied(graph, "simplify", verify="off")
    assert "Shape" in ops(result.model)
    assert_same_answers(graph, result.model, "y:0", x=np.zeros((3, 0)))


@pytest.mark.parametrize(
    ("dtype", "middle"), [(tf.float32, tf.float16), (tf.float32, tf.int32), (tf.int64, tf.float64)]
)
def test_casts_through_a_narrower_dtype_stay(dtype, middle):
    result = simplified(lambda x: tf.cast(tf.cast(x, middle), dtype), dtype=dtype)
    assert ops(result.model) == {"Cast": 2}
    assert "does not hold every value" in declined(result)["Cast_1"]


@pytest.mark.may_not_fire
def test_a_transpose_that_conjugates_stays():
    result = simplified(lambda x: tf.transpose(x, [0, 1, 2], conjugate=True), dtype=tf.complex64)
    assert ops(result.model) == {"ConjugateTranspose": 1}


def padded_convolution(amounts, stride, fill=0):
    def model(x):
        padded = tf.pad(x, [[0, 0], amounts, amounts, [0, 0]], constant_values=fill)
        return tf.nn.conv2d(padded, weights(3, 3, 2, 2), stride, "VALID")

    return model


@pytest.mark.parametrize(
    ("size", "amounts", "stride"), [(None, [1, 1], 1), (6, [0, 1], 2), (5, [1, 1], 2)]
)
def test_a_pad_that_equals_same_padding_goes(size, amounts, stride):
    result = simplified(padded_convolution(amounts, stride), (1, size, size, 2))
    assert ops(result.model) == {"Conv2D": 1}


@pytest.mark.parametrize(
    ("size", "amounts", "stride", "fill"),
    [(6, [1, 1], 2, 0), (None, [0, 1], 2, 0), (6, [2, 0], 1, 0), (6, [1, 1], 1, 5)],
)
@pytest.mark.may_not_fire
def test_any_other_pad_stays(size, amounts, stride, fill):
    graph = of_x(padded_convolution(amounts, stride, fill), (1, size, size, 2))
    assert ops(applied(graph, "simplify", verify="off").model) == ops(graph)


@pytest.mark.may_not_fire
def test_a_tensor_that_can_be_fed_is_not_skipped():
    graph = of_x(lambda x: tf.transpose(tf.transpose(x, name="middle")), (2, 3))
    result = rewrite(graph, "simplify", inputs=["middle"], outputs=["y"])
    assert_same_answers(graph, result.model, "y:0", middle=np.ones((3, 2)))


@pytest.mark.may_not_fire
def test_a_copy_of_a_variable_does_not_become_the_variable():
    def model():
        variable = v1.Variable(tf.ones([2, 2]), use_resource=False)
        tf.transpose(tf.transpose(variable), name="y")

    assert nodes(rewrite(build(model), "simplify", outputs=["y"]).model)["y"].op == "Transpose"


@pytest.mark.parametrize(
    ("index", "is_expanded"),
    [
        (np.s_[:, None], True),
        (np.s_[None, :, None, None, :], True),
        (np.s_[..., None, :, None], True),
        (np.s_[None, ..., None, None, :], True),
        (np.s_[1:, None], False),
        (np.s_[::-1, None], False),
        (np.s_[0, None], False),
    ],
)
@pytest.mark.may_not_fire
def test_a_slice_that_only_adds_axes_becomes_expand_dims(index, is_expanded):
    after = rewrite(of_x(lambda x: x[index], (None,) * 3), "simplify", outputs=["y"]).model
    assert ("StridedSlice" not in ops(after)) == is_expanded
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    np.testing.assert_array_equal(run(after, "y:0", x=x), x[index], strict=True)


@pytest.mark.parametrize("dtype", [tf.int32, tf.int64])
def test_a_dynamic_slice_stays_within_bounds(dtype):
    def window(x):
        return xla.dynamic_slice(x, tf.cast(x[0, :2], dtype), tf.constant([2, 1], dtype))

    before = of_x(window)
    after = rewrite(before, "simplify", outputs=["y"]).model
    assert "XlaDynamicSlice" not in ops(after)
    for start in ([1, 2], [-1, 9], [9, -9]):
        x = np.float32([[*start, 0, 0], *np.arange(12).reshape(3, 4)])
        np.testing.assert_array_equal(run(after, "y:0", x=x), run(before, "y:0", x=x))


def test_a_mask_of_ones_goes_unless_it_has_another_tensors_shape():
    before = of_x(lambda x: x * tf.raw_ops.OnesLike(x=x) + x[:1] * tf.raw_ops.OnesLike(x=x))
    after = rewrite(before, "simplify", outputs=["y"]).model
    assert ops(after)["Mul"] == 1
    x = np.float32([[np.nan, np.inf, -0.0, 1], [1, 2, 3, 4]])
    np.testing.assert_array_equal(run(after, "y:0", x=x), run(before, "y:0", x=x))
