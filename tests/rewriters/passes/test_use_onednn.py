"""oneDNN's kernels can abort, and cache by shape. So each result answers many requests in one
session of another process, and is held to its original with all optimizers off.
"""

import contextlib
import functools

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright_rewriters.rewriting import Builder, GraphPass
from tests.fuzz.judge import Judge, Step
from tests.support import c_loader
from tests.support.control_flow import PLACES
from tests.support.graphs import (
    EQUIVALENT,
    declined,
    nodes,
    normal,
    of_x,
    ops,
    refused,
    rewrite,
    run,
)
from tests.support.layers import (
    ANY_IMAGE,
    HEADS,
    IMAGE,
    ROWS,
    WIDTH,
    around,
    cases,
    conv,
    dense,
    depthwise,
    gelu,
    hard_swish,
    kernels,
    mish,
    needs,
    norm,
    relu,
    relu6,
    requests,
    scores,
    swish,
    tanh_gelu,
    weights,
)
from tests.support.passes import changes, run_passes_on
from tests.support.saved_models import assert_serves_alike, in_python, meta_graph, save, stored
from tests.support.transformer_layers import OPEN, encoder

pytestmark = needs("x86")

MATMUL, CONV, DEPTHWISE = "MatMul+BiasAdd", "Conv2D+BiasAdd", "DepthwiseConv2dNative+BiasAdd"
SCALED = "BatchMatMulV2+Mul+Add"
SMALL = "use_onednn(input_elements=1)"


@pytest.fixture(scope="module")
def check():
    """Rewrites a function of `x`, and compares its kernels and its answers with those expected."""

    def answers(judge, graph_def, steps, optimize):
        return judge.run(graph_def.SerializeToString(), steps, job=b"", optimize=optimize)

    def check(function, shape, expected, pipeline="use_onednn", specials=None, **options):
        before = of_x(function, shape)
        result = rewrite(before, pipeline, **{"outputs": ["y"], "target": "x86", **options})
        assert kernels(result.model) == sorted(expected)
        inputs = requests(shape, (np.nan, np.inf, -np.inf) if specials is None else specials)
        fetches = [f"{name}:0" for name in options.get("outputs", "y")]
        steps = [Step(fetches, {"x:0": x}) for x in inputs]
        wanted = answers(plain, before, steps, optimize=False)
        runs = [(s, old) for s, old in zip(steps, wanted, strict=True) if not isinstance(old, str)]
        assert runs
        for judge in (plain, onednn):
            given = answers(judge, result.model, [step for step, _ in runs], optimize=True)
            for (step, old), new in zip(runs, given, strict=True):
                x = step.feeds["x:0"]
                where = f"on {x.shape} with {x[~np.isfinite(x)]}, oneDNN {judge is onednn}"
                assert not isinstance(new, str), f"{new} {where}"
                for one, other in zip(new, old, strict=True):
                    np.testing.assert_allclose(one, other, 1e-4, 1e-4, strict=True, err_msg=where)
        return result

    with (
        contextlib.closing(Judge(onednn=False)) as plain,
        contextlib.closing(Judge(onednn=True)) as onednn,
    ):
        yield check


def in_three_axes(x):
    """A dense layer of a sequence, with a residual after its reshape."""
    return x + tf.reshape(dense(tf.reshape(x, [-1, WIDTH])), tf.shape(x))


