import contextlib
from collections import Counter

import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from graphwright_rewriters.analysis.streams import find_streams
from graphwright_rewriters.graph import Use
from graphwright_rewriters.graph.importer import load_graph
from graphwright_rewriters.passes.training.insert_tensor_copies import group_uses
from tests.support.graphs import declined, of_x, rewrite, sketch, switch_merge_control_flow, v1
from tests.support.random_graphs import random_graph

EVERY_OP_A_STREAM = "insert_tensor_copies(cost_threshold=1)"


def fan_out(count):
    return lambda x: tf.stack([tf.identity(x) for _ in range(count)])


def copies(result):
    return next((op.count for op in result.report.diff.after.ops if op.name == "DeepCopy"), 0)


@pytest.mark.parametrize(("uses", "expected"), [(16, 0), (17, 1), (64, 3)])
@pytest.mark.may_not_fire
def test_the_number_of_copies(uses, expected):
    result = rewrite(of_x(fan_out(uses), (4,)), EVERY_OP_A_STREAM, verify="require")
    assert copies(result) == expected
    assert rewrite(result.model, EVERY_OP_A_STREAM).model == result.model
    if uses == 17:
        assert result.report.passes[0].notes == [
            "The top level has 17 streams.",
            "x:0 has groups of [16, 1] uses.",
        ]


def test_cheap_readers_share_a_stream_and_costly_ones_do_not():
    def towers(width):
        return lambda x: tf.stack([x @ tf.zeros([16, width]) for _ in range(40)])

    assert copies(rewrite(of_x(towers(2), (1, 16)), "insert_tensor_copies")) == 0
    assert (
        copies(
            rewrite(
                of_x(lambda x: tf.stack([tf.tile(x, [4096, 1]) for _ in range(40)]), (1, 16)),
                "insert_tensor_copies",
            )
        )
        == 2
    )


@pytest.mark.parametrize(
    "dtype",
    [
        tf.half,
        tf.bfloat16,
        tf.float64,
        tf.complex64,
        tf.bool,
        tf.string,
        tf.int8,
        tf.uint16,
        tf.uint32,
        tf.uint64,
    ],
)
def test_each_copied_dtype_runs(dtype):
    assert copies(rewrite(of_x(fan_out(17), (2,), dtype), EVERY_OP_A_STREAM, verify="require")) == 1


@pytest.mark.parametrize(
    ("graph_def", "reason"),
    [
        (of_x(fan_out(17), (257,)), "at most 1,024 bytes"),
        (of_x(fan_out(17), (None,)), "not known"),
        (of_x(fan_out(17), (2,), tf.qint8), "dtype"),
        (of_x(lambda x: fan_out(17)(tf.raw_ops.InplaceAdd(x=x, i=[0], v=[1.0])), (2,)), "in-place"),
        (of_x(tf.function(fan_out(17), jit_compile=True, autograph=False), (2,)), "compiled"),
        (
            of_x(lambda x: fan_out(17)(v1.Variable(x, use_resource=False).value()), (2,)),
            "reference",
        ),
    ],
)
def test_refusals(graph_def, reason):
    result = rewrite(graph_def, EVERY_OP_A_STREAM)
    assert copies(result) == 0
    assert any(reason in text for text in declined(result).values())


@pytest.mark.may_not_fire
def test_constants_are_not_copied():
    assert copies(rewrite(of_x(lambda x: fan_out(40)(tf.constant(1.0))), EVERY_OP_A_STREAM)) == 0


@pytest.mark.parametrize("style", [contextlib.nullcontext, switch_merge_control_flow])
def test_copies_stay_in_their_loop_and_branch(style):
    def model(x):
        def body(i, v):
            mixed = tf.cond(i > 0, lambda: tf.reduce_sum(fan_out(20)(v), 0), lambda: v)
            return i + 1, tf.sin(mixed + tf.reduce_sum(fan_out(20)(x), 0))

        return v1.while_loop(lambda i, v: i < 3, body, [0, x])[1]

    with style():
        graph_def = of_x(model, (2,))
    assert copies(rewrite(graph_def, EVERY_OP_A_STREAM, verify="require")) >= 1


@pytest.mark.parametrize("seed", [1, 2, 3, 4, 5])
def test_copying_everything_changes_no_result(seed):
    pipeline = "insert_tensor_copies(cost_threshold=1, group_size=1)"
    rewrite(random_graph(seed, stateful=True), pipeline, outputs="y,train", verify="require")


@st.composite
def costed_graphs(draw):
    size = draw(st.integers(1, 25))
    inputs = [draw(st.lists(st.integers(0, i - 1), max_size=3)) if i else [] for i in range(size)]
    scope = load_graph(
        sketch(
            **{f"n{i}": " ".join(["Odd", *(f"n{j}" for j in js)]) for i, js in enumerate(inputs)}
        )
    ).main
    return scope, {node: draw(st.integers(1, 12)) for node in scope}


@given(costed_graphs(), st.integers(1, 30))
@pytest.mark.may_not_fire
def test_streams_cover_the_graph_and_are_worth_a_thread(costed, threshold):
    scope, costs = costed
    *_, output = scope
    streams = find_streams(scope, costs, {output}, threshold)
    assert streams.keys() == set(scope)
    totals = Counter()
    for node, stream in streams.items():
        totals[stream] += costs[node]
    # Only the stream that the caller's thread runs, which leads to the output, may be cheap.
    assert all(total >= threshold for stream, total in totals.items() if stream != streams[output])
    assert len(set(find_streams(scope, costs, {output}, 10**6).values())) == 1


@pytest.mark.may_not_fire
def test_an_op_continues_towards_the_outputs_before_the_costliest():
    scope = load_graph(sketch(a="Odd", heavy="Odd a", light="Odd a", tiny="Odd a")).main
    a, heavy, light, tiny = scope
    costs = {a: 1, heavy: 50, light: 10, tiny: 1}
    assert find_streams(scope, costs, {light}, 10) == {a: 0, heavy: 1, light: 0, tiny: 0}
    assert find_streams(scope, costs, set(), 10) == {a: 0, heavy: 0, light: 1, tiny: 0}


@given(st.lists(st.integers(0, 12), max_size=80), st.integers(1, 9))
@pytest.mark.may_not_fire
def test_groups_keep_streams_whole_and_all_but_the_last_are_full(stream_of_use, size):
    uses = [Use(index, 0) for index in range(len(stream_of_use))]
    groups = group_uses(uses, stream_of_use, size)
    assert sorted(use for group in groups for use in group) == uses
    assert all(len(group) >= size for group in groups[:-1])
    streams = [{stream_of_use[use.node] for use in group} for group in groups]
    assert sum(map(len, streams)) == len(set(stream_of_use))
    large = {stream for stream, count in Counter(stream_of_use).items() if count >= size}
    assert streams[: len(large)] == [{stream} for stream in sorted(large)]
