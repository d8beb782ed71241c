import contextlib

import pytest
import tensorflow as tf

from tests.support.graphs import (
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
from tests.support.random_graphs import random_graph

PASS = "resolve_branches prune"
CLEAN = "prune inline_functions resolve_branches inline_functions remove_identities prune"

both_kinds = pytest.mark.parametrize("kind", [switch_merge_control_flow, contextlib.nullcontext])


def ops(graph_def):
    bodies = [graph_def.node, *(function.node_def for function in graph_def.library.function)]
    return {node.op for body in bodies for node in body}


def switch(x, pred=True):
    return tf.raw_ops.Switch(data=x, pred=pred)


@both_kinds
def test_pinning_the_flag_removes_dropout(kind):
    def model(x):
        flag = v1.placeholder_with_default(True, (), name="training")
        return tf.cond(flag, lambda: tf.nn.dropout(x, 0.5), lambda: -x)

    with kind():
        before = of_x(model)
    pipeline = f"pin_inputs(value=training=false) {CLEAN}"
    after = with_serving(before, pipeline, outputs=["y"], verify="require").model
    assert ops(after) == {"Placeholder", "Neg", "Identity"}


@both_kinds
def test_a_flag_is_followed_into_a_loop_which_stays(kind):
    def model(x):
        flag = tf.identity(placeholder("flag", (), tf.bool))

        def body(step, value):
            return step + 1, tf.cond(flag, lambda: tf.sin(value), lambda: tf.cos(value))

        return v1.while_loop(lambda step, _: step < 3, body, [0, x])[1]

    with kind():
        before = of_x(model)
    after = with_serving(before, f"pin_inputs(value=flag=true) {CLEAN}", verify="require").model
    assert ops(after) & {"Sin", "Cos"} == {"Sin"}


@both_kinds
@pytest.mark.may_not_fire
def test_a_flag_that_a_loop_changes_is_not_constant(kind):
    def model(x):
        def body(step, flag, value):
            return step + 1, ~flag, tf.cond(flag, lambda: value + 1, lambda: value * 10)

        return v1.while_loop(lambda step, *_: step < 2, body, [0, True, x])[2]

    with kind():
        before = of_x(model, ())
    assert run(rewrite(before, CLEAN).model, "y:0", x=1) == 20


@both_kinds
@pytest.mark.may_not_fire
def test_a_constant_that_can_be_fed_decides_nothing(kind):
    def model(x):
        flag = tf.identity(tf.constant(True, name="flag"))
        return tf.cond(flag, lambda: x + 1, lambda: -x)

    with kind():
        before = of_x(model, ())
    assert run(rewrite(before, CLEAN, inputs=["flag"]).model, "y:0", x=2, flag=False) == -2


@pytest.mark.may_not_fire
def test_callers_that_disagree_leave_the_function_alone():
    choose = tf.function(lambda v, f: tf.cond(f, lambda: v + 1, lambda: v * 10), autograph=False)
    before = of_x(lambda x: choose(choose(x, tf.constant(True)), tf.constant(False)), ())
    assert run(rewrite(before, PASS).model, "y:0", x=1) == 20


@pytest.mark.parametrize(("index", "op"), [(0, "Sin"), (7, "Cos"), (-1, "Cos")])
def test_a_case_takes_its_last_branch_for_an_index_out_of_range(index, op):
    before = of_x(
        lambda x: tf.switch_case(tf.constant(index), [lambda: tf.sin(x), lambda: tf.cos(x)])
    )
    assert ops(with_serving(before, CLEAN, verify="require").model) == {
        "Placeholder",
        op,
        "Identity",
    }


def test_a_merge_keeps_its_value_index():
    before = of_x(lambda x: tf.raw_ops.Merge(inputs=list(switch(x)))[1], ())
    after = rewrite(before, PASS).model
    assert "Merge" not in ops(after)
    assert run(after, "y:0", x=0) == 1
    result = rewrite(before, PASS, outputs=["Merge:1"])
    assert "joins its branches" in declined(result)["Switch"]


def test_what_waits_for_a_dead_node_is_dead():
    def model(x):
        untaken, taken = switch(x)
        with tf.control_dependencies([tf.identity(untaken)]):
            other = tf.constant(9.0)
        return tf.raw_ops.Merge(inputs=[other, taken])[0]

    assert run(rewrite(of_x(model, ()), PASS).model, "y:0", x=2) == 2


def test_an_output_in_the_dead_branch_spares_only_its_own_switch():
    def model():
        x = placeholder()
        tf.negative(switch(x)[0], name="dead")
        tf.negative(switch(x)[1], name="live")

    result = rewrite(build(model), PASS)
    assert "not taken" in declined(result)["Switch"]
    assert [nodes(result.model)[name].op for name in ("Switch", "Switch_1")] == [
        "Switch",
        "Identity",
    ]


def test_a_write_that_only_the_dead_branch_reads_still_runs():
    def model(x):
        written = v1.Variable(0.0, use_resource=False).assign_add(1.0)
        return tf.raw_ops.Merge(inputs=[switch(written)[0], switch(x)[1]])[0]

    result = rewrite(of_x(model, ()), PASS, outputs=["y"])
    assert "a write" in declined(result)["Switch"]
    assert "AssignAdd" in ops(result.model)


@pytest.mark.parametrize("seed", [1, 3, 5, 7, 8, 12, 13, 14, 16])
def test_random_graphs_keep_their_answers(seed):
    stateful = seed % 3 == 0
    before = random_graph(seed, stateful=stateful)
    has_flag = any("training" in node.input for node in before.node)
    pin = f"pin_inputs(value=training={seed % 2})" * has_flag
    outputs = ["y", "train"][: 1 + stateful]
    result = rewrite(before, f"{pin} {CLEAN} merge_duplicates", outputs=outputs, verify="require")
    assert not any(op.endswith("PartitionedCall") for op in ops(result.model))