@cases(
    bias=(dense, ROWS, [MATMUL]),
    no_bias=(lambda x: x @ weights(WIDTH, 40), ROWS, [MATMUL]),
    one_column=(lambda x: dense(x, 1), (None, 1024), [MATMUL]),
    transposed=(lambda x: tf.matmul(x, weights(40, WIDTH), transpose_b=True), ROWS, [MATMUL]),
    square_both_ways=(
        lambda x: tf.matmul(x, w := weights(WIDTH, WIDTH), transpose_b=True) * (x @ w),
        ROWS,
        [MATMUL] * 2,
    ),
    elu=(lambda x: tf.nn.elu(dense(x)), ROWS, [f"{MATMUL}+Elu"]),
    tanh=(lambda x: tf.tanh(dense(x)), ROWS, [f"{MATMUL}+Tanh"]),
    two_slopes=(
        lambda x: tf.nn.leaky_relu(dense(x), 0.1) * tf.nn.leaky_relu(dense(x, seed=1), 0.3),
        ROWS,
        [f"{MATMUL}+LeakyRelu"] * 2,
    ),
    steep_slope=(lambda x: tf.nn.leaky_relu(dense(x), 2.0), ROWS, [MATMUL]),
    gelu=(lambda x: dense(gelu(dense(x))), ROWS, [MATMUL, f"{MATMUL}+GeluExact"]),
    gelu_by_erfc=(lambda x: dense(tf.nn.gelu(dense(x))), ROWS, [MATMUL, f"{MATMUL}+GeluExact"]),
    gelu_of_infinity_is_seen=(lambda x: gelu(dense(x)), ROWS, [MATMUL]),
    gelu_by_tanh=(lambda x: tanh_gelu(dense(x)), ROWS, [f"{MATMUL}+GeluApproximate"]),
    nearly_gelu=(lambda x: dense(gelu(dense(x), 1.414)), ROWS, [MATMUL] * 2),
    gelu_with_a_gap=(
        lambda x: dense(
            (y := dense(x)) * (0.5 + 0.5 * tf.math.erf(y * 0.5**0.5) + 0 * (y + 1) ** 0.5)
        ),
        ROWS,
        [MATMUL] * 2,
    ),
    residual=(lambda x: x + dense(x), ROWS, [f"{MATMUL}+Add"]),
    residual_read_again=(lambda x: (dense(y := -x) + y) * y, ROWS, [f"{MATMUL}+Add"]),
    residual_then_elu=(lambda x: tf.nn.elu(x + dense(x)), ROWS, [f"{MATMUL}+Add"]),
    two_layers_summed=(lambda x: dense(x) + dense(x, seed=1), ROWS, [MATMUL, f"{MATMUL}+Add"]),
    residual_of_sequence=(in_three_axes, (None, None, WIDTH), [f"{MATMUL}+Add"]),
    broadcast_residual=(lambda x: dense(x) + x[:1], ROWS, [MATMUL]),
    broadcast_layer=(lambda x: dense(x[:1]) + x, ROWS, [MATMUL]),
    residual_of_higher_rank=(lambda x: dense(x) + x[None], ROWS, [MATMUL]),
)
def test_products(check, case):
    check(*case)


@cases(
    bias=(conv, IMAGE, [CONV]),
    wider=(lambda x: conv(x, width=40), IMAGE, [CONV]),
    any_image=(lambda x: conv(conv(x, width=8), strides=2), ANY_IMAGE, [CONV] * 2),
    valid=(lambda x: conv(x, padding="VALID"), ANY_IMAGE, [CONV]),
    valid_strides=(lambda x: conv(x, 4, 8, [2, 3], "VALID"), ANY_IMAGE, [CONV]),
    open_width=(lambda x: conv(conv(x, 3, 8, 2, "VALID")), (None, 6, None, 4), [CONV] * 2),
    dilated=(lambda x: conv(x, 2, 8, 1, "VALID", dilations=[2, 3]), ANY_IMAGE, [CONV]),
    dilated_same=(lambda x: conv(x, dilations=2), IMAGE, [CONV]),
    explicit=(lambda x: conv(x, padding=around([1, 0], [0, 2])), ANY_IMAGE, [CONV]),
    wide_padding=(lambda x: conv(x, 1, padding=around([2, 0], [1, 2])), IMAGE, [CONV]),
    groups=(lambda x: conv(x, groups=4), IMAGE, [CONV]),
    group_a_channel=(lambda x: conv(x, groups=WIDTH), IMAGE, [CONV]),
    elu=(lambda x: tf.nn.elu(conv(x)), IMAGE, [f"{CONV}+Elu"]),
    leaky=(lambda x: tf.nn.leaky_relu(conv(x)), IMAGE, [f"{CONV}+LeakyRelu"]),
    swish=(lambda x: swish(conv(x)), IMAGE, [f"{CONV}+_MklSwish"]),
    residual=(lambda x: x + conv(x), ANY_IMAGE, [f"{CONV}+Add"]),
    residual_then_elu=(lambda x: tf.nn.elu(x + conv(x)), IMAGE, [f"{CONV}+Add+Elu"]),
    residual_then_swish=(lambda x: swish(x + conv(x)), IMAGE, [f"{CONV}+Add", "Swish"]),
    shortcut=(
        lambda x: conv(x, 1, 8, 2) + conv(x, 3, 8, 2),
        IMAGE,
        [CONV, f"{CONV}+Add"],
    ),
    broadcast_residual=(lambda x: conv(x) + x[:, :1], IMAGE, [CONV]),
    depthwise=(depthwise, ANY_IMAGE, [DEPTHWISE]),
    multiplier=(lambda x: depthwise(x, 2, 2, "VALID"), ANY_IMAGE, [DEPTHWISE]),
    depthwise_elu=(lambda x: tf.nn.elu(depthwise(x)), IMAGE, [f"{DEPTHWISE}+Elu"]),
    depthwise_swish=(lambda x: swish(depthwise(x)), ANY_IMAGE, [f"{CONV}+_MklSwish"]),
    strided_depthwise_swish=(
        lambda x: swish(depthwise(x, 1, 2, "VALID")),
        ANY_IMAGE,
        [f"{CONV}+_MklSwish"],
    ),
    depthwise_leaky=(lambda x: tf.nn.leaky_relu(depthwise(x)), IMAGE, [f"{CONV}+LeakyRelu"]),
    multiplier_swish=(lambda x: swish(depthwise(x, 2)), IMAGE, [DEPTHWISE, "Swish"]),
    depthwise_residual=(lambda x: x + depthwise(x), IMAGE, [DEPTHWISE]),
)
def test_convolutions(check, case):
    function, shape, _ = case
    result = check(*case)
    with tf.Graph().as_default():
        before, after = (
            tf.import_graph_def(graph_def, return_elements=["y:0"])[0].shape.as_list()
            for graph_def in (of_x(function, shape), result.model)
        )
    assert after == before


