import contextlib

import pytest
import tensorflow as tf

from tests.support.graphs import declined, of_x, rewrite, run, sketch, switch_merge_control_flow, v1


def noisy(x):
    check = tf.raw_ops.Assert(condition=x > 0, data=[x])
    with tf.control_dependencies([check, tf.print(x)]):
        return tf.debugging.check_numerics(tf.raw_ops.Print(input=-x, data=[x * x]), "bad")


def test_checks_and_prints_go_with_what_only_they_needed():
    after = rewrite(of_x(noisy, ()), "strip_debug remove_identities prune").model
    assert [node.op for node in after.node] == ["Placeholder", "Neg", "Identity"]


@pytest.mark.parametrize("kind", [switch_merge_control_flow, contextlib.nullcontext])
def test_branches_still_choose(kind):
    with kind():
        before = of_x(lambda x: tf.cond(x < 5, lambda: noisy(x), lambda: x), ())
    after = rewrite(before, "strip_debug prune").model
    assert [run(after, "y:0", x=x) for x in (-1, 7)] == [1, 7]


def test_a_write_that_was_printed_still_runs():
    def model(x):
        written = v1.Variable(0.0, use_resource=False).assign(x)
        return tf.raw_ops.Print(input=x, data=[written])

    after = rewrite(of_x(model, ()), "strip_debug prune", outputs=["y"]).model
    assert "Assign" in {node.op for node in after.node}


def test_a_malformed_check_stays():
    assert "lacks" in declined(rewrite(sketch(a="CheckNumerics"), "strip_debug"))["a"]
