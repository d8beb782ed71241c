from collections import Counter

import numpy as np
import pytest
import tensorflow as tf

from tests.support.control_flow import PLACES
from tests.support.graphs import (
    applied,
    assert_close_answers,
    assert_same_answers,
    build,
    checked,
    declined,
    nodes,
    normal,
    of_x,
    ops,
    placeholder,
    run,
    v1,
    weights,
)

IMAGE = (None, 4, 4, 4)
MATRIX = (None, 4)
BIASED = {"BiasAdd": 1}


def folded(function, shape=IMAGE, **options):
    return applied(of_x(function, shape), "fold_affine", **options)


def conv(x, **options):
    return tf.nn.conv2d(x, weights(3, 3, 4, 4), 1, "SAME", **options)


def dense(x):
    return tf.matmul(x, weights(4, 4))


def normalised(x):
    size = x.shape[-1]
    return (x - weights(size, seed=1)) / weights(size, seed=2) * weights(size) + weights(1, size)


def batch_norm(x, op=tf.raw_ops.FusedBatchNormV3, is_training=False):
    gain, offset, mean = (weights(4, seed=seed) for seed in range(3))
    variance = [0.5, 1.0, 2.0, 0.001]
    return op(
        x=x,
        scale=gain,
        offset=offset,
        mean=mean,
        variance=variance,
        epsilon=0.01,
        is_training=is_training,
    )


def assert_declined(function, reason, shape=IMAGE, **options):
    graph = of_x(function, shape)
    result = applied(graph, "fold_affine", **options)
    assert reason in " ".join(declined(result).values())
    return graph, result.model


LINEAR = {
    "convolution": (conv, IMAGE),
    "groups": (lambda x: tf.nn.conv2d(x, weights(3, 3, 2, 6), 1, "SAME"), IMAGE),
    "dilation": (lambda x: conv(x, dilations=2), IMAGE),
    "atrous": (lambda x: tf.nn.atrous_conv2d(x, weights(2, 2, 4, 3), 2, "SAME"), IMAGE),
    "1-D": (lambda x: tf.nn.conv1d(x, weights(3, 4, 4), 1, "SAME"), (None, 5, 4)),
    "3-D": (lambda x: tf.nn.conv3d(x, weights(2, 2, 2, 4, 4), [1] * 5, "SAME"), (1, 2, 3, 3, 4)),
    "depthwise": (lambda x: tf.nn.depthwise_conv2d(x, weights(2, 2, 4, 3), [1] * 4, "SAME"), IMAGE),
    "transposed": (
        lambda x: tf.nn.conv2d_transpose(x, weights(3, 3, 4, 4), [1, 8, 8, 4], 2),
        (1, 4, 4, 4),
    ),
    "matmul": (dense, MATRIX),
    "transpose_a": (lambda x: tf.matmul(x, weights(4, 4), transpose_a=True), (4, 4)),
    "transpose_b": (lambda x: tf.matmul(x, weights(4, 4), transpose_b=True), MATRIX),
    "batch matmul": (lambda x: tf.matmul(x, weights(2, 4, 4), adjoint_b=True), (2, 4, 4)),
    "einsum": (lambda x: tf.einsum("...c,dec->...ed", x, weights(4, 4, 4)), (None, 2, 4)),
    "reshaped": (lambda x: tf.reshape(dense(x), [-1, 1, 4]), MATRIX),
}


def computed(function, shape):
    """The graph, with the reshapes that TensorFlow puts round weights already folded."""
    return applied(of_x(function, shape), "fold_constants", verify="off").model


@pytest.mark.parametrize("kind", LINEAR)
def test_a_run_goes_into_the_op_before_it(kind):
    linear, shape = LINEAR[kind]
    result = applied(computed(lambda x: normalised(linear(x)), shape), "fold_affine")
    # TensorFlow would fuse a BiasAdd into a kernel that has no groups.
    shift = {"AddV2": 1} if kind == "groups" else BIASED
    assert Counter(ops(result.model)) == Counter(ops(computed(linear, shape))) + Counter(shift)


@pytest.mark.parametrize(
    "kind", ["convolution", "depthwise", "transposed", "transpose_a", "transpose_b", "einsum"]
)
def test_a_scale_goes_into_the_op_after_it(kind):
    linear, shape = LINEAR[kind]
    scale_shape = (4, 1) if kind == "transpose_a" else (4,)
    result = folded(lambda x: linear(x * weights(*scale_shape)), shape)
    assert ops(result.model) == ops(of_x(linear, shape))


def test_a_shift_does_not_go_into_a_padded_op_after_it():
    assert ops(folded(lambda x: conv(normalised(x))).model) == {"Mul": 1, "Conv2D": 1} | BIASED


