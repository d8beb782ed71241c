import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from tests.support.control_flow import PLACES
from tests.support.graphs import (
    applied,
    build,
    declined,
    nodes,
    of_x,
    ops,
    placeholder,
    rewrite,
    run,
    v1,
    weights,
)

IMAGE = (None, 4, 4, 4)
MATRIX = (None, 4)
SHARED = {
    "Relu": tf.nn.relu,
    "Relu6": tf.nn.relu6,
    "Elu": tf.nn.elu,
    "LeakyRelu": lambda x: tf.nn.leaky_relu(x, 0.37),
}
ACTIVATIONS = SHARED | {"Tanh": tf.tanh, "Sigmoid": tf.sigmoid}


ANY_FUSION = "fuse_kernels guard_fusions(drop_nan=true)"
PLACED = 'set_device(device="/CPU:0") serving'


def fused(function, shape=IMAGE, dtype=tf.float32, device="/CPU:0", **options):
    def placed(x):
        with tf.device(device):
            return function(x)

    return applied(of_x(placed, shape, dtype), ANY_FUSION, **options)


def conv(x, strides=1, padding="SAME", **options):
    return tf.nn.conv2d(x, weights(3, 3, 4, 4), strides, padding, **options)


def dense(x):
    return tf.nn.bias_add(tf.matmul(x, weights(4, 4)), weights(4))


def steps(result):
    [kernel] = (node for node in result.model.node if node.op.startswith("_Fused"))
    return [step.decode() for step in kernel.attr["fused_ops"].list.s]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_dense_layer_takes_only_the_activations_that_older_runtimes_have(name):
    result = fused(lambda x: ACTIVATIONS[name](dense(x)), MATRIX)
    apart = {name: 1} if name in ("Tanh", "Sigmoid") else {}
    assert ops(result.model) == {"_FusedMatMul": 1, **apart}
    assert steps(result) == ["BiasAdd", name][: 2 - len(apart)]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_convolution_takes_only_the_activations_that_its_kernel_has(name):
    result = fused(lambda x: ACTIVATIONS[name](conv(x) + weights(1, 1, 1, 4)))
    assert steps(result) == ["BiasAdd", *[name] * (name in SHARED)]


@pytest.mark.parametrize("name", ["Identity", *ACTIVATIONS])
def test_a_node_with_no_device_gets_only_a_kernel_that_a_gpu_has(name):
    def function(x):
        activation = ACTIVATIONS.get(name, tf.identity)
        return activation(dense(activation(conv(x) + weights(1, 1, 1, 4))))

    result = fused(function, device="")
    found = {n.op: n.attr["fused_ops"].list.s for n in result.model.node if n.op[0] == "_"}
    if name == "Relu":
        assert found == {op: [b"BiasAdd", b"Relu"] for op in ("_FusedConv2D", "_FusedMatMul")}
    else:
        assert found == ({} if name in SHARED else {"_FusedMatMul": [b"BiasAdd"]})
        # What is left is in the form that TensorFlow fuses on any device.
        assert ops(result.model).keys().isdisjoint(["AddV2", "BatchMatMulV2"])


def test_a_layer_that_tensorflow_would_fuse_is_left_to_it():
    result = fused(lambda x: tf.nn.elu(tf.nn.bias_add(conv(x), weights(4))), device="")
    assert "a GPU lacks that kernel" in declined(result)["Conv2D"]
    assert ops(result.model) == {"Conv2D": 1, "BiasAdd": 1, "Elu": 1}


def test_a_rectifier_that_would_lose_a_nan_stays_outside():
    result = applied(of_x(lambda x: tf.nn.relu(dense(x)), (None, 5, 4)), "fuse_kernels")
    assert steps(result) == ["BiasAdd"]
    result = applied(of_x(lambda x: tf.nn.relu(conv(x)), IMAGE), "fuse_kernels")
    assert "NaN" in declined(result)["Conv2D"]


@pytest.mark.parametrize(
    "options",
    [
        {"strides": [2, 1]},
        {"dilations": 2},
        {"padding": "VALID"},
        {"padding": [[0, 0], [2, 0], [1, 3], [0, 0]]},
    ],
    ids=str,
)
def test_a_convolution_keeps_its_attributes(options):
    assert ops(fused(lambda x: tf.nn.relu(conv(x, **options))).model) == {"_FusedConv2D": 1}


