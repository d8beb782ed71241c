import json
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import graphwright
from tests.support import corpus
from tests.support.graphs import (
    DIFFERENT,
    EQUIVALENT,
    declined,
    nodes,
    of_x,
    placeholder,
    refused,
    rewrite,
    session_for,
    switch_merge_control_flow,
    v1,
)
from tests.support.installs import SCRIPTS

IDS = tf.constant([2, 0])
# These need an op that TensorFlow no longer has a kernel for, or one from another library.
UNRUNNABLE = ("taxi_trained", "taxi_tft_tf2", "adult_rf")


class Model(tf.Module):
    """Reads variables through a call, a loop, a branch and a gather, and writes one."""

    def __init__(self, vocabulary, gain=2.0):
        self.rows = tf.Variable(np.arange(6, dtype=np.float32).reshape(3, 2), name="rows")
        self.gain = tf.Variable(gain, name="gain")
        self.calls = tf.Variable(5, name="calls")
        self.words = tf.lookup.StaticHashTable(
            tf.lookup.TextFileInitializer(str(vocabulary), tf.string, -2, tf.int64, -1), -1
        )
        self.notes = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)
        self.notes.insert(tf.constant([1], tf.int64), [7.0])

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32, name="ids")])
    def embed(self, ids):
        x = tf.function(lambda: tf.gather(self.rows, ids))()
        for step in tf.range(3):
            x = x * self.gain if step > 0 else x + self.gain
        return {"y": x}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, name="text")])
    def count(self, text):
        found = self.words.lookup(text)
        return {"calls": self.calls.assign_add(1), "ids": found, "notes": self.notes.lookup(found)}


def export(folder, **options):
    vocabulary = folder.with_name(f"{folder.name} words.txt")
    vocabulary.write_bytes("cat\r\ncafé\n".encode())
    model = Model(vocabulary, **options)
    tf.saved_model.save(model, folder, {"serving_default": model.embed, "count": model.count})
    return folder


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return export(tmp_path_factory.mktemp("models") / "mon modèle")


def assert_counts(signature):
    for calls in (6, 7):
        result = signature(text=tf.constant(["café", "dog"]))
        assert [value.numpy().tolist() for _, value in sorted(result.items())] == [
            calls,
            [1, -1],
            [7, 0],
        ]


@pytest.mark.parametrize("pipeline", ["freeze", "inference", "serving"])
def test_a_saved_model_comes_back_with_its_signatures_state_and_tables(saved, tmp_path, pipeline):
    result = rewrite(saved, pipeline, output=tmp_path / "out", verify="require")
    assert "write" in declined(result)["calls"]
    assert not {"rows", "gain"} & declined(result).keys()
    assert "further training" in result.report.warnings[0]
    expected = tf.saved_model.load(saved).signatures["serving_default"](ids=IDS)["y"]
    for _ in range(2):  # Each load has its own state.
        signatures = tf.saved_model.load(tmp_path / "out").signatures
        np.testing.assert_allclose(signatures["serving_default"](ids=IDS)["y"], expected)
        assert_counts(signatures["count"])
    assert rewrite(saved, pipeline).model == result.model


def test_under_training_it_keeps_its_objects_and_variables(saved, tmp_path):
    rewrite(saved, "prune training", output=tmp_path / "out", verify="require")
    loaded = tf.saved_model.load(tmp_path / "out")
    loaded.gain.assign(1.0)
    assert loaded.embed(IDS)["y"].numpy().tolist() == [[5, 6], [1, 2]]
    assert_counts(loaded.signatures["count"])


def test_a_pb_output_is_one_frozen_graph(saved, cli, server, tmp_path):
    status, printed = cli("rewrite", saved, "-o", tmp_path / "f.pb", "--server", server)
    assert (status, "Verdict: equivalent" in printed) == (0, True)
    frozen = v1.GraphDef.FromString((tmp_path / "f.pb").read_bytes())
    assert (nodes(frozen)["rows"].op, "calls" in nodes(frozen)) == ("Const", False)

    result = rewrite(
        saved, "inference", signatures="count", output=tmp_path / "c.pb", verify="require"
    )
    assert "'graphwright_init'" in result.report.warnings[0]
    interface = result.report.interface
    with session_for(v1.GraphDef.FromString(result.model)) as session:
        session.run("graphwright_init")
        fetches = [name if ":" in name else f"{name}:0" for name in interface.outputs]
        calls, ids, notes = session.run(fetches, {f"{interface.inputs[0]}:0": ["café"]})
    assert (calls, ids, notes) == (6, [1], [7])