@pytest.mark.parametrize(
    ("amounts", "shape", "is_taken"),
    [
        (around([1, 1], [0, 2]), IMAGE, True),
        (around([0, 1], [1, 1]), ANY_IMAGE, True),
        (around([2, 2], [2, 2]), ANY_IMAGE, False),
        (around([3, 0], [0, 0]), IMAGE, False),
        ([[1, 0], [1, 1], [1, 1], [0, 0]], IMAGE, False),
        ([[0, 0], [1, 1], [1, 1], [0, 8]], IMAGE, False),
    ],
)
def test_a_pad_is_taken_in_unless_it_alone_could_give_a_pixel(check, amounts, shape, is_taken):
    result = check(lambda x: conv(tf.pad(x, amounts), 3, 8, 2, "VALID"), shape, [CONV])
    assert ("Pad" not in ops(result.model)) == is_taken


@pytest.mark.parametrize(
    ("function", "older", "newer"),
    [
        (lambda x: hard_swish(conv(x)), CONV, "_FusedHardSwish"),
        (lambda x: hard_swish(depthwise(x)), DEPTHWISE, "_FusedHardSwish"),
        (lambda x: mish(conv(x)), CONV, "Mish"),
    ],
)
def test_newer_activations_wait_for_a_target_whose_tensorflow_has_them(
    check, function, older, newer
):
    check(function, IMAGE, [older])
    check(function, IMAGE, [f"{older}+{newer}"], target="x86-vnni")


def test_serving_leaves_a_hard_swish_its_sixth_where_a_kernel_takes_it_all(check):
    def network(x):
        return conv((y := conv(x)) * (relu6(y + 3) / 6))

    check(network, IMAGE, [CONV, f"{CONV}+_FusedHardSwish"], "serving", target="x86-vnni")


def dead(x):
    """A layer whose results are all negative."""
    return tf.nn.bias_add(x @ weights(WIDTH, WIDTH), [-99.0] * WIDTH)