@pytest.mark.parametrize("flags", [(True, False), (False, True), (True, True)])
def test_a_product_keeps_its_transposes(flags):
    result = fused(lambda x: weights(4) + tf.matmul(x, weights(4, 4), *flags), (4, 4))
    assert ops(result.model) == {"_FusedMatMul": 1}


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: tf.nn.relu(dense(x)), (None, 5, 4)),
        (lambda x: tf.reshape(x @ weights(4, 6), [-1, 2, 3]) + weights(2, 3), MATRIX),
        (lambda x: tf.nn.conv1d(x, weights(3, 4, 4), 1, "SAME") + weights(4), (None, 5, 4)),
        (lambda x: tf.nn.elu(tf.nn.atrous_conv2d(x, weights(2, 2, 4, 3), 2, "SAME")), IMAGE),
    ],
    ids=["sequence", "heads", "1-D", "atrous"],
)
def test_ops_that_only_move_the_result_go_after_the_kernel(function, shape):
    result = fused(function, shape)
    assert steps(result)
    assert not ops(result.model).keys() & {"AddV2", "BiasAdd", "Relu", "Elu"}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: conv(x) + weights(4, 1),
        lambda x: conv(x) + weights(1, 1, 1, 1, 4),
        lambda x: tf.reshape(conv(x), [-1, 4, 16]) + weights(4, 1),
        lambda x: tf.nn.leaky_relu(conv(x), -2.0),
        lambda x: tf.nn.relu(tf.nn.depthwise_conv2d(x, weights(2, 2, 4, 1), [1] * 4, "SAME")),
    ],
    ids=["another axis", "broadcasts", "reshaped axis", "odd slope", "depthwise"],
)
@pytest.mark.may_not_fire
def test_what_only_looks_like_a_bias_or_an_activation_stays(function):
    assert "_FusedConv2D" not in ops(fused(function).model)


def on_gpu(x):
    with tf.device("/GPU:0"):
        return dense(x)


def shared(x):
    product = conv(x)
    return tf.nn.relu(product) * product


@pytest.mark.parametrize(
    ("function", "shape", "reason"),
    [
        (lambda x: tf.nn.relu(tf.nn.conv2d(x, weights(3, 3, 2, 4), 1, "SAME")), IMAGE, "group"),
        (lambda x: tf.nn.relu(conv(x)), (None, 4, 4, None), "group"),
        (lambda x: tf.nn.relu(x @ tf.zeros([0, 4]) + weights(4)), (None, 0), "empty"),
        (dense, (None, None, 4), "constant shapes"),
        (on_gpu, MATRIX, "on the CPU"),
        (shared, IMAGE, "something else needs"),
    ],
)
def test_it_declines_what_the_kernel_cannot_do(function, shape, reason):
    result = fused(function, shape)
    assert reason in " ".join(declined(result).values())
    assert not any(op.startswith("_Fused") for op in ops(result.model))


def test_it_declines_other_dtypes_and_layouts():
    half = fused(lambda x: tf.nn.relu(x @ tf.cast(weights(4, 4), x.dtype)), MATRIX, tf.float16)
    assert "float32" in declined(half)["matmul"]
    first = fused(lambda x: tf.nn.relu(conv(x, data_format="NCHW")), verify="off")
    assert "NHWC only" in declined(first)["Conv2D"]


@pytest.mark.may_not_fire
def test_a_function_that_xla_compiles_is_left():
    inner = tf.function(dense, autograph=False)
    compiled = tf.function(lambda x: inner(x), jit_compile=True, autograph=False)
    assert "_FusedMatMul" not in ops(fused(compiled, MATRIX).model)


def test_a_requested_bias_keeps_its_value():
    graph = of_x(lambda x: tf.nn.relu(dense(x)))
    result = applied(graph, "fuse_kernels", outputs=["y", "BiasAdd"])
    assert nodes(result.model)["BiasAdd"].op == "_FusedMatMul"
    assert steps(result) == ["BiasAdd"]


