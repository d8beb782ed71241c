import itertools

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
    sketch,
    switch_merge_control_flow,
    v1,
    weights,
)

HUGE = 1 << 20


def folded(function, shape=(None, 4), **options):
    return applied(of_x(function, shape), "fold_constants", **options)


def reasons(result):
    return " ".join(declined(result).values())


def test_a_chain_of_constant_ops_becomes_one_constant():
    result = folded(
        lambda x: x + tf.reduce_sum(tf.tanh(tf.matmul(weights(2, 3), weights(3, 4))), 0)
    )
    assert ops(result.model) == {"AddV2": 1}


def test_each_output_of_an_op_becomes_a_constant():
    def model(x):
        first, _, third = tf.split(weights(12), 3)
        return x * first + third

    assert ops(folded(model).model) == {"Mul": 1, "AddV2": 1}


def test_an_output_keeps_its_name_and_its_bits():
    graph = build(lambda: tf.multiply([0.0, np.inf, -0.0], [-1.0, 0.0, 1.0], name="y"))
    result = applied(graph, "fold_constants")
    assert [(node.name, node.op) for node in result.model.node] == [("y", "Const")]
    assert run(result.model, "y:0").tobytes() == run(graph, "y:0").tobytes()


def test_recorded_shapes_that_tensorflow_ignores_stay_harmless():
    graph = build(lambda: tf.add([1.0], [2.0], name="y"))
    nodes(graph)["y"].attr["_output_shapes"].s = b"not a list"
    result = applied(graph, "fold_constants")
    assert run(result.model, "y:0") == run(graph, "y:0") == [3]


def test_an_op_whose_outputs_are_fetched_stays():
    graph = build(lambda: tf.split(weights(4), 2, name="y"))
    result = applied(graph, "fold_constants", outputs=["y:1"])
    assert "callers name it" in declined(result)["y"]


@pytest.mark.parametrize("dtype", [tf.bool, tf.float16, tf.bfloat16, tf.uint64, tf.complex64])
def test_dtypes(dtype):
    graph = build(lambda: tf.reverse(tf.cast([0.0, 1.0, 7.0], dtype), [0], name="y"))
    assert ops(applied(graph, "fold_constants").model) == {}


def test_strings_are_moved_but_not_made():
    graph = build(lambda: tf.strings.join([tf.gather(["a", "b\0"], 1), "c"], name="y"))
    result = applied(graph, "fold_constants")
    assert ops(result.model) == {"StringJoin": 1}
    assert run(result.model, "y:0") == b"b\0c"


@pytest.mark.parametrize("place", PLACES)
def test_inside_control_flow(place):
    def body(x):
        size = tf.cast(tf.raw_ops.Shape(input=tf.ensure_shape(x, [None, 4]))[1], tf.float32)
        return x * tf.exp(weights(4)) / size

    assert not {"Exp", "Shape", "Cast"} & ops(folded(PLACES[place](body)).model).keys()


@pytest.mark.parametrize("place", ["Switch branch", "Switch loop"])
def test_a_constant_from_outside_stays_in_the_branch_or_loop(place):
    def model(x):
        outside = weights(4)
        return PLACES[place](lambda _: tf.exp(outside))(x)

    assert "Exp" not in ops(folded(model, (4,)).model)


def test_an_effect_still_comes_first():
    def model(x):
        with tf.control_dependencies([tf.Assert(tf.reduce_all(x > 0), [x])]):
            one = tf.constant(1.0)
        return tf.exp(one)

    result = folded(model, verify="off")
    assert "Exp" not in ops(result.model)
    with pytest.raises(tf.errors.InvalidArgumentError):
        run(result.model, "y:0", x=-np.ones((1, 4)))


@pytest.mark.parametrize(
    "measure",
    [
        lambda x: tf.raw_ops.Rank(input=x),
        lambda x: tf.shape(x)[1:],
        lambda x: tf.reduce_prod(tf.gather(tf.shape(x), [2, 1])),
        lambda x: tf.cast(tf.concat([tf.shape(x), [7]], 0), tf.int64)[-2:],
        lambda x: tf.slice(tf.shape_n([x, x])[1], [1], [1]),
    ],
)
def test_known_sizes_of_a_partly_known_shape(measure):
    assert ops(folded(measure, (None, 3, 4)).model) == {}