@cases(
    output=(lambda x: relu(dense(x)), ROWS, [MATMUL]),
    relu6=(lambda x: dense(relu6(dense(x))), ROWS, [MATMUL] * 2),
    between_products=(lambda x: dense(relu(dense(x))), ROWS, [MATMUL, f"{MATMUL}+LeakyRelu"]),
    block=(lambda x: conv(relu(x * x + conv(x))), IMAGE, [CONV, f"{CONV}+Add"]),
    between_convolutions=(lambda x: conv(relu(conv(x)), 1), IMAGE, [CONV, f"{CONV}+LeakyRelu"]),
    narrow=(lambda x: conv(relu(conv(x, width=2))), IMAGE, [CONV] * 2),
    groups=(lambda x: conv(relu(conv(x, groups=WIDTH))), IMAGE, [CONV] * 2),
    before_groups=(lambda x: conv(relu(conv(x, 1)), groups=WIDTH), IMAGE, [CONV] * 2),
    before_depthwise=(lambda x: depthwise(relu(conv(x, 1))), IMAGE, [CONV, DEPTHWISE]),
    separable=(
        lambda x: conv(relu(depthwise(relu(conv(x, 1)))), 1),
        IMAGE,
        [CONV, f"{CONV}+LeakyRelu", DEPTHWISE],
        "use_onednn",
        [np.nan],
    ),
    shortcut=(
        lambda x: relu((y := relu(conv(x, 1) + conv(x))) + conv(y)),
        IMAGE,
        [CONV, f"{CONV}+Add", f"{CONV}+Add+LeakyRelu"],
    ),
    compared=(lambda x: tf.sign(relu(dense(x))), ROWS, [MATMUL]),
    compared_after_a_bias=(
        lambda x: tf.sign(dense(relu(dense(x)))),
        ROWS,
        [MATMUL, f"{MATMUL}+LeakyRelu"],
    ),
    zeros_compared=(lambda x: tf.sign(relu(dead(x)) @ weights(WIDTH, 40)), ROWS, [MATMUL] * 2),
    masked=(
        lambda x: conv(relu(conv(x) + (conv(x, seed=1) + tf.cast(x > 1, tf.float32) * -3e38))),
        IMAGE,
        [CONV, *[f"{CONV}+Add"] * 2],
        "use_onednn",
        [],
    ),
    depthwise=(lambda x: conv(relu(depthwise(x))), IMAGE, [CONV, DEPTHWISE]),
)
def test_rectifiers_keep_nan(check, case):
    check(*case)


def test_rectifiers_are_fused_where_nan_may_be_dropped(check):
    expected = [f"{CONV}+Add+Relu", f"{DEPTHWISE}+Relu6"]
    pipeline = "serving(drop_nan=true)"
    check(lambda x: relu6(depthwise(relu(x + conv(x)))), IMAGE, expected, pipeline, specials=())


def test_rectifiers_are_fused_behind_a_test_for_nan(check):
    def network(x):
        x = relu6(conv(x) * 0.9)
        for seed in range(2):
            x = relu6(conv(relu6(depthwise(x) * 0.9), 1, seed=seed) * 0.9)
        return dense(tf.reduce_mean(x, [1, 2]))

    check(network, IMAGE, [CONV, MATMUL, *[f"{CONV}+Relu6", f"{DEPTHWISE}+Relu6"] * 2], "serving")


def masked(mask):
    return lambda x: scores(x) / 3 + mask(x)


@cases(
    plain=(scores, HEADS, ["BatchMatMulV2"]),
    three_axes=(lambda x: scores(x) * 2, (None, None, 4), ["BatchMatMulV2"]),
    nothing_to_sum=(masked(lambda x: tf.ones(3)), (None, 2, 3, None), ["BatchMatMulV2"]),
    broadcast_batch=(lambda x: tf.matmul(x[:1], x[:, :1], True) * 2, (None, 2, 3, 4), [SCALED]),
    two_scales=(lambda x: (scores(x) * 2) * (scores(-x) / 3), HEADS, [SCALED] * 2),
    mask_of_keys=(masked(lambda x: x[:, :1, None, :, 0]), HEADS, [SCALED]),
    mask_of_pairs=(masked(lambda x: scores(x[0, 0])), HEADS, [SCALED]),
    mask_of_heads=(masked(lambda x: x[:1, :, :, :1] - x[:1, :, None, :, 1]), HEADS, [SCALED]),
    two_masks=(
        lambda x: (scores(x) + x[:, :1, None, :, 0]) * (scores(-x) + x[:1, :1, None, :, 1]),
        HEADS,
        [SCALED] * 2,
    ),
    mask_with_more_rows=(lambda x: scores(x[:1]) + x[:, :1, None, :, 0], HEADS, [SCALED]),
    mask_with_more_keys=(
        lambda x: scores(x[:, :, :1]) + x[:, :, :, :1] * x[:, :, None, :, 1],
        HEADS,
        [SCALED],
    ),
    mask_of_higher_rank=(masked(lambda x: x[None, :, :1, None, :, 0]), HEADS, [SCALED]),
    softmax=(lambda x: tf.nn.softmax(scores(x)) @ x, HEADS, ["Softmax", *["BatchMatMulV2"] * 2]),
    softmax_of_input=(
        lambda x: tf.nn.softmax(x) @ tf.ones_like(x),
        (None, 3, 3),
        ["Softmax", "BatchMatMulV2"],
    ),
    softmax_as_output=(lambda x: tf.nn.softmax(scores(x)), HEADS, ["BatchMatMulV2"], "serving", ()),
)
def test_attention(check, case):
    check(*case)