def test_a_check_between_the_steps_is_still_waited_for():
    def model():
        x = placeholder("x", MATRIX)
        biased = dense(x)
        with tf.control_dependencies([v1.Assert(x[0, 0] > 0, ["not positive"])]):
            tf.nn.relu(biased, name="y")

    result = applied(build(model), ANY_FUSION)
    assert steps(result) == ["BiasAdd", "Relu"]
    with pytest.raises(tf.errors.InvalidArgumentError, match="not positive"):
        run(result.model, "y:0", x=-np.ones((1, 4)))


@pytest.mark.parametrize("place", PLACES)
def test_it_works_inside_control_flow(place):
    def body(x):
        return tf.nn.relu(tf.matmul(x, weights(4, 4)))

    assert "_FusedMatMul" in ops(fused(PLACES[place](body), (2, 4)).model)


@pytest.mark.slow
def test_the_result_is_verified_and_runs_with_onednn_too(tmp_path):
    def model(x):
        for activation in SHARED.values():
            x = activation(conv(x, padding=[[0, 0], [2, 0], [1, 1], [0, 0]]) / 4 + weights(4))
        for activation in ACTIVATIONS.values():
            x = activation(dense(x))
        return x

    graph, image = of_x(model, IMAGE), np.linspace(-1, 1, 64).reshape(1, 4, 4, 4)
    assert {"_FusedConv2D", "_FusedMatMul"} <= ops(rewrite(graph, PLACED).model).keys()
    (tmp_path / "in.pb").write_bytes(graph.SerializeToString())
    script = """if True:
        import sys, numpy as np, graphwright
        from tests.support.graphs import run, v1
        result = graphwright.rewrite(sys.argv[1], sys.argv[3], verify="require")
        assert "oneDNN on" in result.report.verification.runtimes[-1].name
        image = np.linspace(-1, 1, 64).reshape(1, 4, 4, 4)
        np.save(sys.argv[2], run(v1.GraphDef.FromString(result.model), "y:0", x=image))
    """
    command = [sys.executable, "-c", script, tmp_path / "in.pb", tmp_path / "y.npy", PLACED]
    subprocess.run(command, env=os.environ | {"TF_ENABLE_ONEDNN_OPTS": "1"}, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), run(graph, "y:0", x=image), rtol=1e-3)


@pytest.mark.parametrize(
    ("equation", "kernel", "bias", "is_dense"),
    [
        ("abcd,de->abce", (4, 5), (5,), True),
        ("abcd,def->abcef", (4, 2, 3), (2, 3), True),
        ("...cd,cde->...e", (4, 4, 3), (3,), True),
        ("abcd,ed->abce", (4, 4), (4,), False),
        ("abcd,dce->abe", (4, 4, 4), (4,), False),
        ("abcd,dc->abc", (4, 4), (4,), False),
    ],
)
@pytest.mark.may_not_fire
def test_an_einsum_is_fused_if_it_is_a_dense_layer(equation, kernel, bias, is_dense):
    result = fused(lambda x: tf.tanh(tf.einsum(equation, x, weights(*kernel)) + weights(*bias)))
    assert ("_FusedMatMul" in ops(result.model)) == is_dense


def test_what_is_behind_a_fed_tensor_still_does_not_run():
    def model():
        x = tf.add(placeholder("behind", (3, 4)), tf.random.normal([3, 4]), name="x")
        tf.nn.relu(x @ weights(4, 3), name="y")

    result = rewrite(build(model), ANY_FUSION, inputs=["x"], outputs=["y"])
    assert run(result.model, "y:0", x=np.ones((3, 4))).shape == (3, 3)


def test_a_bias_from_a_damaged_node_keeps_the_shape_that_it_was_found_to_have():
    def function(x):
        bias = tf.nn.leaky_relu(placeholder("b", (3,)), name="damaged")
        return tf.nn.relu(tf.reshape(x @ weights(4, 3), [-1, 3]) + bias)

    graph = of_x(function)
    nodes(graph)["damaged"].attr["alpha"].s = b"x"
    assert steps(rewrite(graph, ANY_FUSION)) == ["BiasAdd", "Relu"]
