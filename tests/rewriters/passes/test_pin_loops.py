from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

from tests.fuzz.cases import X86
from tests.support.default_settings import deployed_answers
from tests.support.graphs import all_nodes, normal, rewrite, run, v1, weights
from tests.support.passes import changes
from tests.support.recurrent import (
    STYLES,
    gru,
    in_bodies,
    joined,
    loop_graph,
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
    before, x = loop_graph(lambda x: recur(gru(), x)[1]), normal(20, 2, 3)
    after = optimized(before, "batch_across_time pin_loops", target=X86).model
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