def test_a_row_that_is_wholly_masked_stays_nan(check):
    mask = np.triu(np.full((3, 3), -np.inf, np.float32))
    expected = [SCALED, "Softmax", "BatchMatMulV2"]
    check(lambda x: tf.nn.softmax(scores(x) + mask) @ x, (None, 2, 3, 4), expected)


@cases(
    rows=(norm, ROWS, ["LayerNorm"]),
    sequences=(lambda x: norm(x, 2), (None, None, 7), ["LayerNorm"]),
    images=(norm, (None, None, 3, 7), ["LayerNorm"]),
    one_column=(norm, (None, 1), ["LayerNorm"]),
    two_epsilons=(lambda x: norm(x / 99) + norm(x / 98, epsilon=0.1), ROWS, ["LayerNorm"] * 2),
    gain_of_rows=(lambda x: norm(x, gain=(3, 1)), (None, 3, 3), ["LayerNorm"]),
    gain_of_higher_rank=(lambda x: norm(x, gain=(1, 1, WIDTH)), ROWS, ["LayerNorm"]),
    other_axis=(lambda x: swish(norm(x, 1)), (None, 3, 3), ["Swish"]),
    swish=(swish, (None, None), ["Swish"]),
    swish_of_six_axes=(swish, (None, 2, 1, 2, 1, 2), ["Swish"]),
    swish_of_vector=(swish, (None,), ["Swish"]),
)
def test_norms_and_swishes(check, case):
    check(*case)


@cases(
    pointwise=(lambda x: conv(x, 1, 8), IMAGE, [MATMUL]),
    pointwise_residual=(lambda x: x + conv(x, 1), IMAGE, [f"{MATMUL}+Add"]),
    pointwise_swish=(lambda x: swish(conv(x, 1)), IMAGE, [f"{CONV}+_MklSwish"]),
    one_pixel=(lambda x: swish(conv(x, 1)), (None, 1, 1, WIDTH), [MATMUL]),
    strides=(lambda x: conv(x, 1, strides=2), IMAGE, [CONV]),
    groups=(lambda x: conv(x, 1, groups=2), IMAGE, [CONV]),
    any_image=(lambda x: conv(x, 1), ANY_IMAGE, [CONV]),
    swish=(swish, ROWS, []),
)
def test_small_forms_are_right_for_all_shapes(check, case):
    check(*case, SMALL)


def test_a_small_transpose_moves_integers_unless_that_would_give_a_wrong_gradient(check):
    def swapped(x):
        return tf.transpose(x, [1, 0, 2, 3])

    beside_kernel = check(
        lambda x: scores(x + swapped(x)), (None, None, 2, 3), ["BatchMatMulV2"], SMALL
    )
    before_kernel = check(
        lambda x: scores(swapped(x)) + x[0, 0, 0, 0], (2, 2, 2, 3), ["BatchMatMulV2"], SMALL
    )
    assert ops(beside_kernel.model)["Bitcast"] == 2
    assert "Bitcast" not in ops(before_kernel.model)


def test_the_given_shape_decides_what_is_small():
    def rewritten(rows):
        check = graphwright.Check(shapes={"x": [rows, WIDTH]})
        options = {"outputs": ["y"], "target": "x86", "check": check}
        return rewrite(of_x(norm, ROWS), "use_onednn", **options)

    assert "quicker on one thread" in str(declined(rewritten(8)))
    assert kernels(rewritten(8000).model) == ["LayerNorm"]