def test_every_command_takes_a_saved_model(saved, cli, server, tmp_path):
    other = export(tmp_path / "other", gain=3.0)
    assert "Signatures: count, serving_default" in cli("inspect", saved, "--server", server)[1]
    assert cli("diff", saved, saved / "saved_model.pb", "--server", server)[0] == 0
    status, printed = cli("verify", saved, other, "--server", server)
    assert (status, "'serving_default'" in printed) == (1, True)
    assert cli("verify", saved, other, "--signature", "count")[0] == 0
    sample = graphwright.Check(samples=[{"ids": [1, 1]}])
    assert graphwright.verify(saved, saved, check=sample).sample_trials == 1


def test_only_an_earlier_result_is_ever_replaced(saved, cli, tmp_path):
    quick = ["--verify", "off"]
    assert [cli("rewrite", saved, "-o", tmp_path / "out", *quick)[0] for _ in range(2)] == [0, 0]
    with refused("FILE_ERROR", "Cannot write"):
        rewrite(of_x(tf.tanh), "", output=tmp_path / "out")
    for target in (saved, saved / "variables/x.pb", saved.parent):
        assert cli("rewrite", saved, "-o", target, *quick)[0] == 2
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_dense_tables_assets_ragged_outputs_and_pinned_aliases(tmp_path):
    (tmp_path / "text").write_text("four")
    model = tf.Module()
    model.file = tf.saved_model.Asset(str(tmp_path / "text"))
    model.table = tf.lookup.experimental.DenseHashTable(tf.string, tf.float32, 0.0, "", "$", 8)
    model.table.insert(["four"], [4.0])

    @tf.function(input_signature=[tf.TensorSpec([None, 2]), tf.TensorSpec([], tf.bool)])
    def serve(x, flag):
        gain = model.table.lookup(tf.io.read_file(model.file)[None])
        return {"rows": tf.RaggedTensor.from_tensor(x * gain if flag else x)}

    tf.saved_model.save(model, tmp_path / "in", {"serving_default": serve, "again": serve})
    pipeline = "pin_inputs(flag=true) inference"
    rewrite(tmp_path / "in", pipeline, output=tmp_path / "out", verify="require")
    signature = tf.saved_model.load(tmp_path / "out").signatures["again"]
    assert signature(x=tf.ones([1, 2]))["rows"].to_list() == [[4, 4]]
    frozen = rewrite(tmp_path / "in", pipeline, output=tmp_path / "out.pb", verify="require")
    assert b"ReadFile" not in frozen.model


def test_batch_normalization_folds_into_a_grouped_keras_convolution(tmp_path):
    layers = [
        keras.layers.Conv2D(4, 3, groups=2),
        keras.layers.BatchNormalization(),
        keras.layers.ReLU(),
    ]
    keras.Sequential([keras.Input((6, 6, 4)), *layers]).export(tmp_path / "in", verbose=False)
    result = rewrite(tmp_path / "in", "inference", output=tmp_path / "out.pb", verify="require")
    assert not {"Mul", "StatefulPartitionedCall"} & {op.name for op in result.report.diff.after.ops}


def test_a_model_with_state_is_lowered(saved, tmp_path):
    pipeline = "inference lower_to_corert"
    result = rewrite(
        saved, pipeline, signatures="count", output=tmp_path / "m.mlir", verify="require"
    )
    assert "variables" in result.report.warnings[0]


def test_bad_saved_models_are_refused(saved):
    files = rewrite(saved, "").model
    with refused("INVALID_OPTION", "no signature 'cont'.*'count'"):
        rewrite(files, "", signatures="cont")
    with refused("INVALID_OPTION", "`tags` as one of: 'serve'"):
        rewrite(files, "", tags="train")
    with refused("MALFORMED_MODEL", "checkpoint cannot be read"):
        rewrite(files | {"variables/variables.index": b"junk"}, "freeze")
    with refused("MALFORMED_MODEL", "cut short"):
        rewrite(files | {"saved_model.pb": files["saved_model.pb"][:999]}, "")
    with refused("MALFORMED_MODEL", "inside the model's folder"):
        rewrite(files | {"../evil": b""}, "")
    with refused("UNSUPPORTED_FORMAT", "no saved_model.pb"):
        rewrite(saved.parent, "")


