"""Results are judged with TensorFlow's optimizers on, against the original with them off."""

from typing import NamedTuple

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from tests.support.control_flow import PLACES
from tests.support.default_settings import deployed_answers
from tests.support.graphs import nodes, of_x, placeholder, rewrite, v1, weights

ALONE = "freeze guard_fusions"
PIPELINES = (ALONE, "inference", "serving")
ROWS, TOKENS, IMAGE, VOLUME = (4, 4), (2, 5, 4), (2, 4, 4, 4), (2, 3, 3, 3, 4)


def variable(*shape, value=None, dtype=tf.float32):
    with tf.init_scope():
        seed = len(v1.global_variables())
        initial = weights(*shape, seed=seed) if value is None else tf.fill(shape, value)
        return tf.convert_to_tensor(v1.Variable(tf.cast(initial, dtype)))


def norm(x, axes, *shape, epsilon=1e-5, variance_axes=None):
    x = tf.tanh(x / 100) if x.op.type != "Split" else x  # A small variance shows the epsilon.
    mean = tf.reduce_mean(x, axes, keepdims=True)
    squares = tf.math.squared_difference(x, tf.stop_gradient(mean))
    variance = tf.reduce_mean(squares, variance_axes or axes, keepdims=True)
    scale = tf.math.rsqrt(variance + epsilon) * variable(*shape, dtype=x.dtype)
    return x * scale + (variable(*shape, dtype=x.dtype) - mean * scale)


def conv(x, depth=4, channels=4, padding="SAME", make=variable):
    sizes = [2] * (x.shape.rank - 2)
    op = tf.nn.conv2d if x.shape.rank == 4 else tf.nn.conv3d
    return op(x, make(*sizes, depth, channels), [1] * x.shape.rank, padding)


def depthwise(x, padding="SAME"):
    return v1.nn.depthwise_conv2d_native(x, variable(2, 2, 4, 1), [1] * 4, padding)


def affine(x, make=variable):
    return x * make(4) + make(1, 4)[0]


def biased(x, layout=None):
    return tf.nn.bias_add(x, variable(4), layout)


def variable_shape(x):
    return tf.cast(variable(4, value=1.0) * x.shape.as_list(), tf.int32)


def scaled(x, value=0.5):
    return x * variable(value=value)


def padded(x, batch=0, channels=0):
    spatial = [[1, 1]] * (x.shape.rank - 2)
    return scaled(tf.pad(x, [[batch, 0], *spatial, [channels, 0]]))


def vector(x):
    return tf.sin(x[0, 0, 0])


def second_half(x, axis=0):
    return tf.split(x, 2, axis)[1]


def leaky(x, *shape, slope=0.2):
    return tf.maximum(x, x * variable(*shape, value=slope))


def gelu(x, *shape, half=0.5):
    return x * (variable(*shape, value=half) * (1 + tf.math.erf(x * 0.5**0.5)))


def tanh_gelu(x, cubic=0.044715):
    inner = (2 / np.pi) ** 0.5 * (x + variable(value=cubic) * (x * x * x))
    return 0.5 * x * (1 + tf.tanh(inner))


def dense(x):
    return biased(x @ variable(4, 4))


def hard_swish(x, sixth=1 / 6):
    return x * (tf.nn.relu6(x + 3) * sixth)


def swish(x):
    return x * tf.sigmoid(x)


def mish(x):
    return x * tf.tanh(tf.nn.softplus(x))


def minus_one(x):
    return -tf.sign(abs(x))


def compiled_groups(x):
    """How Keras runs a convolution that has groups."""
    convolve = tf.function(lambda x, w: tf.nn.conv2d(x, w, 1, "SAME"), jit_compile=True)
    return convolve(x, variable(2, 2, 2, 4))


def leaky_in_call(x):
    inner = tf.function(lambda x, slope: tf.maximum(x, x * slope), autograph=False)
    return inner(tf.sin(x), variable(value=2.0))