@pytest.mark.parametrize(
    ("function", "shape", "reason"),
    [
        (lambda x: tf.matmul(x, weights(WIDTH, WIDTH), True), (WIDTH, None), "not transpose"),
        (lambda x: conv(x, data_format="NCHW"), (None, 4, 4, 4), "NHWC"),
        (lambda x: tf.nn.conv2d(x, weights(1, 1, 4, 4), 1, "SAME"), [None] * 4, "channels"),
        (lambda x: conv(x, 1, padding=around([1, 1], [1, 1])), ANY_IMAGE, "empty image"),
        (lambda x: depthwise(x, padding=around([1, 1], [1, 1])), IMAGE, "no such padding"),
        (lambda x: depthwise(x, dilations=[1, 2, 2, 1]), IMAGE, "dilation"),
    ],
)
def test_refusals(function, shape, reason):
    result = rewrite(of_x(function, shape), "use_onednn", outputs=["y"], target="x86")
    assert reason in str(declined(result))
    assert not kernels(result.model)


@pytest.mark.may_not_fire
def test_other_devices_dtypes_and_targets_get_no_kernel():
    def on_gpu(x):
        with tf.device("/GPU:0"):
            return swish(norm(dense(x)))

    for graph_def, target in (
        (of_x(on_gpu, ROWS), "x86"),
        (of_x(lambda x: swish(scores(x)), HEADS, tf.float64), "x86"),
        (of_x(encoder, OPEN), "portable"),
        (of_x(encoder, OPEN), "gpu"),
    ):
        assert not kernels(rewrite(graph_def, "serving", outputs=["y"], target=target).model)


def test_a_weight_that_can_be_fed_is_not_cached():
    def network(x):
        return dense(x @ tf.constant(normal(WIDTH, WIDTH), name="fed"))

    options = {"inputs": ["x", "fed"], "outputs": ["y"], "target": "x86"}
    result = rewrite(of_x(network, ROWS), "use_onednn", **options)
    assert (kernels(result.model), ops(result.model)["MatMul"]) == ([MATMUL], 1)


def test_weights_are_stored_for_one_row_and_shared_ones_are_not_copied(check):
    def model(x):
        shared, own = weights(WIDTH, WIDTH), tf.constant(normal(WIDTH, 40), name="own")
        return tf.sin(tf.sin(x @ shared) @ shared) @ own

    after = check(model, ROWS, [MATMUL] * 3).model
    products = [node for node in after.node if node.op.startswith("_Mkl")]
    flags = {n.input[1]: (n.attr["transpose_b"].b, n.attr["is_filter_const"].b) for n in products}
    assert flags.pop("own") == (True, True) and list(flags.values()) == [(False, False)]


def test_the_copies_of_products_weights_are_bounded():
    wide = np.eye(4096, dtype=np.float32)  # 64 MiB
    before = of_x(lambda x: x @ wide @ wide[::-1] @ wide[:, :1], (None, 4096))
    after = rewrite(before, "use_onednn", outputs=["y"], target="x86").model
    cached = [n.attr["is_filter_const"].b for n in after.node if n.op.startswith("_Mkl")]
    assert sorted(cached) == [False, True, True]


def test_a_chain_ends_at_an_output(check):
    def network(x):
        return tf.tanh(tf.add(x, dense(x), name="inner")) + dense(relu(dense(x), name="hidden"))

    expected = [MATMUL, *[f"{MATMUL}+Add"] * 2]
    check(network, ROWS, expected, outputs=["y", "inner", "hidden"])


def test_control_edges_survive(check):
    def network(x):
        with tf.control_dependencies([tf.debugging.assert_less(tf.shape(x)[0], 9, name="few")]):
            waiting = dense(x)
        awaited = dense(tf.tanh(waiting), seed=1)
        with tf.control_dependencies([awaited]):
            return tf.nn.elu(awaited) * -x

    result = check(network, ROWS, [MATMUL, f"{MATMUL}+Tanh"])
    with pytest.raises(tf.errors.InvalidArgumentError, match="few"):
        run(result.model, "y:0", x=normal(9, WIDTH))


@pytest.mark.parametrize("place", PLACES)
def test_in_loops_and_branches(check, place):
    def body(x):
        x = tf.ensure_shape(x, ANY_IMAGE)
        y = conv(tf.nn.elu(conv(x, width=8)), seed=1)
        return tf.ensure_shape(swish(norm(y)), ANY_IMAGE)

    expected = [CONV, f"{CONV}+Elu", "LayerNorm", "Swish"]
    check(PLACES[place](body), ANY_IMAGE, expected, specials=())


def block(x, w=None):
    y = relu(conv(tf.pad(x, around([1, 1], [1, 1])), 3, WIDTH, 2, "VALID"))
    y = tf.nn.conv2d(y, weights(3, 3, WIDTH, WIDTH) if w is None else w, 1, "SAME")
    return dense(tf.reduce_sum(swish(y), [1, 2]), 128)