def test_a_scale_before_groups_is_left():
    assert_declined(lambda x: LINEAR["groups"][0](x * weights(4)), "channels")


@pytest.mark.parametrize("op", ["FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"])
def test_fused_batch_norm(op):
    result = folded(lambda x: batch_norm(conv(x), getattr(tf.raw_ops, op))[0])
    assert ops(result.model) == {"Conv2D": 1} | BIASED


def test_batch_norm_in_training_or_with_its_statistics_read_is_left():
    assert_declined(lambda x: batch_norm(conv(x), is_training=True)[0], "training")
    assert_declined(lambda x: tf.add(*batch_norm(conv(x))[:2]), "statistics are read")


def test_weights_on_the_left():
    result = folded(lambda x: tf.matmul(weights(4, 4), x) * weights(4, 1), (4, 4))
    assert ops(result.model) == {"MatMul": 1}
    assert_declined(lambda x: tf.matmul(weights(4, 4), x) * weights(4), "channels", (4, 4))


def test_a_scale_along_two_axes_of_an_einsum():
    result = folded(lambda x: LINEAR["einsum"][0](x) * weights(4, 4), (None, 2, 4))
    assert ops(result.model) == {"Einsum": 1}


def test_channels_first():
    def model(scale_shape):
        return lambda x: conv(x, data_format="NCHW") * weights(*scale_shape)

    result = folded(model((4, 1, 1)), verify="off")
    assert ops(result.model) == {"Conv2D": 1}
    (kernel,) = (node for node in result.model.node if node.op == "Const")
    expected = weights(3, 3, 4, 4) * tf.reshape(weights(4, 1, 1), [4])
    np.testing.assert_allclose(tf.make_ndarray(kernel.attr["value"].tensor), expected, rtol=1e-6)
    assert_declined(model((4,)), "channels", verify="off")


def test_a_scale_of_the_right_length_along_another_axis_is_left():
    assert_declined(lambda x: conv(x) * weights(4, 1), "channels")
    assert_declined(lambda x: tf.reshape(dense(x), [-1, 4, 2]) * weights(2), "channels", (2, 4))


def test_the_last_name_stays_and_changed_tensors_get_new_names():
    result = folded(lambda x: tf.multiply(conv(x, name="raw"), weights(4), name="scaled"))
    assert nodes(result.model)["scaled"].op == "Conv2D"
    assert "raw" not in nodes(result.model)


def test_a_run_with_no_weights_beside_it_becomes_two_ops():
    assert ops(folded(normalised).model) == {"Mul": 1} | BIASED
    assert ops(folded(lambda x: (3 - x * 2) * 5, None).model) == {"Mul": 1, "AddV2": 1}


def test_an_addition_after_a_convolution_becomes_its_bias():
    assert ops(folded(lambda x: conv(x) + weights(1, 1, 1, 4)).model) == {"Conv2D": 1} | BIASED


@pytest.mark.parametrize("place", PLACES)
def test_inside_control_flow(place):
    result = folded(PLACES[place](lambda x: normalised(dense(x))), MATRIX)
    assert not {"Mul", "RealDiv", "Sub"} & ops(result.model).keys()


@pytest.mark.parametrize("place", ["Switch branch", "Switch loop"])
def test_weights_from_outside_a_branch_or_loop(place):
    def model(x):
        kernel, scale = weights(4, 4), weights(4)
        return PLACES[place](lambda v: tf.matmul(v, kernel) * scale)(x)

    assert "Mul" not in ops(folded(model, MATRIX).model)


def test_a_result_that_something_else_needs_is_left():
    def model(x):
        raw = conv(x)
        return tf.maximum(raw * weights(4), raw)

    assert_declined(model, "something else needs")
    assert_declined(
        lambda x: conv(x, name="raw") * weights(4), "something else needs", outputs=["y", "raw"]
    )


def test_shared_weights_are_copied_if_small():
    def model(x):
        kernel = weights(x.shape[1], x.shape[1])
        return tf.maximum(tf.matmul(x, kernel) * 3, tf.matmul(x, kernel))

    assert ops(folded(model, MATRIX).model) == {"MatMul": 2, "Maximum": 1}
    assert_declined(model, "shared", (1, 300))


@pytest.mark.may_not_fire
def test_a_constant_that_can_be_fed_is_not_folded():
    result = folded(lambda x: dense(x) * tf.constant(2.0, name="c"), MATRIX, inputs=["c"])
    assert not run(result.model, "y:0", x=np.ones((1, 4)), c=0).any()


