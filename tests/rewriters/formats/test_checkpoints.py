"""A graph and its checkpoint, as training leaves them."""

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright_protos.v1.report_pb2 import Interface
from tests.support.graphs import (
    EQUIVALENT,
    ops,
    parse,
    placeholder,
    refused,
    rewrite,
    run,
    v1,
    write_checkpoint,
)

X = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)
W = np.random.default_rng(1).normal(size=(4, 4)).astype(np.float32)


def train(folder, resource=True, partitioner=None):
    """Step 7 has the weights `W`. It is the latest, though step 10 is higher."""
    with tf.Graph().as_default() as graph, v1.Session() as session:
        w = v1.get_variable("w", [4, 4], use_resource=resource, partitioner=partitioner)
        logits = tf.matmul(placeholder("x", (None, 4)), w, name="logits")
        tf.nn.softmax(logits, name="y")
        loss = tf.reduce_mean((logits - placeholder("labels", (None, 4))) ** 2, name="loss")
        v1.summary.scalar("loss", loss)
        v1.summary.histogram("logits", logits)
        parts = v1.trainable_variables()
        v1.train.AdamOptimizer().minimize(loss, v1.train.get_or_create_global_step())
        session.run(v1.global_variables_initializer())
        saver = v1.train.Saver()
        saver.save(session, str(folder / "model.ckpt"), 10)
        for part, value in zip(parts, np.split(W, len(parts)), strict=True):
            part.load(value, session)
        saver.save(session, str(folder / "model.ckpt"), 7)
        tf.io.write_graph(graph, str(folder), "graph.pbtxt")
    return folder


@pytest.fixture
def folder(tmp_path):
    return train(tmp_path / "entraîné le 3")


def assert_frozen(path):
    graph = parse(path.read_text())
    assert not {"VariableV2", "VarHandleOp"} & ops(graph).keys()
    np.testing.assert_allclose(run(graph, "y:0", x=X), tf.nn.softmax(X @ W), rtol=1e-4)


@pytest.mark.parametrize(
    "given",
    ["", "checkpoint", *(f"model.ckpt-7{end}" for end in ("", ".index", ".data-00000-of-00001"))],
)
def test_a_checkpoint_is_named_in_any_way(folder, tmp_path, given):
    out = tmp_path / "out.pbtxt"
    rewrite(folder / "graph.pbtxt", "inference", outputs="y", checkpoint=folder / given, output=out)
    assert_frozen(out)


@pytest.mark.parametrize("resource", [True, False])
@pytest.mark.parametrize("partitioner", [None, v1.fixed_size_partitioner(2)])
def test_a_graph_without_its_saver_is_restored_by_name(tmp_path, resource, partitioner):
    folder, out = train(tmp_path / "m", resource, partitioner), tmp_path / "out.pbtxt"
    bare = rewrite(folder / "graph.pbtxt", "prune", outputs="y").model
    rewrite(bare, "inference", checkpoint=folder, output=out, verify="require")
    assert_frozen(out)


def test_a_moved_folder_that_was_edited_on_windows_gives_its_latest(folder, tmp_path):
    state = '\ufeffmodel_checkpoint_path: "C:\\\\runs\\\\model.ckpt-7"\r\n'
    (folder / "checkpoint").write_bytes(state.encode())
    out = tmp_path / "out.pbtxt"
    rewrite(folder / "model.ckpt-10.meta", "inference", checkpoint=folder, output=out)
    assert_frozen(out)


def test_commands_take_a_checkpoint_and_point_to_an_unused_one(cli, server, folder, tmp_path):
    graph, out = folder / "graph.pbtxt", tmp_path / "new/folder/out.pbtxt"
    flags = ["--outputs", "y", "--server", server]
    status, printed = cli("rewrite", graph, "-o", out, "-p", "inference", *flags)
    assert (status, "--checkpoint" in printed, "model.ckpt-7" in printed) == (0, True, True)
    assert "VarHandleOp" in ops(parse(out.read_text()))
    assert (
        cli("rewrite", graph, "-o", out, "-p", "inference", "--checkpoint", folder, *flags)[0] == 0
    )
    assert_frozen(out)
    assert cli("verify", graph, out, "--checkpoint", folder, *flags)[0] == 0
    assert cli("verify", graph, out, "--checkpoint", folder / "model.ckpt-10", *flags)[0] == 1


def test_a_value_that_the_outputs_need_is_named(folder, tmp_path):
    def freeze(checkpoint):
        return rewrite(folder / "graph.pbtxt", "inference", outputs="y", checkpoint=checkpoint)

    write_checkpoint(tmp_path / "weights", {"w": W})
    assert (
        graphwright.verify(
            folder / "model.ckpt-7.meta", freeze(tmp_path / "weights").model, outputs="y"
        ).verdict
        == EQUIVALENT
    )
    write_checkpoint(tmp_path / "other", {"u": W})
    with refused("MALFORMED_MODEL", "checkpoint other has no value for 'w'"):
        freeze(tmp_path / "other")
    write_checkpoint(tmp_path / "narrow", {"w": W[:2]})
    with refused("MALFORMED_MODEL", r"float32\[2,4\] for 'w', which is float32\[4,4\]"):
        freeze(tmp_path / "narrow")
    with refused("FILE_ERROR", "no checkpoint .*model.ckpt-8.* such as .*model.ckpt-10"):
        freeze(folder / "model.ckpt-8")
    (folder / "model.ckpt-7.data-00000-of-00001").unlink()
    with refused("MALFORMED_MODEL", "model.ckpt-7.data-00000-of-00001"):
        freeze(folder)


