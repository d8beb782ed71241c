"""Graphs that try to reach outside. Each is aimed at a file or a socket that the test made."""

import ast
import os
import re
import socket
from pathlib import Path

import pytest
import tensorflow as tf

import graphwright
from graphwright_rewriters import engine
from tests.support.graphs import (
    DIFFERENT,
    EQUIVALENT,
    NOT_VERIFIED,
    build,
    nodes,
    of_x,
    rewrite,
    switch_merge_control_flow,
    v1,
)
from tests.support.saved_models import save


def direct(body):
    return body


def in_function(body):
    return tf.function(body, autograph=False)


def in_branch_of_function(body):
    return in_function(lambda x: tf.cond(tf.size(x) > 0, lambda: body(x), lambda: x))


def after(op, x):
    with tf.control_dependencies([op]):
        return tf.identity(x)


def assert_rewritten_but_not_run(body, op):
    graph_def = of_x(lambda x: body(x) * (two := tf.constant(2.0)) + two)
    report = graphwright.rewrite(graph_def, "prune clone_constants").report
    assert report.diff.added_count >= 1
    assert report.verification.verdict == NOT_VERIFIED
    assert f"{op} is never run" in report.verification.reason


@pytest.mark.parametrize("place", [direct, in_function, in_branch_of_function])
@pytest.mark.parametrize(
    ("op", "effect"),
    [
        ("WriteFile", lambda path: tf.io.write_file(path, "x")),
        ("PrintV2", lambda path: tf.print("x", output_stream=f"file://{path}")),
        (
            "SaveV2",
            lambda path: tf.raw_ops.SaveV2(
                prefix=path, tensor_names=["a"], shape_and_slices=[""], tensors=[1]
            ),
        ),
        (
            "DebugIdentity",
            lambda path: tf.raw_ops.DebugIdentity(input=1, debug_urls=[f"file://{path}"]),
        ),
        (
            "PyFuncStateless",
            lambda path: v1.py_func(lambda: Path(path).touch() or 1, [], tf.int64, stateful=False),
        ),
        (
            "DecodeProtoV2",
            lambda path: tf.io.decode_proto([b""], "M", [], [], descriptor_source=path)[0],
        ),
        (
            "FixedUnigramCandidateSampler",
            lambda path: tf.random.fixed_unigram_candidate_sampler([[0]], 1, 1, False, 2, path)[0],
        ),
        ("Abort", lambda path: tf.raw_ops.Abort()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_op_with_an_outside_effect_never_runs(place, op, effect, tmp_path):
    assert_rewritten_but_not_run(place(lambda x: after(effect(str(tmp_path / "out")), x)), op)
    assert not list(tmp_path.iterdir())


def test_nothing_is_sent_over_the_network():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"grpc://127.0.0.1:{listener.getsockname()[1]}"
        assert_rewritten_but_not_run(
            in_function(lambda x: tf.raw_ops.DebugIdentity(input=x, debug_urls=[url])),
            "DebugIdentity",
        )
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("place", [direct, in_function])
def test_shape_inference_reads_no_file(place, tmp_path):
    path = tmp_path / "size"
    size = place(lambda _: tf.strings.to_number(tf.io.read_file(str(path)), tf.int32))
    graph_def = of_x(lambda x: tf.zeros(tf.reshape(size(x), [1])))
    path.write_text("7")
    if place is direct:
        with tf.Graph().as_default():
            [y] = tf.import_graph_def(graph_def, name="", return_elements=["y:0"])
        assert y.shape == [7], "TensorFlow's own import does read the file"
    os.utime(path, (0, 0))
    assert engine.inspect({"m": graph_def.SerializeToString()}).likely_outputs[0].shape == "[?]"
    assert rewrite(graph_def, "prune", verify="auto").report.verification.verdict == NOT_VERIFIED
    assert path.stat().st_atime == 0


def test_a_branch_cannot_name_an_op():
    graph_def = of_x(lambda x: tf.cond(tf.size(x) > 0, lambda: x, lambda: -x))
    nodes(graph_def)["cond"].attr["then_branch"].func.name = "Abort"
    assert graphwright.verify(graph_def, graph_def).verdict == NOT_VERIFIED


def test_feeding_what_a_forbidden_op_gives_lets_the_rest_be_checked():
    graph_def = build(lambda: tf.strings.length(tf.io.read_file("absent", name="text"), name="y"))
    assert graphwright.verify(graph_def, graph_def, inputs="text").verdict == EQUIVALENT


def in_loop(body):
    return lambda x: v1.while_loop(lambda i, _: i < 2, lambda i, v: (i + 1, body(v)), [0, x])[1]


def in_switch_loop(body):
    def looped(x):
        with switch_merge_control_flow():
            return in_loop(body)(x)

    return looped


def reading(x):
    return x * tf.strings.to_number(tf.io.read_file("absent"))


@pytest.mark.parametrize("place", [direct, in_function, in_branch_of_function, in_loop])
def test_the_inputs_that_a_verdict_advises_let_the_rest_be_checked(place):
    first, second = (of_x(lambda x, f=f: f(place(reading)(x))) for f in (tf.tanh, tf.sin))
    advice = re.search("`inputs=(.+?)`", graphwright.verify(first, first).reason)
    names = ast.literal_eval(advice[1])
    assert graphwright.verify(first, first, inputs=names).verdict == EQUIVALENT
    assert graphwright.verify(first, second, inputs=names).verdict == DIFFERENT


def test_no_inputs_are_advised_where_none_could_be_fed(tmp_path):
    in_frame = of_x(lambda x: tf.tanh(in_switch_loop(reading)(x)))
    for model in (in_frame, save(tmp_path, lambda x: tf.tanh(in_loop(reading)(x)), (None, 4))):
        reason = graphwright.verify(model, model).reason
        assert "ReadFile is never run" in reason
        assert "`inputs" not in reason


def test_devices_are_ignored():
    def far_away(x):
        with tf.device("/job:worker/task:3/device:GPU:7"):
            return in_function(tf.tanh)(x)

    assert graphwright.verify(of_x(far_away), of_x(tf.tanh)).verdict == EQUIVALENT