@pytest.mark.may_not_fire
def test_unknown_sizes_stay():
    result = folded(lambda x: tf.shape(x)[:2] * tf.size(x))
    assert ops(result.model) == {"Shape": 1, "StridedSlice": 1, "Size": 1, "Mul": 1}


@pytest.mark.may_not_fire
def test_a_shape_from_one_iteration_is_not_assumed():
    def model(x):
        with switch_merge_control_flow():
            return v1.while_loop(
                lambda v: tf.raw_ops.Size(input=v) < 16,
                lambda v: tf.concat([v, v], 0),
                [x],
                [tf.TensorShape([None])],
            )

    assert "Size" in ops(folded(model, (2,)).model)


@pytest.mark.may_not_fire
def test_the_shape_of_a_variable_that_is_resized_is_not_assumed():
    def model():
        variable = v1.Variable([1.0], use_resource=False)
        v1.assign(variable, [1.0, 2.0], validate_shape=False, name="grow")
        tf.raw_ops.Shape(input=variable * 2, name="y")

    result = rewrite(build(model), "fold_constants", outputs=["y", "grow"])
    assert nodes(result.model)["y"].op == "Shape"


@pytest.mark.may_not_fire
def test_what_can_be_fed_is_not_assumed():
    def model():
        default = v1.placeholder_with_default(1.0, (), name="x")
        tf.add(tf.exp(default), tf.exp(tf.constant(2.0, name="c")), name="y")

    result = applied(build(model), "fold_constants", inputs=["c"])
    assert run(result.model, "y:0", x=0, c=0) == 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: tf.fill([HUGE, HUGE], 1.0),
        lambda: tf.tile([[1.0]], [HUGE, HUGE]),
        lambda: tf.tile(["long" * 1000], [1000]),
        lambda: tf.range(tf.constant(HUGE * HUGE, tf.int64)),
        lambda: tf.broadcast_to(1.0, [HUGE, HUGE]),
        lambda: tf.pad([[1.0]], [[0, HUGE], [0, HUGE]]),
        lambda: tf.one_hot([0] * 1000, 1 << 30),
        lambda: tf.constant(1.0, shape=[1 << 16, 1]) + tf.constant(1.0, shape=[1 << 16]),
        lambda: tf.reduce_sum(tf.constant(1.0, shape=[HUGE, HUGE])),
        lambda: tf.reduce_sum(tf.reshape(tf.constant([]), [0, HUGE, HUGE]), 0),
        lambda: tf.raw_ops.Bincount(arr=[1], size=1 << 30, weights=tf.constant([])),
    ],
)
def test_a_huge_tensor_is_left(make):
    result = applied(build(lambda: tf.identity(make(), name="y")), "fold_constants", verify="off")
    assert declined(result)
    assert result.model.ByteSize() < 10_000


def test_growth_counts_only_inputs_that_go_away():
    def model(x, shared):
        kernel = weights(200, 200)
        return tf.matmul(tf.matmul(x, kernel) if shared else x, tf.transpose(kernel))

    assert ops(folded(lambda x: model(x, False), (1, 200)).model) == {"MatMul": 1}
    graph = of_x(lambda x: model(x, True), (1, 200))
    assert "max_growth" in reasons(applied(graph, "fold_constants"))
    assert ops(applied(graph, "fold_constants(max_growth=200000)").model) == {"MatMul": 2}


def test_an_op_that_fails_is_left():
    def model(x):
        return tf.cond(tf.size(x) < 0, lambda: x * tf.gather([1.0], 5), lambda: x)

    assert "kernel fails" in reasons(folded(model))


@pytest.mark.may_not_fire
def test_random_draws_files_and_buffers_are_left(tmp_path):
    (tmp_path / "file").write_text("text")

    def model():
        tf.random.uniform([2], name="random")
        tf.io.read_file(str(tmp_path / "file"), name="read")
        tf.raw_ops.InplaceAdd(x=tf.fill([1, 2], 0.0), i=[0], v=[[1.0, 1.0]], name="written")
        tf.raw_ops.TensorListFromTensor(tensor=[1.0], element_shape=tf.constant([], tf.int32))

    kept = {"RandomUniform", "ReadFile", "Fill", "InplaceAdd", "TensorListFromTensor"}
    assert kept <= ops(rewrite(build(model), "fold_constants").model).keys()


