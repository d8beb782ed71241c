import json

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import graphwright
from graphwright import Check
from tests.support.graphs import build, placeholder, refused, v1, write_checkpoint
from tests.support.hlo_programs import from_text
from tests.support.recurrent import loop_graph, recur, simple
from tests.support.saved_models import matrix, save, save_v1, wasteful


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return wasteful(tmp_path_factory.mktemp("profile") / "wasteful")


def test_two_models_are_shown_side_by_side(saved, cli, tmp_path):
    graphwright.rewrite(saved, "serving", output=tmp_path / "<b>[red]", verify="off")
    np.savez(tmp_path / "real.npz", x=matrix(2, 4))
    status, printed = cli(
        *("profile", saved, tmp_path / "<b>[red]", "--report", tmp_path / "p.json"),
        *("--sample", tmp_path / "real.npz", "--shape", "x=1,?", "--shape", "x=7,4"),
    )
    assert status == 0 and "<b>[red]" in printed and "times quicker" in printed
    assert "Measured on this machine" in printed and "99th percentile" in printed
    profile = json.loads((tmp_path / "p.json").read_text())["profile"]
    assert profile["target"] == "portable"
    assert [line.partition(": ")[2] for line in profile["inputs"]] == [
        "x [2,4]",
        "x [1,4]",
        "x [7,4]",
    ]
    first = profile["models"][0]
    assert (first["loader"], first["processes"]) == ("tf.saved_model.load", 3)
    assert "MatMul" in first["ops"][0]["op"] and "waste" in first["nodes"][0]["node"]
    assert all(t["p99_seconds"] >= t["seconds"]["median"] > 0 for t in first["latencies"])


def test_a_tflite_file_is_timed_alone_and_beside_its_original(saved, tmp_path, cli):
    graphwright.rewrite(saved, output=tmp_path / "m.tflite", verify="off")
    [alone] = graphwright.profile(tmp_path / "m.tflite", shapes={"x": [5, 4]}).models
    assert alone.loader == "LiteRT's Interpreter" and alone.latencies[0].calls
    assert alone.ops[0].op == "FULLY_CONNECTED" and "SOFTMAX" in {cost.op for cost in alone.nodes}
    assert cli("profile", saved, tmp_path / "m.tflite", "--report", tmp_path / "p.html")[0] == 0
    page = (tmp_path / "p.html").read_text()
    assert "times quicker" in page and "Where the time of wasteful goes" in page
    assert "LiteRT 2." in page and "in structure" not in page


@pytest.mark.parametrize("setting", ["0", "1"])
def test_onednn_is_as_the_caller_has_it(saved, monkeypatch, setting):
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", setting)
    profile = graphwright.profile(saved)
    assert profile.machine.runtimes[0].endswith("on" if setting == "1" else "off")
    assert profile.models[0].ops[0].op.startswith("_Mkl") == (setting == "1")


def test_the_ops_in_a_loop_are_shown_with_their_runs():
    graph = loop_graph(lambda x: recur(simple(), x)[0], (100, 2, 3))
    served = graphwright.rewrite(graph, "serving", outputs="y", target="host", verify="off").model
    [timing] = graphwright.profile(served, outputs="y").models
    [tanh] = (cost for cost in timing.ops if cost.op == "Tanh")
    assert tanh.runs == 100 and tanh.loop_seconds == tanh.seconds > 0


def test_a_graph_is_timed_in_a_session_with_its_checkpoint(tmp_path):
    def make():
        w = v1.get_variable("w", (4, 4))
        with tf.control_dependencies([tf.debugging.assert_equal(w, 7.0)]):
            tf.matmul(placeholder("x", (None, 4)), w, name="y")

    write_checkpoint(tmp_path / "c", {"w": np.full((4, 4), 7, np.float32)})
    [timing] = graphwright.profile(build(make), outputs="y", checkpoint=tmp_path / "c").models
    assert timing.loader == "a session"
    with refused("CANNOT_RUN", "assertion failed"):
        graphwright.profile(build(make), outputs="y")


def test_a_model_of_tensorflow_1_is_timed_with_its_vocabulary(tmp_path):
    (tmp_path / "words.txt").write_text("one\ntwo\n")

    def make():
        source = tf.lookup.TextFileInitializer(
            str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1
        )
        words = placeholder("words", (None,), tf.string)
        rows = tf.lookup.StaticHashTable(source, 99)[words]
        return {"look/up": ({"in:put": words}, {"y": tf.gather(v1.Variable(matrix(2, 4)), rows)})}

    saved = save_v1(tmp_path / "m", make)
    profile = graphwright.profile(saved, check=Check(samples=[{"in:put": ["two"]}]))
    assert profile.models[0].loader == "tf.saved_model.load"
    with refused("CANNOT_RUN", "The sample 1: it fails"):
        graphwright.profile(saved, check=Check(samples=[{"in:put": ["six"]}]))