@pytest.mark.parametrize("scale", [0.0, np.inf, [1.0, np.nan, 2.0, 3.0], [1.0, 0.0, 2.0, 3.0]])
def test_a_zero_or_non_finite_scale_is_left(scale):
    before, after = assert_declined(lambda x: dense(x) * scale, "zero, not finite", MATRIX)
    assert_same_answers(before, after, "y:0", x=[[3e38] * 4, [np.nan] * 4, [0] * 4])


@pytest.mark.parametrize("size", [1e30, 1e-30])
def test_weights_that_would_overflow_or_underflow_are_left(size):
    assert_declined(lambda x: tf.matmul(x, [[size]] * 4) * size, "overflow or underflow", MATRIX)


@pytest.mark.parametrize(
    ("function", "reason", "x"),
    [
        (lambda x: x * 1e30 / 1e30, "undoes a scale", 1e20),
        (lambda x: x * 1e-30 * 1e30, "undoes a scale", 1e-20),
        (lambda x: x + 1e8 - 1e8, "undoes a shift", 1.0),
        (lambda x: tf.math.log(1 - x + 1e-8), "would be lost", 1.0),
        (lambda x: tf.math.log(1 - x + 1e-7), "would be lost", 1.0),
    ],
)
def test_constants_are_not_regrouped_where_that_shows(function, reason, x):
    before, after = assert_declined(function, reason, ())
    assert_same_answers(before, after, "y:0", x=x)


def test_only_a_scale_of_exactly_one_goes():
    assert ops(folded(lambda x: x * 1.0).model) == {}
    assert ops(folded(lambda x: x * 1.0000001).model) == {"Mul": 1}


def test_adding_zero_stays_since_it_changes_the_sign_of_zero():
    assert not np.signbit(run(folded(lambda x: x * 1.0 + 0.0, ()).model, "y:0", x=-0.0))


@pytest.mark.parametrize("shape", [(None, 1), (4,), (None, None)])
def test_a_scale_of_one_that_may_broadcast_is_left(shape):
    assert_declined(lambda x: x * np.ones((1, 4), np.float32), "broadcast", shape, verify="off")


def test_a_saturating_op_ends_a_run_and_keeps_its_ties():
    graph = of_x(lambda x: tf.argmax(tf.tanh(x * 2 * 50) * 3, 1), MATRIX)
    result = applied(graph, "fold_constants simplify fold_affine")
    assert run(result.model, "y:0", x=[[1, 2, 3, 4]]) == [0]


@pytest.mark.may_not_fire
def test_half_precision_and_integers_are_left():
    for dtype in (tf.float16, tf.int32):
        graph = of_x(lambda x: x * 3 * 5, dtype=dtype)
        assert ops(applied(graph, "fold_affine").model) == {"Mul": 2}


def test_a_control_edge_into_a_run_is_kept():
    def model(x):
        product = dense(x)
        with tf.control_dependencies([v1.assert_positive(x)]):
            return product * 2.0

    result = folded(model, MATRIX, verify="off")
    assert "Mul" not in ops(result.model)
    with pytest.raises(tf.errors.InvalidArgumentError):
        run(result.model, "y:0", x=-np.ones((1, 4)))


@pytest.mark.parametrize(("second_seed", "scales_left"), [(0, 0), (1, 2)])
@pytest.mark.may_not_fire
def test_large_weights_are_folded_once_if_all_readers_scale_them_alike(second_seed, scales_left):
    def function(x):
        shared = weights(4, 20_000)
        scales = weights(20_000), weights(20_000, seed=second_seed)
        return tf.maximum((x @ shared) * scales[0], (tf.tanh(x) @ shared) * scales[1])

    result = folded(function, MATRIX)
    assert ops(result.model).get("Mul", 0) == scales_left
    assert result.report.diff.after.bytes < 1.01 * result.report.diff.before.bytes


@pytest.mark.parametrize("scales", [True, False])
def test_the_oldest_batch_norm_is_folded(scales):
    def make():
        x = tf.nn.conv2d(placeholder("x", (None, 5, 5, 2)), weights(3, 3, 2, 4), 1, "SAME")
        mean, variance, beta, gamma = (weights(4, seed=seed) for seed in range(4))
        tf.raw_ops.FusedBatchNorm(
            x=x, scale=mean, offset=variance**2, mean=beta, variance=gamma, name="y"
        )

    before = build(make)
    norm = nodes(before)["y"]
    norm.op, before.versions.producer = "BatchNormWithGlobalNormalization", 8
    norm.ClearField("attr")
    norm.attr["T"].type, norm.attr["variance_epsilon"].f = tf.float32.as_datatype_enum, 0.1
    norm.attr["scale_after_normalization"].b = scales
    after = checked(before, "fold_constants fold_old_batch_norms prune").model
    assert ops(after) == {"Conv2D": 1, "BiasAdd": 1}
    assert_close_answers(before, after, x=normal(2, 5, 5, 2))