@pytest.mark.parametrize("name", ["fold_constants", "fold_affine", "simplify"])
@pytest.mark.may_not_fire
def test_malformed_and_unknown_nodes_are_left(name):
    graph = sketch(c="Const", a="Mul c", b="Mystery a", r="Reshape", s="Shape b", y="Conv2D s c")
    assert rewrite(graph, name).model == graph


def test_a_long_chain():
    def model():
        value = tf.constant(0)
        for _ in range(1500):
            value += 1
        tf.add(placeholder("x", (), tf.int32), value, name="y")

    result = applied(build(model), "fold_constants", verify="off")
    assert len(result.model.node) == 3
    assert run(result.model, "y:0", x=1) == 1501


def test_a_reshape_to_one_unknown_size_gets_a_constant():
    result = folded(lambda x: tf.tensordot(x, weights(3, 5), 1), (None, 2, 3))
    shape = nodes(result.model)[nodes(result.model)["Tensordot"].input[1]]
    assert tf.make_ndarray(shape.attr["value"].tensor).tolist() == [-1, 2, 5]


@pytest.mark.parametrize("size", [0, -1, -(2**31)])
@pytest.mark.may_not_fire
def test_a_reshape_keeps_a_computed_shape_that_minus_one_cannot_stand_for(size):
    graph = of_x(lambda x: tf.raw_ops.Reshape(tensor=x, shape=[tf.shape(x)[0], 1]), (None, None))
    nodes(graph)["Reshape/shape/1"].attr["value"].tensor.int_val[:] = [size]
    assert "Shape" in ops(applied(graph, "fold_constants", verify="off").model)


@pytest.mark.parametrize("op", [tf.add, tf.subtract, tf.multiply, lambda a, b: -a])
def test_folded_arithmetic_has_the_bits_that_the_kernels_give(op):
    edges = [0.0, -0.0, 1e-45, -1e-39, 1.2e-38, 1.3e-38, 1e-20, 0.1, -3.0, 3e38, np.inf, np.nan]
    pairs = [np.full((2, 2), pair, np.float32).T for pair in itertools.product(edges, repeat=2)]
    graph = build(lambda: [tf.identity(op(*map(tf.constant, pair)), name="y") for pair in pairs])
    names = [f"{node.name}:0" for node in graph.node if node.op == "Identity"]
    after = rewrite(graph, "fold_constants prune").model
    assert not ops(after)
    assert np.array(run(after, names)).tobytes() == np.array(run(graph, names)).tobytes()


@pytest.mark.parametrize("dtype", [tf.int8, tf.int32, tf.int64, tf.half, tf.float32, tf.float64])
@pytest.mark.parametrize("shape", [(), (3,), (3, 1)])
def test_arithmetic_is_folded_in_every_type_and_rank(dtype, shape):
    def model():
        a, b = (tf.constant(n, dtype, shape) for n in (7, -3))
        results = [-a, a + b, a - b, a * b, a // b, a % b, tf.maximum(a, b), tf.minimum(a, b)]
        tf.identity_n(results, name="y")

    before, names = build(model), [f"y:{port}" for port in range(8)]
    after = rewrite(before, "fold_constants", outputs=["y"]).model
    assert ops(after) == {"IdentityN": 1}
    np.testing.assert_array_equal(run(after, names), run(before, names), strict=True)


@pytest.mark.parametrize("dtype", [tf.int32, tf.int64])
def test_sizes_and_moves_are_folded_to_what_the_kernels_give(dtype):
    def model():
        sizes, table = tf.constant([7, -3, 2**30, 5], dtype), weights(2, 1, 3)
        results = [
            *(sizes * 4, sizes // 2, sizes % 3, sizes // -2, sizes - 9, tf.maximum(sizes, 3)),
            *(sizes[::-2], tf.gather(sizes, [3, 0]), tf.reduce_prod(sizes), tf.stack([sizes] * 2)),
            *(
                tf.concat([sizes, sizes[:1]], 0),
                tf.cast(sizes, tf.int16),
                tf.raw_ops.Size(input=table, out_type=dtype),
            ),
            *(tf.transpose(table, [2, 0, 1]), tf.squeeze(table), tf.expand_dims(table, -1)),
        ]
        tf.identity_n(results, name="y")

    before = build(model)
    after = rewrite(before, "fold_constants", outputs=["y"]).model
    assert ops(after) == {"IdentityN": 1}
    for port in range(16):
        np.testing.assert_array_equal(*(run(g, f"y:{port}") for g in (after, before)), strict=True)
