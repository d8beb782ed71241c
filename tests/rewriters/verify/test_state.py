import pytest
import tensorflow as tf

import graphwright
from tests.support.graphs import (
    DIFFERENT,
    EQUIVALENT,
    build,
    compare,
    nodes,
    of_x,
    placeholder,
    rewrite,
    v1,
)
from tests.support.recurrent import STYLES


def training_graph(resource, rate=0.1):
    def model():
        weights = v1.get_variable("w", [4, 3], use_resource=resource)
        logits = tf.nn.dropout(placeholder(shape=(None, 4)), 0.25) @ weights
        labels = placeholder("labels", (None,), tf.int64)
        loss = tf.reduce_mean(
            tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits), name="loss"
        )
        v1.train.AdamOptimizer(rate).minimize(loss, name="train")
        v1.global_variables_initializer()
        v1.train.Saver()

    return build(model)


@pytest.mark.parametrize("resource", [False, True])
def test_a_training_graph_is_compared_by_its_final_variables(resource):
    found = graphwright.rewrite(training_graph(resource)).report.verification
    assert found.verdict == EQUIVALENT, found.reason
    assert "saver was not run" in found.notes[0]
    wrong = graphwright.verify(training_graph(resource), training_graph(resource, rate=0.2))
    assert (wrong.verdict, wrong.difference.output) == (DIFFERENT, "w")


def test_a_small_update_is_held_to_its_own_size():
    found = graphwright.verify(training_graph(True, rate=1e-5), training_graph(True, rate=-1e-5))
    assert found.verdict == DIFFERENT


def test_a_renamed_variable_is_matched_and_a_lost_update_is_noticed():
    def model(name, update=False):
        def body(x):
            variable = v1.Variable(tf.ones(4), name=name, use_resource=False)
            if update:
                v1.assign(variable, x[0], name="update")
            return x * variable

        return body

    assert compare(model("w"), model("kernel"), outputs="y").verdict == EQUIVALENT
    assert "no output 'update'" in compare(model("w", update=True), model("w")).reason


def test_a_traced_functions_captures_are_variables():
    total = tf.Variable([1.0, 2.0])

    def traced(update):
        step = tf.function(lambda x: (update(x), x)[1], autograph=False)
        return step.get_concrete_function(tf.TensorSpec([2])).graph.as_graph_def()

    before, after = traced(total.assign_add), traced(total.assign_add)
    [write] = (node for node in after.node if node.op == "AssignAddVariableOp")
    write.op = "AssignSubVariableOp"
    check = graphwright.Check(shapes={write.input[0]: [2]})
    assert "add_shapes=True" in graphwright.verify(before, before).reason
    assert graphwright.verify(before, before, check=check).verdict == EQUIVALENT
    assert graphwright.verify(before, after, check=check).verdict == DIFFERENT


def test_a_frozen_graph_is_compared_with_the_one_that_it_came_from():
    def model(make):
        return lambda x: x * make([1.0, 2, 3, 4], name="w")

    assert compare(model(v1.Variable), model(tf.constant), outputs="y").verdict == EQUIVALENT


def test_two_draws_are_not_one():
    def two(x):
        return x + tf.random.normal([4]) - tf.random.normal([4])

    def one(x):
        draw = tf.random.normal([4])
        return x + draw - draw

    assert compare(two, two).verdict == EQUIVALENT
    assert compare(two, tf.function(two, autograph=False)).verdict == EQUIVALENT
    assert compare(two, one).verdict == DIFFERENT


@pytest.mark.parametrize("style", STYLES)
def test_the_iterations_of_a_loop_draw_in_order(style):
    def noisy(x):
        return tf.map_fn(lambda row: row + tf.random.normal([20_000])[:4], tf.stack([x] * 60))

    with STYLES[style]():
        assert compare(noisy, lambda x: tf.identity(noisy(x))).verdict == EQUIVALENT


def test_a_table_is_filled_first_and_survives_pruning():
    def model(value):
        def make():
            entries = tf.lookup.KeyValueTensorInitializer(["cat", "dog"], [1, value])
            found = tf.lookup.StaticHashTable(entries, -1).lookup(placeholder(dtype=tf.string))
            tf.identity(found, name="y")
            v1.tables_initializer()

        return build(make)

    pruned = rewrite(model(2), "inference", outputs="y", verify="require").model
    assert "init_all_tables" in nodes(pruned)
    assert graphwright.verify(pruned, model(3), outputs="y").verdict == DIFFERENT


def test_a_lost_write_to_a_table_is_caught():
    def model(offset):
        def make():
            table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, -1)
            keys = placeholder(dtype=tf.int64)
            tf.group(table.insert(keys, keys + offset), name="write")

        return build(make)

    assert graphwright.verify(model(0), model(0), outputs="write").verdict == EQUIVALENT
    assert graphwright.verify(model(0), model(1), outputs="write").verdict == DIFFERENT


def test_a_lost_control_edge_is_never_called_equivalent():
    def model(ordered):
        def body(x):
            handle = v1.Variable(0.0, name="v").handle
            write = tf.raw_ops.AssignVariableOp(resource=handle, value=x, name="write")
            with tf.control_dependencies([write] * ordered):
                read = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32, name="read")
            with tf.control_dependencies([write]):
                return -read

        return of_x(body, shape=())

    assert graphwright.verify(model(True), model(False), outputs="y").verdict != EQUIVALENT
    # The other way round, the original has no one answer, so no answer can be wrong.
    assert graphwright.verify(model(False), model(True), outputs="y").verdict != DIFFERENT