class Case(NamedTuple):
    body: object
    shape: tuple = IMAGE
    declared: tuple | None = None


def placed(name, body):
    return {
        f"{name} in {where}": Case(lambda x, place=place: place(body)(scaled(x)), (1, 4, 4, 4))
        for where, place in PLACES.items()
    }


def inner_norm(x):
    x = tf.tanh(x[0] / 100)
    mean = tf.reduce_mean(x, 2, keepdims=True)
    variance = tf.reduce_mean(tf.math.squared_difference(x, mean), 2, keepdims=True)
    return tf.nn.batch_normalization(x, mean, variance, variable(4), variable(4), 1e-6)[None]


GUARDED = {
    "layer norm": Case(lambda x: norm(x, 2, 4), TOKENS, (None, None, 4)),
    "layer norm, scalar gain": Case(lambda x: norm(x, 2, epsilon=1e-3), TOKENS),
    "layer norm, gain of rank 3": Case(lambda x: norm(x, 2, 1, 1, 4, epsilon=1e-3), TOKENS),
    "layer norm, float64": Case(lambda x: norm(tf.cast(x, "float64"), 1, 4, epsilon=1e-3), ROWS),
    "layer norm, positions": Case(lambda x: norm(x, 2, 4, epsilon=1e-3) + variable(5, 4), TOKENS),
    "instance norm, scalar gain": Case(lambda x: norm(x, [1, 2])),
    "instance norm, gain by row": Case(lambda x: norm(x, [1, 2], 4, 1, 1)),
    "instance norm, gain by column": Case(lambda x: norm(x, [2, 3], 4)),
    "instance norm, port 1": Case(lambda x: norm(second_half(x), [1, 2], 4)),
    "instance norm, other axes": Case(lambda x: norm(x, [1, 2], 4, variance_axes=[1, 2, 3])),
    "instance norm, epsilons": Case(lambda x: norm(x, [1, 2], 4, epsilon=[1e-5, 1e-3, 0.1, 1])),
    "maximum, steep": Case(lambda x: leaky(x, slope=2.0)),
    "maximum, divisor": Case(lambda x: tf.maximum(x, x / variable(value=0.5))),
    "maximum, broadcast": Case(lambda x: leaky(x, 1, 1, 1), ROWS),
    "maximum, port 1": Case(lambda x: leaky(second_half(x))),
    "maximum, slope passed to a call": Case(leaky_in_call),
    "nearly GELU": Case(lambda x: gelu(dense(x), half=0.508), ROWS),
    "GELU, broadcast": Case(lambda x: gelu(dense(x), 1, 1, 1), ROWS),
    "GELU by Erfc, gain": Case(lambda x: scaled(tf.nn.gelu(dense(x)), 0.985), ROWS),
    "nearly GELU by Tanh": Case(lambda x: tanh_gelu(dense(x), cubic=0.053), ROWS),
    "GELU by Tanh, gain": Case(lambda x: scaled(tanh_gelu(dense(x)), 0.985), ROWS),
    "nearly hard swish": Case(lambda x: hard_swish(affine(conv(x)), 0.16)),
    "hard swish, gain": Case(lambda x: scaled(hard_swish(biased(conv(x))), 1.04)),
    "hard swish, gains": Case(lambda x: scaled(scaled(hard_swish(biased(conv(x))), 2.0), 0.505)),
    "swish, LeakyRelu": Case(lambda x: tf.nn.leaky_relu(swish(affine(conv(x))))),
    "swish, maximum": Case(lambda x: leaky(swish(affine(conv(x))))),
    "hard swish, mish": Case(lambda x: mish(hard_swish(affine(conv(x))))),
    "residual, mish": Case(lambda x: mish(affine(conv(x)) + x)),
    "padded Conv3D, mish": Case(lambda x: mish(conv(padded(x), padding="VALID")), VOLUME),
    "products, port 1": Case(lambda x: scaled(second_half(x)) @ x[:1] + x[:1, :1]),
    "products, addend port 1": Case(lambda x: scaled(x) @ x + tf.split(x, 4, 1)[1]),
    "products, broadcast": Case(lambda x: scaled(x[:1]) @ x[:1] + x[:, :1]),
    "products, open size broadcast": Case(
        lambda x: scaled(x) @ x + tf.tile(x, [3, 1, 1, 1]), (1, 4, 4, 4), (None, 4, 4, 4)
    ),
    "products, scale of rank 4": Case(lambda x: (x[0] * variable(1, 1, 1, 1)) @ x[0] + x[:1, :1]),
    "bias of rank 3": Case(lambda x: x @ variable(4, 4) * variable(4) + variable(1, 1, 4), ROWS),
    "transposed, residual": Case(lambda x: affine(tf.matmul(x, variable(4, 4), True)) + x, ROWS),
    "padded channels": Case(lambda x: biased(conv(padded(x, channels=1), 5, padding="VALID"))),
    "padded batch": Case(lambda x: conv(padded(x, batch=1), padding="VALID")),
    "Conv3D padded twice": Case(lambda x: conv(padded(x)), VOLUME),
    "explicit depthwise": Case(lambda x: affine(depthwise(x, [[0, 0], [1, 2], [2, 1], [0, 0]]))),
    "compiled groups": Case(lambda x: biased(compiled_groups(x))),
    "squeezed channel": Case(lambda x: biased(scaled(tf.squeeze(conv(x, channels=1), -1)))),
    "Conv2D, map": Case(lambda x: affine(conv(x)) + variable(1, 4, 4, 1)),
    "Conv3D, map": Case(lambda x: affine(conv(x)) + variable(1, 3, 3, 3, 1), VOLUME),
    "depthwise, map": Case(lambda x: affine(depthwise(x)) + variable(1, 4, 4, 1)),
    "MatMul, map": Case(lambda x: affine(x @ variable(4, 4)) + variable(4, 1), ROWS),
    "NCHW bias, map": Case(lambda x: biased(x, "NCHW") + variable(1, 1, 4, 4)),
    "computed bias, one value": Case(lambda x: tf.nn.bias_add(x, vector(x)) + variable(1)),
    "computed NCHW bias": Case(lambda x: tf.nn.bias_add(x, vector(x), "NCHW") + variable(4)),
    "one value, bias": Case(lambda x: biased(x + vector(x)[:1])),
    "vector, NCHW bias": Case(lambda x: biased(x + vector(x), "NCHW")),
    "epsilon": Case(lambda x: tf.math.log(minus_one(x) + variable(value=1.0) + 1e-8)),
    "rounding": Case(lambda x: abs(x) + variable(value=1e7) - variable(value=1e7)),
    "overflow": Case(lambda x: abs(x * 1e-30) / variable(value=1e-30) / variable(value=1e-20)),
    "exponent of higher rank": Case(lambda x: x ** variable(1, 1, 1, value=2.0), ROWS),
    "exponents, one column": Case(lambda x: abs(x) ** variable(4, value=0.5), (4, 1), (4, None)),
    "doubled in a loop": Case(lambda x: PLACES["Switch loop"](lambda v: v + v)(scaled(x))),
    "doubled through a reshape": Case(
        lambda x: PLACES["Switch loop"](lambda v: tf.reshape(v, variable_shape(x)) + v)(scaled(x))
    ),
    "doubled in a branch": Case(
        lambda x: PLACES["If"](lambda v: tf.stop_gradient(v) + v)(scaled(abs(x)) ** 2)
    ),
    **placed("layer norm", inner_norm),
    **placed("map", lambda x: affine(conv(x, make=weights), weights) + weights(1, 4, 4, 1)),
}

