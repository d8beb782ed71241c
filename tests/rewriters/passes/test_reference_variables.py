"""A tensor that shares a reference variable's buffer reads the variable when it is used."""

import pytest
import tensorflow as tf

import graphwright
from tests.support.graphs import build, nodes, placeholder, rewrite, v1, weights
from tests.support.passes import EXACT_PASSES

VIEWS = {
    "read": lambda w: w,
    "identity": lambda w: tf.stop_gradient(tf.identity(w)),
    "reshape": lambda w: tf.reshape(tf.reshape(w, [-1]), [4, 4]),
    "slice": lambda w: w[:4],
    "transpose that does nothing": lambda w: tf.transpose(w, [0, 1]),
    "call": lambda w: tf.function(tf.identity, autograph=False)(w.value()),
}


def ancestors(graph_def, name):
    by_name, found, pending = nodes(graph_def), set(), [name]
    while pending:
        sources = {source.lstrip("^").partition(":")[0] for source in by_name[pending.pop()].input}
        pending += sources - found
        found |= sources
    return found


def read_then_write(view):
    """`y` reads `w` through a view, and `write` waits for that by way of an identity."""

    def make():
        w = v1.Variable(weights(4, 4), name="w", use_resource=False)
        y = tf.matmul(placeholder("x", (None, 4)), view(w), name="reader")
        tf.identity(y, name="y")
        with tf.control_dependencies([tf.identity(y)]):
            v1.assign(w, tf.ones([4, 4]), name="write")

    return build(make)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("pipeline", ["remove_identities", "inference", "serving"])
def test_a_write_still_waits_for_the_reader_of_a_view(view, pipeline):
    result = rewrite(read_then_write(VIEWS[view]), pipeline, outputs=["y", "write"])
    assert "Identity_1" not in nodes(result.model)
    assert result.report.diff.removed_count
    assert "reader" in ancestors(result.model, "write")


def test_a_write_need_not_wait_for_the_reader_of_a_copy():
    def make():
        w = v1.Variable(weights(4, 4), name="w", use_resource=False)
        copy = tf.tanh(w, name="copy")
        with tf.control_dependencies([tf.matmul(placeholder("x", (None, 4)), copy, name="later")]):
            v1.assign(w, tf.ones([4, 4]) * copy, name="write")

    found = ancestors(rewrite(build(make), "remove_identities", outputs="write").model, "write")
    assert "copy" in found and "later" not in found


def training_step():
    first, second = (v1.Variable(weights(4, 4), name=n, use_resource=False) for n in ("a", "b"))
    y = tf.matmul(tf.tanh(placeholder("x", (None, 4)) @ first), second, name="second")
    v1.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(y**2), name="train")


KEEPING_NAMES = [name for name in EXACT_PASSES if name != "obfuscate_names"]


@pytest.mark.parametrize("name", [*KEEPING_NAMES, "training", "inference", "serving"])
def test_no_pass_lets_an_update_overtake_a_gradient(name):
    result = rewrite(build(training_step), f"remove_identities {name}", outputs="train")
    assert result.report.passes[0].changes
    update = "train/update_b/ApplyGradientDescent"
    assert "gradients/second_grad/MatMul" in ancestors(result.model, update)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.may_not_fire
def test_verification_reports_a_lost_order(view):
    ordered, racing = (read_then_write(VIEWS[view]) for _ in range(2))
    for node in racing.node:
        node.input[:] = [source for source in node.input if not source.startswith("^")]
    found = graphwright.verify(ordered, racing, outputs=["y", "write"])
    assert "against the write 'write'" in found.reason
