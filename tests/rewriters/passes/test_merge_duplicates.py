import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import (
    assert_same_answers,
    build,
    declined,
    nodes,
    of_x,
    placeholder,
    rewrite,
    run,
    switch_merge_control_flow,
    v1,
    with_serving,
)

PASS = "merge_duplicates"


def count(graph_def, op):
    return sum(node.op == op for node in nodes(graph_def).values())


def twice(x):
    return tf.tanh(x * 2.0) + tf.tanh(x * 2.0)


def test_equal_computations_merge_at_the_top_and_in_functions():
    before = of_x(lambda x: twice(tf.function(twice, autograph=False)(x)))
    after = with_serving(before, PASS, verify="require").model
    for scope in (after, *after.library.function):
        assert [count(scope, op) for op in ("Const", "Mul", "Tanh")] == [1, 1, 1]


def test_constants_are_compared_by_their_bits():
    before = of_x(lambda x: tf.stack([x / 0.0, x / -0.0, x / float("nan"), x / float("nan")]))
    assert count(with_serving(before, PASS, verify="require").model, "Const") == 3


def test_equal_constants_in_different_branches_stay():
    with switch_merge_control_flow():
        before = of_x(lambda x: tf.cond(x > 0, lambda: x + 5.0, lambda: x * 5.0), ())
    after = with_serving(before, PASS, verify="require").model
    assert [run(after, "y:0", x=x) for x in (1, -1)] == [6, -5]


@pytest.mark.parametrize(
    ("op", "make"),
    [
        ("RandomUniform", lambda: tf.random.uniform([2])),
        ("Placeholder", placeholder),
        ("PlaceholderWithDefault", lambda: v1.placeholder_with_default(1.0, ())),
    ],
)
@pytest.mark.may_not_fire
def test_draws_and_inputs_stay_apart(op, make):
    assert count(rewrite(build(lambda: make() - make()), PASS).model, op) == 2


@pytest.mark.may_not_fire
def test_a_fed_constant_stands_for_no_other():
    before = build(lambda: tf.subtract(tf.constant(1.0, name="fed"), 1.0, name="y"))
    assert run(rewrite(before, PASS, inputs=["fed"]).model, "y:0", fed=5) == 4


@pytest.mark.may_not_fire
def test_a_savers_file_name_stands_for_no_other():
    def model():
        name = tf.constant("model", name="file")
        tf.raw_ops.Save(filename=name, tensor_names=["a"], data=[1.0])
        tf.strings.length("model", name="y")

    assert run(rewrite(build(model), PASS).model, "y:0", file="elsewhere") == 5


@pytest.mark.may_not_fire
def test_reads_of_a_reference_stay_apart():
    def model():
        variable = tf.raw_ops.VariableV2(shape=(), dtype=tf.float32)
        tf.add(tf.raw_ops.Neg(x=variable), tf.raw_ops.Neg(x=variable))

    assert count(rewrite(build(model), PASS).model, "Neg") == 2


def test_it_declines_graphs_that_write_in_place():
    before = of_x(lambda x: tf.raw_ops.InplaceAdd(x=-x, i=[0], v=x[:1]) - x + -x)
    result = rewrite(before, PASS)
    assert "in place" in declined(result)["InplaceAdd"]
    assert result.model == before


def test_large_constants_that_differ_in_one_bit_stay_apart():
    values = np.zeros((3, 100_000), np.float32)
    values[1, 54_321] = -0.0
    before = build(lambda: tf.stack([tf.constant(row) for row in values]))
    assert count(rewrite(before, PASS).model, "Const") == 2


def test_equal_switches_merge_with_their_pivots_while_the_flag_stays_live():
    def model():
        x, flag = placeholder(), placeholder("flag", (), tf.bool)
        first = tf.cond(flag, lambda: x * 3.0, lambda: x + 3.0)
        second = tf.cond(flag, lambda: x - 3.0, lambda: x / 3.0)
        tf.add(first, second, name="y")

    with switch_merge_control_flow():
        before = build(model)
    after = with_serving(before, "inference", outputs=["y"], verify="require").model
    assert [count(before, "Switch"), count(after, "Switch"), count(after, "Const")] == [6, 2, 2]
    for flag in (False, True):
        assert_same_answers(before, after, "y:0", x=[1, -2], flag=flag)


@pytest.mark.parametrize(("device", "switches", "merges"), [("", 2, 1), ("/cpu:0", 3, 2)])
def test_equal_branches_merge_unless_their_weights_hold_them_apart(device, switches, merges):
    def model():
        x, flag = placeholder(), placeholder("flag", (), tf.bool)

        def layer(name):
            with tf.device(device):
                weight = tf.constant([2.0, 3.0], name=name)
            # Each Switch is colocated with what it reads, as in a Keras 2 layer.
            return tf.cond(flag, lambda: x * weight, lambda: x)

        tf.add(layer("first"), layer("second"), name="y")

    with switch_merge_control_flow():
        before = build(model)
    after = rewrite(before, "inference", outputs=["y"]).model
    assert [count(after, "Switch"), count(after, "Merge")] == [switches, merges]
    for flag in (False, True):
        assert_same_answers(before, after, "y:0", x=[1, -2], flag=flag)


def test_a_loop_keeps_a_switch_for_each_of_its_variables():
    def function(x):
        steps = v1.while_loop(lambda i, *_: i < 3, lambda i, a, b: (i + 1, a * 2, b + 1), [0, x, x])
        return steps[1] - steps[2] + twice(x)

    with switch_merge_control_flow():
        before = of_x(function, (2,))
    after = with_serving(before, PASS, verify="require").model
    assert [count(after, "Switch"), count(after, "Tanh")] == [3, 1]
    assert_same_answers(before, after, "y:0", x=[1, -2])


def test_each_loop_keeps_a_list_of_its_own():
    def two_loops(x):
        return tf.function(lambda: tf.map_fn(tf.sin, x) + tf.map_fn(tf.cos, x), autograph=False)()

    after = rewrite(of_x(two_loops, (3, 4)), "inference", outputs=["y"]).model
    assert count(after, "TensorListReserve") == 2