@pytest.mark.parametrize("options", ["", "(input_elements=1)"])
@pytest.mark.parametrize(("function", "shape"), [(block, ANY_IMAGE), (encoder, OPEN)])
def test_a_result_can_be_rewritten_again(check, function, shape, options):
    pipeline = f"serving{options}"
    once = rewrite(of_x(function, shape), pipeline, outputs=["y"], target="x86", verify="require")
    assert once.report.verification.verdict == EQUIVALENT
    assert kernels(once.model)
    check(function, shape, kernels(once.model), f"{pipeline} {pipeline}", specials=[np.nan])


@pytest.mark.may_not_fire
def test_a_kernel_that_takes_the_place_of_another_node_keeps_its_label():
    class Hoist(GraphPass):
        name = "hoist"

        def apply(self, rewriter):
            [end] = rewriter.nodes("Identity")
            kernel = end.inputs[0].node
            rewriter.replace(end, Builder.like(kernel, *kernel.inputs))

    fused = rewrite(of_x(dense, ROWS), "use_onednn", outputs=["y"], target="x86").model
    moved = run_passes_on(fused, Hoist(), outputs=["y"]).model
    assert nodes(moved)["y"].attr["_kernel"].s == b"MklNameChangeOp"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A SavedModel, and its result."""
    folder = tmp_path_factory.mktemp("saved")
    save(folder / "in", block, IMAGE, w=normal(3, 3, WIDTH, WIDTH) / 17)
    graphwright.rewrite(folder / "in", "serving", output=folder / "out", target="x86")
    return folder / "in", folder / "out"


@pytest.mark.may_not_fire
def test_a_saved_model_keeps_its_weights_in_the_checkpoint(saved):
    original, result = saved
    assert {f"{CONV}+LeakyRelu", f"{CONV}+_MklSwish", MATMUL} == set(
        kernels(meta_graph(result).graph_def)
    )
    assert stored(result) == [[3, 3, WIDTH, WIDTH]] * 2 + [[128, WIDTH]]
    served = c_loader.Loaded(result)
    for rows in (1, 9):
        x = normal(rows, *IMAGE[1:]) / 9
        assert_serves_alike(original, result, x=x)
        answer = served.run("serving_default", {"x": tf.make_tensor_proto(x)})["y"]
        np.testing.assert_allclose(answer, in_python(original, x=x)["y"], 1e-4, 1e-5)


@pytest.mark.may_not_fire
def test_what_cannot_take_the_kernels_says_so(saved, tmp_path):
    with refused("CANNOT_CONVERT", "oneDNN's kernels. Convert the model that"):
        graphwright.rewrite(saved[1], output=tmp_path / "model.tflite")
    with refused("CANNOT_LOWER", "target portable"):
        graphwright.rewrite(saved[0], "serving lower_to_corert", target="x86")
    model, x = tf.saved_model.load(saved[1]), tf.ones([1, *IMAGE[1:]])
    with pytest.raises(LookupError, match="_MklNative"), tf.GradientTape() as tape:
        tape.watch(x)
        model.signatures["serving_default"](x=x)


def test_a_weight_that_a_signature_trains_is_read_in_each_call(tmp_path):
    module = tf.Module()
    module.w = tf.Variable(normal(WIDTH, WIDTH))
    traced = functools.partial(tf.function, input_signature=[tf.TensorSpec(ROWS)], autograph=False)

    def predict(x):
        return {"y": tf.tanh(dense(x)) @ module.w}

    def train(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(predict(x)["y"] ** 2)
        module.w.assign_sub(tape.gradient(loss, module.w))
        return {"loss": loss}

    signatures = {"serving_default": traced(predict), "train": traced(train)}
    tf.saved_model.save(module, tmp_path / "in", signatures)
    result = rewrite(tmp_path / "in", "serving", output=tmp_path / "out", target="x86")
    assert changes(result)["products fused"]
    model, x = tf.saved_model.load(tmp_path / "out"), tf.constant(normal(3, WIDTH))
    for _ in range(2):
        answer = model.signatures["serving_default"](x=x)["y"]
        np.testing.assert_allclose(answer, predict(x)["y"], 1e-4, 1e-4)
        np.testing.assert_allclose(model.signatures["train"](x=x)["loss"], train(x)["loss"], 1e-4)