def test_weights_past_the_limit_stay_variables(saved, tmp_path):
    result = rewrite(saved, "freeze(max_bytes=8)", output=tmp_path / "out", verify="require")
    assert "past 8 bytes" in declined(result)["rows"]
    assert (
        tf.saved_model.load(tmp_path / "out").signatures["serving_default"](ids=IDS)["y"][0, 0]
        == 24
    )


@pytest.fixture(params=[False, True], ids=["reference", "resource"])
def checkpoint(request, tmp_path):
    with tf.Graph().as_default(), switch_merge_control_flow(), v1.Session() as session:
        halves = v1.fixed_size_partitioner(2)
        rows = v1.get_variable("rows", [4, 2], partitioner=halves, use_resource=request.param)
        gain = v1.get_variable("gain", initializer=0.5, use_resource=request.param)
        x = tf.nn.embedding_lookup(list(rows), placeholder("ids", (None,), tf.int32) % 4)
        x = v1.while_loop(lambda i, v: i < 2, lambda i, v: (i + 1, v * gain), [0, x])[1]
        y = tf.identity(tf.cond(x[0, 0] > 0, lambda: x + gain, lambda: x), name="y")
        v1.train.AdamOptimizer().minimize(tf.reduce_sum(y))
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(tmp_path / "model.ckpt"))
        return tmp_path / "model.ckpt.meta", session.run(y, {"ids:0": [3, 0]})


@pytest.mark.parametrize("pipeline", ["training", "prune", "freeze", "inference"])
def test_a_meta_graph_restores_and_freezes(checkpoint, pipeline, tmp_path):
    path, expected = checkpoint
    result = rewrite(path, pipeline, outputs="y", output=tmp_path / "out.meta", verify="require")
    with tf.Graph().as_default() as graph, v1.Session() as session:
        saver = v1.train.import_meta_graph(str(tmp_path / "out.meta"))
        assert (saver is None) == (pipeline in ("freeze", "inference"))
        if saver:
            saver.restore(session, str(tmp_path / "out"))
            session.run(graph.get_collection("train_op"), {"ids:0": [1]})
            saver.restore(session, str(tmp_path / "out"))
        np.testing.assert_allclose(session.run("y:0", {"ids:0": [3, 0]}), expected, rtol=1e-6)
    assert result.report.verification.verdict == EQUIVALENT


def test_a_checkpoint_is_never_overwritten(checkpoint):
    with refused("FILE_ERROR", "model.ckpt.* reads or writes there"):
        rewrite(checkpoint[0], "", output=checkpoint[0].with_suffix(""))


def test_a_wrongly_frozen_value_is_caught(checkpoint, tmp_path):
    frozen = v1.GraphDef.FromString(
        rewrite(checkpoint[0], "", outputs="y", output=tmp_path / "f.pb").model
    )
    nodes(frozen)["gain"].attr["value"].tensor.CopyFrom(tf.make_tensor_proto(0.25))
    assert graphwright.verify(checkpoint[0], frozen, outputs="y").verdict == DIFFERENT


def test_tags_choose_among_meta_graphs(saved):
    files = rewrite(saved, "").model
    message = SavedModel.FromString(files["saved_model.pb"])
    message.meta_graphs.add().CopyFrom(message.meta_graphs[0])
    message.meta_graphs[0].meta_info_def.tags[:] = ["train", "gpu"]
    files["saved_model.pb"] = message.SerializeToString()
    after = SavedModel.FromString(
        rewrite(files, "inline_functions", tags="gpu,train").model["saved_model.pb"]
    )
    assert after.meta_graphs[1] == message.meta_graphs[1]
    assert after.meta_graphs[0] != message.meta_graphs[0]


@corpus.needs_corpus
@pytest.mark.parametrize(
    ("pipeline", "verify"),
    [
        ("serving", "off"),
        pytest.param("training", "off", marks=pytest.mark.very_slow),
        pytest.param("serving", "auto", marks=pytest.mark.very_slow),
    ],
)
def test_public_saved_models_keep_their_answers_in_a_new_process(pipeline, verify, tmp_path):
    pairs = []
    for index, parameter in enumerate(corpus.models("savedmodel")):
        [path] = parameter.values
        # A verdict of "different" would raise.
        check = graphwright.Check(max_seconds=20)
        rewrite(path, pipeline, output=tmp_path / str(index), verify=verify, check=check)
        if path.name not in UNRUNNABLE:
            pairs.append([str(path), str(tmp_path / str(index))])
    command = [sys.executable, SCRIPTS / "call_signatures.py", json.dumps(pairs)]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-3000:]
    assert sum(count > 0 for count in json.loads(ran.stdout)) >= 10