# `fold_affine` makes no `BiasAdd` for these, so they need no guard.
AVOIDED = {
    "groups": Case(lambda x: tf.nn.elu(affine(conv(x, depth=2)))),
    "groups, unknown channels": Case(lambda x: affine(conv(x, depth=2)), IMAGE, (None,) * 4),
    "groups, Sub": Case(lambda x: conv(x, depth=2) - variable(4)),
    "groups, 1-D": Case(lambda x: affine(tf.nn.conv1d(x, variable(3, 2, 4), 1, "SAME")), TOKENS),
    "compiled groups, Add": Case(lambda x: compiled_groups(x) + variable(1, 1, 1, 4)),
    "squeezed channel, Add": Case(lambda x: tf.squeeze(conv(x, channels=1)) + variable(4)),
    **placed("groups", lambda x: affine(conv(x, depth=2, make=weights), weights)),
}

# With the end of the name of the kernel that oneDNN must still get.
FUSED = {
    "Conv2D+BiasAdd+Relu": Case(lambda x: tf.nn.relu(biased(conv(x)))),
    "DepthwiseConv2dNative+BiasAdd+Relu6": Case(lambda x: tf.nn.relu6(biased(depthwise(x)))),
    "PadWithFusedConv2D+BiasAdd": Case(lambda x: affine(conv(padded(x), padding="VALID"))),
    "Conv2D+BiasAdd+_FusedHardSwish": Case(lambda x: hard_swish(affine(conv(x)))),
    "MatMul+BiasAdd+GeluExact": Case(lambda x: gelu(dense(x)), ROWS),
    "BiasAdd+GeluExact": Case(lambda x: tf.nn.gelu(dense(x)), ROWS),
    "BiasAdd+GeluApproximate": Case(lambda x: tanh_gelu(dense(x)), ROWS),
    "Square": Case(lambda x: x ** variable(4, value=2.0)),
    "BatchMatMulV2+Mul+Add": Case(lambda x: scaled(x) @ x + x[:, :1]),
    "LayerNorm": Case(lambda x: norm(x, 2, 4, epsilon=1e-3), TOKENS),
    "InstanceNorm": Case(lambda x: norm(x, [1, 2], 4)),
    "LeakyRelu": Case(leaky),
}
CASES = GUARDED | AVOIDED | FUSED


