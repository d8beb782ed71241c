from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from tests.fuzz.cases import X86
from tests.support.default_settings import deployed_answers
from tests.support.graphs import DIFFERENT, all_nodes, normal, rewrite, run, v1, weights
from tests.support.passes import changes
from tests.support.recurrent import (
    STYLES,
    assert_same_on,
    gru,
    in_bodies,
    joined,
    loop_graph,
    lstm,
    optimized,
    recur,
    simple,
)

pytestmark = pytest.mark.skipif(not X86, reason="This machine has no oneDNN.")


def test_a_pinned_recurrence_runs_with_default_settings():
    x, jobs = normal(11, 2, 3), {}
    for style in STYLES:
        before = loop_graph(lambda x: joined(recur(gru(), x)), style=style)
        result = rewrite(before, "serving", outputs=["y"], target=X86)
        assert changes(result)["loops pinned to one thread"] == 1
        assert not in_bodies(result.model).keys() & {"MatMul", "_FusedMatMul"}
        [call] = (node for node in all_nodes(result.model) if node.op.endswith("PartitionedCall"))
        assert (call.attr["executor_type"].s, call.device) == (
            b"SINGLE_THREADED_EXECUTOR",
            "/device:CPU:0",
        )
        jobs[style] = result.model, x
    for answers in deployed_answers(jobs).values():
        for answer in answers.values():
            np.testing.assert_allclose(answer.value, run(before, "y:0", x=x), atol=1e-5)


def test_many_requests_at_once_need_no_more_than_one_thread():
    before, after, _ = served(lambda x: recur(gru(3, WIDE), x)[1])
    x = normal(20, 32, 3)
    config = v1.ConfigProto(inter_op_parallelism_threads=1, use_per_session_threads=True)
    config.operation_timeout_in_ms = 60_000
    with (
        tf.Graph().as_default(),
        v1.Session(config=config) as session,
        ThreadPoolExecutor(8) as pool,
    ):
        tf.import_graph_def(after, name="")
        answers = list(pool.map(lambda _: session.run("y:0", {"x:0": x}), range(32)))
    np.testing.assert_allclose(answers, [run(before, "y:0", x=x)] * 32, atol=1e-5)


@pytest.mark.may_not_fire
@pytest.mark.parametrize(
    "function",
    [
        lambda x: recur(simple(), x, emit=lambda h: tf.cond(h[0, 0] > 0, lambda: h, lambda: -h))[0],
        lambda x: tf.map_fn(lambda row: row @ weights(3, 3), x),
        lambda x: recur(simple(3, 800), x)[0],
    ],
    ids=["a branch would wait for another thread", "iterations overlap", "too wide"],
)
def test_what_stays_with_the_usual_executor(function):
    result = optimized(loop_graph(function), "batch_across_time pin_loops", target=X86)
    assert not changes(result)["loops pinned to one thread"]


WIDE = 128
# A large batch, an odd one, a small one and an empty one.
BATCHES = (5, 64), (2, 71), (3, 2), (1, 0)


def served(function, shape=(None, None, 3), style="While"):
    before = loop_graph(function, shape, style)
    result = rewrite(before, "serving", outputs=["y"], target=X86, verify="off")
    assert changes(result)["loops pinned to one thread"]
    return before, result.model, changes(result)["batches split in two"]


def wide_recurrence(x, then):
    """Whose state also goes through this function in each step."""
    inner = simple(3, WIDE)

    def cell(row, h):
        return (then(inner(row, h)[0]),)

    cell.sizes = inner.sizes
    return joined(recur(cell, x))


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("make", [gru, lstm, lambda *sizes: gru(*sizes, resets_after=False)])
def test_the_halves_of_a_large_batch_run_side_by_side(make, style):
    def function(x):
        flags = x[..., :1] > 0
        return joined(recur(make(3, WIDE), x, keeps=lambda t: flags[t]))

    before, after, splits = served(function, style=style)
    assert splits == 1
    assert_same_on(before, after, *BATCHES)


@pytest.mark.parametrize(
    ("then", "is_split"),
    [
        (lambda h: h - tf.reduce_mean(h, -1, keepdims=True), True),
        (lambda h: tf.concat([h[:, 1:], h[:, :1]], 1), True),
        (lambda h: tf.where(h > 0, h, h * weights(1, WIDE)), True),
        (lambda h: h - tf.reduce_mean(h, 0, keepdims=True), False),
        (lambda h: h - tf.reduce_max(h[:, 0] * h[:, :1], 1, keepdims=True), False),
        (lambda h: tf.concat([h[1:], h[:1]], 0), False),
        (lambda h: h / tf.cast(tf.shape(h)[0], tf.float32), False),
    ],
)
def test_only_rows_that_bear_on_no_other_are_split(then, is_split):
    before, after, splits = served(lambda x: wide_recurrence(x, then))
    assert splits == is_split
    assert_same_on(before, after, *BATCHES)


@pytest.mark.parametrize("make", [gru, lstm])
def test_an_invariant_is_split_too_unless_it_is_broadcast(make):
    def function(x):
        # It has one row in a sequence of three steps, and else as many as the batch.
        rows = tf.where(tf.shape(x)[0] == 3, 1, tf.shape(x)[1])
        inner, context = make(3, WIDE), tf.sin(x[0, :rows, 0])[:, None]

        def cell(row, h, *others):
            return inner(row, h * context, *others)

        cell.sizes = inner.sizes
        return joined(recur(cell, x))

    before, after, splits = served(function)
    assert splits == 1
    assert_same_on(before, after, (3, 70), (4, 70))


def test_a_state_of_one_row_is_not_split():
    def function(x):
        starts = [x[0, :1, :1] + weights(1, WIDE, seed=n) for n in range(2)]
        return joined(recur(lstm(3, WIDE), x, starts=starts))

    before, after, splits = served(function)
    assert splits == 1
    assert_same_on(before, after, (3, 70))


def test_the_two_directions_of_a_layer_are_not_split_but_stacked_layers_are():
    def layer(x):
        return recur(gru(x.shape[2], WIDE), x)[0]

    assert served(lambda x: layer(x) + layer(x[::-1]))[2] == 0
    assert served(lambda x: layer(layer(x)))[2] == 2


def test_split_batches_run_with_default_settings_and_can_be_rewritten_again():
    def function(x):
        return recur(gru(WIDE, WIDE), recur(lstm(3, WIDE), x)[0])[1]

    before, after, splits = served(function)
    again, x = rewrite(after, "serving", outputs=["y"], target=X86).model, normal(4, 33, 3)
    assert splits == 2
    for answers in deployed_answers({"once": (after, x), "twice": (again, x)}).values():
        for answer in answers.values():
            np.testing.assert_allclose(answer.value, run(before, "y:0", x=x), atol=1e-5)


@pytest.mark.parametrize("make", [gru, lstm])
def test_the_check_reaches_the_form_for_large_batches(make):
    def function(x):
        return recur(make(3, WIDE), tf.transpose(x, [1, 0, 2]))[1]

    before, after, _ = served(function, (None, 4, 3))
    [join] = (node for node in all_nodes(after) if node.op == "ConcatV2")
    join.input[:2] = join.input[1::-1]
    verdict = graphwright.verify(before, after, outputs="y", target=X86)
    assert verdict.verdict == DIFFERENT and "a large batch" in str(verdict)