def test_an_hlo_module_is_timed_by_instruction():
    module = from_text("ENTRY e { x = f32[256,256] parameter(0)\n ROOT y = f32[256,256] tanh(x) }")
    [timing] = graphwright.profile(module).models
    assert timing.loader == "XLA's compiler" and timing.ops[0].op.startswith("XLA ")


@pytest.mark.parametrize("call", [graphwright.profile, graphwright.tune])
def test_an_op_off_the_allowlist_is_refused_though_no_output_needs_it(call, tmp_path):
    module = tf.Module()
    module.write = tf.function(lambda: [tf.io.write_file(str(tmp_path / "mark"), "x")][:0], [])
    serve = tf.function(lambda x: x + 1).get_concrete_function(tf.TensorSpec([1]))
    tf.saved_model.save(module, tmp_path / "m", serve)
    with refused("FORBIDDEN_OP", "WriteFile"):
        call(tmp_path / "m")
    assert not (tmp_path / "mark").exists()


def test_a_saver_neither_writes_nor_reads_elsewhere(tmp_path):
    write_checkpoint(tmp_path / "elsewhere", {"w": 1.0})

    def make():
        x = placeholder("x", (1,))
        where = {"tensor_names": ["w"], "shape_and_slices": [""]}
        tf.raw_ops.SaveV2(prefix=str(tmp_path / "mark"), tensors=[x[0]], name="write", **where)
        [w] = tf.raw_ops.RestoreV2(prefix=str(tmp_path / "elsewhere"), dtypes=[tf.float32], **where)
        tf.identity(w, name="read")
        return {"serving_default": ({"x": x}, {"y": x + 1})}

    saved = save_v1(tmp_path / "m", make)

    for name in ("write", "read"):
        message = SavedModel.FromString((saved / "saved_model.pb").read_bytes())
        message.meta_graphs[0].collection_def["saved_model_main_op"].node_list.value[:] = [name]
        files = {"saved_model.pb": message.SerializeToString()}
        if name == "write":
            assert graphwright.profile(files).models
        else:
            with refused("CANNOT_RUN", "variables/variables"):
                graphwright.profile(files)
    assert not list(tmp_path.glob("mark*"))


def test_when_time_runs_out_what_was_measured_is_given(cli, tmp_path):
    def endless(x):
        return tf.while_loop(lambda y: tf.reduce_max(y) < 2, lambda y: [tf.sin(y)], [tf.sin(x)])[0]

    save(tmp_path / "quick", tf.sin)
    save(tmp_path / "endless", endless)
    graphwright.profile(tmp_path / "quick")  # The budget below is not to go to imports.
    status, printed = cli(
        *("profile", tmp_path / "quick", tmp_path / "endless", "--seconds", 8),
        *("--report", tmp_path / "p.json"),
    )
    printed = " ".join(printed.split())
    assert status == 0 and "first calls alone" in printed and "given no result" in printed
    [timing] = json.loads((tmp_path / "p.json").read_text())["profile"]["models"]
    assert timing["start_seconds"]["median"] > timing["latencies"][0]["first_call_seconds"] > 0
    assert timing["latencies"][0]["calls"] == 0 and "first call" in printed


def test_bad_requests_name_the_fix(saved, cli, tmp_path):
    with refused("INVALID_SAMPLE", "Did you mean"):
        graphwright.profile(saved, shapes={"serving_default_y": [1, 4]})
    with refused("INVALID_SAMPLE", r"whose shape is \[\?,4\]"):
        graphwright.profile(saved, shapes={"x": [1, 5]})
    with refused("INVALID_OPTION", "above 0"):
        graphwright.profile(saved, seconds=float("nan"))
    with refused("CANNOT_RUN", "has no output 'y'"):
        graphwright.profile(saved, build(lambda: placeholder("other")))
    with pytest.raises(graphwright.LimitError, match="limit is 16"):
        graphwright.profile(saved, shapes=[{"x": [rows, 4]} for rows in range(1, 18)])
    with pytest.raises(graphwright.LimitError, match="Raise `seconds`"):
        graphwright.profile(saved, seconds=0.01)