def test_a_training_graph_gets_its_predictions_for_outputs(folder, tmp_path):
    out = tmp_path / "out.pbtxt"
    report = rewrite(folder / "model.ckpt-7", "inference", output=out, verify="require").report
    assert report.interface.output_source == Interface.SOURCE_GUESSED
    assert report.interface.outputs[0] == "y"
    assert set(report.interface.outputs) <= {"y", "logits", "loss"}
    assert "the likeliest first: y" in report.warnings[0]
    assert_frozen(out)


@pytest.mark.parametrize("resource", [True, False])
def test_only_the_local_variables_that_the_outputs_need_are_kept(tmp_path, resource):
    with (
        tf.Graph().as_default(),
        v1.Session() as session,
        v1.variable_scope("", use_resource=resource),
    ):
        scale = v1.get_local_variable("scale", initializer=2.0)
        y = tf.multiply(placeholder("x", (None, 4)) @ v1.get_variable("w", initializer=W), scale)
        v1.metrics.mean(tf.identity(y, name="y"))
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(tmp_path / "model"))
    out = tmp_path / "out.pbtxt"
    rewrite(tmp_path / "model.meta", "inference", outputs="y", output=out, verify="require")
    frozen = parse(out.read_text())
    assert [n.name for n in frozen.node if n.op in ("VariableV2", "VarHandleOp")] == ["scale"]
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(frozen, name="")
        session.run("graphwright_init")
        np.testing.assert_allclose(session.run("y:0", {"x:0": X}), 2 * X @ W, rtol=1e-4)


def averaged(*tensors, **settings):
    return v1.train.ExponentialMovingAverage(0.9, **settings).apply(list(tensors))


def averaged_accuracy(loss, scores, labels):
    hits = tf.equal(tf.argmax(scores, 1), tf.argmax(labels, 1))
    return loss, [averaged(tf.reduce_mean(tf.cast(hits, tf.float32)), zero_debias=True)]


def summarised(loss, scores, labels):
    average = v1.train.ExponentialMovingAverage(0.9, v1.train.get_or_create_global_step())
    update = average.apply([loss])
    v1.summary.scalar("smooth", average.average(loss))
    v1.summary.scalar("sparsity", tf.nn.zero_fraction(scores))
    return loss, [update]


def decayed(loss, scores, labels):
    weights = v1.trainable_variables()
    penalties = [*map(tf.nn.l2_loss, weights), tf.reduce_sum(tf.abs(weights[0]))]
    return loss + 0.01 * tf.add_n(penalties), []


BOOKKEEPING = {
    "loss": lambda loss, scores, labels: (loss, [averaged(loss)]),
    "accuracy": averaged_accuracy,
    "metric": lambda loss, scores, labels: (loss, [v1.metrics.mean(loss)[1]]),
    "summaries": summarised,
    "weight decay": decayed,
    "weights": lambda loss, scores, labels: (loss, [averaged(*v1.trainable_variables())]),
    "batch norm": lambda loss, scores, labels: (loss, v1.get_collection("update_ops")),
}


@pytest.mark.parametrize("kind", BOOKKEEPING)
def test_what_training_keeps_track_of_does_not_hide_the_prediction(kind, tmp_path):
    x = np.float32([[1, -2, 3, 0], [2, 0, -1, 1]])
    with tf.Graph().as_default(), v1.Session() as session:
        hidden = placeholder("x", (None, 4)) @ v1.get_variable("first", [4, 5])
        mean = v1.get_variable("mean", [5], trainable=False)
        v1.add_to_collection("update_ops", mean.assign_sub(mean - tf.reduce_mean(hidden, 0)))
        scores = tf.nn.softmax((hidden - mean) @ v1.get_variable("last", [5, 3]), name="scores")
        labels = placeholder("labels", (None, 3))
        loss = -tf.reduce_mean(labels * tf.math.log(scores))
        loss, updates = BOOKKEEPING[kind](loss, scores, labels)
        with tf.control_dependencies(updates):
            tf.identity(loss, name="total")
            v1.train.AdamOptimizer().minimize(loss)
        session.run(v1.global_variables_initializer())
        expected = session.run(scores, {"x:0": x})
        v1.train.Saver().save(session, str(tmp_path / "model"))
    report = rewrite(tmp_path / "model.meta", "inference", output=tmp_path / "f.pb").report
    assert "the likeliest first: scores" in report.warnings[0]
    frozen = v1.GraphDef.FromString((tmp_path / "f.pb").read_bytes())
    assert not {"AssignSubVariableOp", "AssignAddVariableOp"} & set(ops(frozen))
    np.testing.assert_allclose(run(frozen, "scores:0", x=x), expected, rtol=1e-5)