class Outcome(NamedTuple):
    x: np.ndarray
    expected: np.ndarray
    results: dict


def freeze(case, folder):
    x = np.random.default_rng(0).normal(size=case.shape).astype("f")
    config = v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.Graph().as_default():
        y = tf.identity(case.body(placeholder(shape=case.declared or case.shape)), name="y")
        with v1.Session(config=config) as session:
            session.run(v1.global_variables_initializer())
            expected = session.run(y, {"x:0": x})
            saved = v1.train.Saver().save(session, str(folder / "model"))
    results = {}
    for pipeline in PIPELINES:
        path = folder / f"{pipeline}.pb"
        graphwright.rewrite(f"{saved}.meta", pipeline, outputs=["y"], output=path, verify="off")
        results[pipeline] = v1.GraphDef.FromString(path.read_bytes())
    return Outcome(x, expected, results)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return {name: freeze(case, tmp_path_factory.mktemp("case")) for name, case in CASES.items()}


@pytest.fixture(scope="module")
def answers(outcomes):
    return deployed_answers(
        {
            (name, pipeline): (graph_def, outcome.x)
            for name, outcome in outcomes.items()
            for pipeline, graph_def in outcome.results.items()
        }
    )


def guards(graph_def):
    bodies = [graph_def.node, *(function.node_def for function in graph_def.library.function)]
    return [node.name for body in bodies for node in body if "_grappler_do_not_remove" in node.attr]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.may_not_fire
