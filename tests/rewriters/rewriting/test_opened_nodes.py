"""TensorFlow runs each part of a call, a branch or a loop as soon as its own inputs are there."""

import pytest
import tensorflow as tf

from tests.support.graphs import build, of_x, placeholder, rewrite, switch_merge_control_flow, v1


def in_call(body, flag, *values):
    return tf.function(body, autograph=False)(*values)


def in_if(body, flag, *values):
    return tf.cond(flag, lambda: body(*values), lambda: tuple(-value for value in values))


def in_case(body, flag, *values):
    branches = [lambda: tuple(-value for value in values), lambda: body(*values)]
    return tf.switch_case(tf.cast(flag, tf.int32), branches)


def in_while(body, flag, *values):
    return tf.while_loop(lambda i, *_: i < 1, lambda i, *v: (i + 1, *body(*v)), (0, *values))[1:]


def read(variable):
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=tf.float32)


def plus_one(*values):
    return tuple(value + 1 for value in values)


def read_inside(opened, variable, write, late, early):
    with tf.control_dependencies([write]):
        return sum(opened(lambda a, b: (a + 1, b + read(variable)), late, early))


def read_after_the_other_output(opened, variable, write, late, early):
    slow, quick = opened(plus_one, late, early)
    with tf.control_dependencies([write]):
        quick = -quick
    with tf.control_dependencies([quick]):
        return slow + read(variable)


def read_after_an_identity(opened, variable, write, late, early):
    slow, quick = opened(plus_one, late, early)
    with tf.control_dependencies([tf.identity(slow)]):
        return slow + quick + read(variable)


def read_after_the_node_and_an_identity(opened, variable, write, late, early):
    slow, quick = opened(plus_one, late, early)
    node = slow.op.inputs[0].op if slow.op.type == "Identity" else slow.op
    with tf.control_dependencies([node]):
        early = tf.sin(early)
    with tf.control_dependencies([tf.identity(slow)]):
        early = -early
    with tf.control_dependencies([early]):
        return slow + quick + read(variable)


def read_inside_after_an_argument(opened, variable, write, late, early):
    def body(first, second):
        with tf.control_dependencies([-first]):
            return first, second + read(variable)

    return sum(opened(body, late, early))


def read_after_outputs_that_wait_for_each_other(opened, variable, write, late, early):
    def body(first, second):
        with tf.control_dependencies([first := tf.sin(first)]):
            return first, tf.sin(second)

    slow, quick = opened(body, late, early)
    with tf.control_dependencies([-quick]):
        return slow + read(variable)


def read_after_a_size(opened, variable, write, late, early):
    slow, quick = opened(plus_one, late, early)
    with tf.control_dependencies([tf.negative(tf.raw_ops.Size(input=tf.reshape(slow, [1])))]):
        return slow + quick + read(variable)


def answers(graph_def, optimize):
    config = v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = not optimize
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        tf.import_graph_def(graph_def, name="")
        session.run("init")
        return session.run("y:0", {"x:0": 1.0, "flag:0": True}), session.run("value:0")


def assert_kept_by(pipeline, model):
    def whole():
        x, flag = placeholder("x", ()), placeholder("flag", (), tf.bool)
        variable = v1.Variable(0.0, use_resource=True)
        v1.variables_initializer([variable], name="init")
        tf.identity(read(variable), name="value")
        tf.identity(model(tf.identity(x), flag, variable), name="y")

    before = build(whole)
    result = rewrite(before, pipeline, outputs=["y", "value", "init", "flag"], verify="off")
    assert not result.report.diff.identical
    expected = answers(before, optimize=False)
    assert answers(result.model, optimize=False) == answers(result.model, optimize=True) == expected


@pytest.mark.parametrize("pipeline", ["fold_constants remove_identities", "inference"])
@pytest.mark.parametrize("kind", [in_call, in_if, in_case, in_while])
@pytest.mark.parametrize(
    "reader",
    [
        *(read_inside, read_after_the_other_output, read_after_an_identity, read_after_a_size),
        *(read_after_the_node_and_an_identity, read_inside_after_an_argument),
        read_after_outputs_that_wait_for_each_other,
    ],
)
def test_a_read_stays_after_a_slow_write(reader, kind, pipeline):
    def model(x, flag, variable):
        ones = tf.fill([400, 400], x)
        write = tf.raw_ops.AssignVariableOp(resource=variable.handle, value=(ones @ ones)[0, 0])
        with tf.control_dependencies([write]):
            late = x * 2
        return reader(lambda body, *values: kind(body, flag, *values), variable, write, late, x)

    assert_kept_by(pipeline, model)


def test_an_assertion_that_only_an_output_waits_for_still_fails():
    def model(x):
        with tf.control_dependencies([tf.debugging.Assert(x > 0, ["not positive"])]):
            return -tf.identity(x)

    result = rewrite(of_x(model, ()), "inference", outputs=["y"])
    assert not result.report.diff.identical
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(result.model, name="")
        with pytest.raises(tf.errors.InvalidArgumentError, match="not positive"):
            session.run("y:0", {"x:0": -1.0})


def test_a_write_does_not_run_again_as_its_loop_ends():
    def model(x, flag, variable):
        def counted(value):
            with tf.control_dependencies([variable.assign_add(1.0, read_value=False)]):
                return tf.identity(value)

        @tf.function(autograph=False)
        def step(value):
            value = tf.sin(value)
            return tf.cond(flag, lambda: counted(value), lambda: value)

        with switch_merge_control_flow():
            return tf.while_loop(lambda i, _: i < 2, lambda i, v: (i + 1, step(v)), (0, x))[1]

    assert_kept_by("inference", model)
