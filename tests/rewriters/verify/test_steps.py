"""The check of a job's step: it catches what an optimizer's rewrite could get wrong."""

import jax
import numpy as np
import pytest
import tensorflow as tf
from jax.experimental import jax2tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops

import graphwright
from graphwright._client.local import LocalBackend
from graphwright._integrations.graph_defs import exported
from graphwright_rewriters.options import Check, Options
from tests.support.graphs import DIFFERENT, EQUIVALENT, NOT_VERIFIED, compare

X = tf.TensorSpec([8, 4])


def verdict_on(step, change, argument=X):
    """On a traced step, and a copy in which `change` has edited each node that it wants to."""
    first = exported(tf.function(step).get_concrete_function(argument))
    graph_def = tf.compat.v1.GraphDef.FromString(first.content)
    bodies = [graph_def.node, *(function.node_def for function in graph_def.library.function)]
    for node in (node for body in bodies for node in body):
        change(node)
    options = Options(inputs=first.inputs, outputs=first.outputs, check=Check(as_step=True))
    files = ({"step": content} for content in (first.content, graph_def.SerializeToString()))
    return LocalBackend(will_verify=True).verify(*files, options)


def constant_to(old, new):
    def change(node):
        values = node.attr["value"].tensor.float_val if node.op == "Const" else []
        if list(values) == [np.float32(old)]:
            values[0] = new

    return change


def adam(every=1):
    w, m, v = (tf.Variable(tf.ones([4, 3])) for _ in range(3))
    count = tf.Variable(0)

    def update(g):
        m.assign_add((g - m) * 0.1)
        v.assign_add((tf.square(g) - v) * 0.001)
        w.assign_sub(0.01 * m / (tf.sqrt(v + 1e-20) + 1e-7))

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(tf.nn.relu(x @ w) - 0.3))
        g = tape.gradient(loss, w)
        tf.cond((count + 1) % every == 0, lambda: update(g), lambda: None)
        count.assign_add(1)
        return loss

    return step


def test_a_step_gets_a_few_trials_in_each_runtime():
    verdict = verdict_on(adam(), lambda node: None)
    assert verdict.verdict == EQUIVALENT
    assert [runtime.trials for runtime in verdict.runtimes] in ([3, 1, 1], [2, 1, 1])


@pytest.mark.parametrize(
    "change",
    [constant_to(0.001, 0.00101), constant_to(0.1, 0.1005), constant_to(1e-7, 1e-4)],
    ids=["second decay", "first decay", "epsilon"],
)
@pytest.mark.parametrize("every", [1, 50])
def test_a_fault_that_no_loss_shows_yet_is_found_in_the_variables(change, every):
    verdict = verdict_on(adam(every), change)
    assert verdict.verdict == DIFFERENT
    assert "after the run" in verdict.reason


def test_an_epsilon_on_the_wrong_side_of_the_root_is_found():
    def change(node):
        constant_to(1e-7, 1e-30)(node)
        constant_to(1e-20, 1e-7)(node)

    assert verdict_on(adam(), change).verdict == DIFFERENT


def test_a_later_step_starts_where_the_last_ended():
    count, total = tf.Variable(0), tf.Variable(0.0)

    def step(x):
        total.assign_add(tf.where(count.assign_add(1) > 2, 7.0, 1.0) * x[0, 0])

    assert verdict_on(step, constant_to(7, 8)).verdict == DIFFERENT


def once(step, batches):
    return step(next(batches))


def in_a_loop(step, batches):
    for _ in tf.range(2):
        step(next(batches))


def to_the_end(step, batches):
    for x in batches:
        step(x)


@pytest.mark.parametrize("read", [once, in_a_loop, to_the_end])
def test_made_up_batches_stand_in_for_an_iterator(read):
    batches, step = iter(tf.data.Dataset.from_tensor_slices(tf.ones([64, 4])).batch(8)), adam()
    for change, expected in ((lambda node: None, EQUIVALENT), (constant_to(0.3, 0.4), DIFFERENT)):
        verdict = verdict_on(lambda given: read(step, given), change, batches)
        assert verdict.verdict == expected, verdict.reason


def test_a_job_that_reads_an_iterator_loses_no_batch():
    total = tf.Variable(0, dtype=tf.int64)

    @graphwright.rewrite_function(verify="require", on_error="raise")
    def step(batches):
        for _ in tf.range(2):
            total.assign(total * 10 + next(batches))

    batches = iter(tf.data.Dataset.range(1, 9))
    step(batches), step(batches)
    assert (int(total), int(next(batches))) == (1234, 5)


def test_an_empty_table_stands_in_for_the_jobs_own():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [1.0]), 5.0)
    total, keys = tf.Variable([0.0, 0.0]), tf.TensorSpec([2], tf.string)
    for change, expected in ((lambda node: None, EQUIVALENT), (constant_to(3, 4), DIFFERENT)):
        verdict = verdict_on(lambda x: total.assign_add(3 * table.lookup(x)), change, keys)
        assert verdict.verdict == expected, verdict.reason


@pytest.mark.parametrize("shapes", [None, ["(b, 4)"]])
def test_a_jax_function_is_run(shapes):
    converted = jax2tf.convert(lambda x: jax.numpy.tanh(x @ x.T).sum(0), polymorphic_shapes=shapes)
    argument = tf.TensorSpec([None if shapes else 8, 4])
    for change, expected in ((lambda node: None, EQUIVALENT), (constant_to(3, 4), DIFFERENT)):
        verdict = verdict_on(lambda x: converted(3 * x), change, argument)
        assert verdict.verdict == expected, verdict.reason


def test_a_jax_function_that_calls_out_is_never_run():
    def calling(x):
        return jax.ffi.ffi_call("somewhere_else", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    unchecked = [jax2tf.DisabledSafetyCheck.custom_call("somewhere_else")]
    converted = jax2tf.convert(calling, native_serialization_disabled_checks=unchecked)
    verdict = verdict_on(converted, lambda node: None)
    assert verdict.verdict == NOT_VERIFIED
    assert "holds 'somewhere_else', which is never run" in verdict.reason


def test_a_damaged_program_is_never_run():
    def damaged(x):
        return gen_xla_ops.xla_call_module([x], 9, b"no", Sout=[()], Tout=[x.dtype])[0]

    assert "holds no program" in compare(damaged, damaged).reason