@pytest.mark.slow
def test_result_is_right_under_default_settings(name, outcomes, answers):
    _, expected, results = outcomes[name]
    assert any(map(guards, results.values())) == (name in GUARDED)
    for pipeline in PIPELINES:
        for runtime, (value, _) in answers[name, pipeline].items():
            where = f"{pipeline}, {runtime}"
            assert not isinstance(value, str), f"{where}: {value}"
            tolerance = 1e-4 * abs(expected).max()
            np.testing.assert_allclose(value, expected, atol=tolerance, err_msg=where, strict=True)


@pytest.mark.parametrize("kernel", FUSED)
@pytest.mark.may_not_fire
@pytest.mark.slow
def test_good_fusion_still_happens(kernel, answers):
    kernels = answers[kernel, "inference"]["session", True].kernels
    assert any(name.endswith(kernel) for name in kernels), kernels


@pytest.mark.parametrize("name", GUARDED)
@pytest.mark.may_not_fire
@pytest.mark.slow
def test_second_run_changes_nothing(name, outcomes):
    assert any(map(guards, outcomes[name].results.values()))
    for graph_def in outcomes[name].results.values():
        [step] = rewrite(graph_def, "guard_fusions", outputs=["y"]).report.passes
        assert not step.changes


def test_guard_is_reported_and_outlasts_tidying():
    graph_def = of_x(lambda x: tf.maximum(x, x * 2))
    result = rewrite(graph_def, "guard_fusions remove_identities prune", outputs=["y"])
    [change] = result.report.passes[0].changes
    assert (change.name, change.count) == ("activations guarded", 1)
    assert nodes(result.model)["Maximum"].input == ["x", *guards(result.model)]


def test_freezing_for_a_pb_file_guards_too(tmp_path):
    module = tf.Module()
    module.slope = tf.Variable(2.0)
    serve = tf.function(lambda x: tf.maximum(x, x * module.slope), autograph=False)
    signature = serve.get_concrete_function(tf.TensorSpec([4]))
    tf.saved_model.save(module, str(tmp_path / "model"), signatures=signature)
    rewrite(tmp_path / "model", "prune", output=tmp_path / "frozen.pb")
    assert guards(v1.GraphDef.FromString((tmp_path / "frozen.pb").read_bytes()))


def test_a_pad_that_a_new_bias_waits_for_is_guarded():
    def function(x):
        padded = tf.pad(PLACES["Switch branch"](tf.tanh)(x), [[0, 0], [2, 0], [0, 2], [0, 0]])
        with tf.control_dependencies([padded]):
            bias = weights(1, 4)
        return tf.nn.relu(tf.nn.conv2d(padded, weights(2, 2, 4, 4), 1, "VALID") + bias)

    pipeline = "fuse_kernels guard_fusions(drop_nan=true)"
    result = rewrite(of_x(function, (None, 4, 4, 4)), pipeline, outputs="y")
    [guard] = guards(result.model)
    assert nodes(result.model)[guard].input == ["Pad"]


@pytest.mark.parametrize(
    ("pipeline", "completed"),
    [
        ("fold_affine", "fold_affine guard_fusions"),
        ("fold_affine prune obfuscate_names", "fold_affine prune guard_fusions obfuscate_names"),
        ("guard_fusions fold_affine", "guard_fusions fold_affine guard_fusions"),
        ("fold_affine guard_fusions prune", "fold_affine guard_fusions prune"),
    ],
)
def test_a_pipeline_that_folds_is_guarded_without_asking(pipeline, completed):
    """Unguarded, the depthwise convolution and its bias abort TensorFlow under oneDNN."""

    def function(x):
        padding = [[0, 0], [1, 1], [1, 1], [0, 0]]
        y = v1.nn.depthwise_conv2d_native(x, weights(3, 3, 4, 1), [1] * 4, padding)
        return tf.nn.bias_add(y * weights(4), weights(4, seed=1))

    result = rewrite(of_x(function, IMAGE), pipeline, outputs="y", verify="require")
    assert result.report.pipeline == completed
    assert len(guards(result.model)) == 1
