import pytest
import tensorflow as tf

from tests.support.control_flow import PLACES
from tests.support.graphs import (
    assert_same_answers,
    checked,
    declined,
    nodes,
    normal,
    of_x,
    ops,
    run,
)


def asserted(x):
    check = tf.raw_ops.Assert(condition=tf.reduce_all(x < 100), data=["too large"])
    with tf.control_dependencies([check, tf.exp(x)]):
        return x + 1


def test_an_assertion_no_longer_runs():
    result = checked(of_x(asserted), "remove_control_dependencies prune")
    assert ops(result.model) == {"AddV2": 1}
    assert run(result.model, "y:0", x=[[100, 1, 2, 3]]).tolist() == [[101, 2, 3, 4]]


@pytest.mark.parametrize("place", PLACES)
def test_branches_and_loops_keep_their_edges(place):
    before = of_x(PLACES[place](asserted))
    after = checked(before, "remove_control_dependencies prune").model
    assert "Exp" not in ops(after)
    for sign in (1, -1):
        assert_same_answers(before, after, "y:0", x=sign * abs(normal(2, 4)))


def test_a_read_stays_after_its_write():
    def make(x):
        handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[4], shared_name="v")
        with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=handle, value=x)]):
            return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32, name="read")

    result = checked(of_x(make, [4]), "remove_control_dependencies")
    assert "order an effect" in declined(result)["read"]
    assert nodes(result.model)["read"].input[-1] == "^AssignVariableOp"
