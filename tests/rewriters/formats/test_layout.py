"""A frozen SavedModel in TensorFlow 2's layout, through each of its loaders."""

import contextlib
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import graphwright
from tests.support import c_loader
from tests.support.control_flow import PLACES
from tests.support.graphs import (
    DIFFERENT,
    EQUIVALENT,
    ops,
    placeholder,
    rewrite,
    switch_merge_control_flow,
    v1,
)
from tests.support.saved_models import (
    assert_serves_alike,
    in_python,
    in_session,
    matrix,
    meta_graph,
    save,
    save_v1,
    stored,
)

X = matrix(3, 64)


def served(original, pipeline="serving", **options):
    folder = original.with_name("le résultat")
    rewrite(original, pipeline, output=folder, **{"verify": "require", **options})
    return folder


def is_called(folder):
    """Whether sessions run the functions too, so that the model has each node once."""
    meta = meta_graph(folder)
    assert meta.HasField("object_graph_def")
    return any(node.name.startswith("served_signature") for node in meta.graph_def.node)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    def layers(x, w, v):
        return tf.tanh(x @ w) @ v

    folder = tmp_path_factory.mktemp("dense") / "in"
    save(folder, layers, (None, 64), w=matrix(64, 64), v=matrix(64, 2))
    return folder, served(folder)


def test_large_weights_are_in_the_checkpoint_and_the_graph_is_a_function(dense):
    original, result = dense
    assert stored(result) == [[64, 64]]
    assert (result / "saved_model.pb").stat().st_size < 64 * 64 * 4
    assert is_called(result)
    before, after = meta_graph(original), meta_graph(result)
    assert after.signature_def["serving_default"] == before.signature_def["serving_default"]
    assert after.meta_info_def.tags == ["serve"]
    assert_serves_alike(original, result, x=X)


def test_the_loader_of_tensorflow_serving_and_the_command_line_open_it(dense, tmp_path):
    original, result = dense
    expected = in_python(original, x=X)["y"]
    answer = c_loader.Loaded(result).run("serving_default", {"x": tf.make_tensor_proto(X)})
    np.testing.assert_allclose(answer["y"], expected, atol=1e-5)
    np.save(tmp_path / "x.npy", X)
    tool = [sys.executable, "-m", "tensorflow.python.tools.saved_model_cli"]
    flags = ["--tag_set", "serve", "--signature_def", "serving_default", "--outdir", tmp_path]
    commands = (["run", *flags, "--inputs", f"x={tmp_path / 'x.npy'}"], ["show", "--all"])
    running = [subprocess.Popen([*tool, *command, "--dir", result]) for command in commands]
    assert [process.wait() for process in running] == [0, 0]
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected, atol=1e-5)


def test_python_takes_arrays_and_positions_and_can_save_it_again(dense, tmp_path):
    original, result = dense
    model, expected = tf.saved_model.load(result), in_python(original, x=X)["y"]
    signature = model.signatures["serving_default"]
    assert signature.structured_input_signature == ((), {"x": tf.TensorSpec([None, 64], name="x")})
    assert [variable.shape for variable in model.variables] == [[64, 64]]
    tf.saved_model.save(model, tmp_path, model.signatures)
    answers = [signature(x=X), signature(tf.constant(X)), tf.function(signature)(x=X)]
    for answer in (*answers, in_python(tmp_path, x=X)):
        np.testing.assert_allclose(answer["y"], expected, atol=1e-5)


def test_a_result_can_be_rewritten_and_frozen_again(dense, client, tmp_path):
    original, result = dense
    rewrite(result, "serving", output=tmp_path / "again", verify="require")
    assert stored(tmp_path / "again") == [[64, 64]]
    assert_serves_alike(original, tmp_path / "again", x=X)
    frozen = rewrite(result, "inference", output=tmp_path / "f.pb", verify="require")
    assert ops(v1.GraphDef.FromString(frozen.model)) == {"MatMul": 2, "Tanh": 1}
    assert client.diff(original, result) == rewrite(original, "serving").report.diff


def test_a_wrong_stored_weight_is_a_difference(dense, tmp_path):
    def layers(x, w, v):
        return tf.tanh(x @ w) @ v

    other = save(tmp_path / "in", layers, (None, 64), w=matrix(64, 64, seed=1), v=matrix(64, 2))
    assert graphwright.verify(dense[0], served(other)).verdict == DIFFERENT


def test_a_function_that_is_bound_to_the_wrong_variables_is_a_difference(tmp_path):
    weights = {"w": matrix(64, 64), "v": matrix(64, 64, seed=1)}
    original = save(tmp_path / "in", lambda x, w, v: tf.tanh(x @ w) @ v, (None, 64), **weights)
    files = rewrite(original, "inference").model
    assert graphwright.verify(original, files).verdict == EQUIVALENT
    message = SavedModel.FromString(files["saved_model.pb"])
    [function] = message.meta_graphs[0].object_graph_def.concrete_functions.values()
    function.bound_inputs.reverse()
    damaged = files | {"saved_model.pb": message.SerializeToString()}
    assert graphwright.verify(original, damaged).verdict == DIFFERENT


@pytest.mark.parametrize("place", PLACES)
def test_each_kind_of_control_flow_runs_in_the_function(place, tmp_path):
    def make():
        x, w = placeholder("x", (None, 64)), v1.get_variable("w", initializer=matrix(64, 64))
        y = PLACES[place](lambda x: tf.tanh(x @ w))(x)
        return {"serving_default": ({"x": x}, {"y": y})}

    original = save_v1(tmp_path / "in", make)
    result = served(original, "inference")  # `serving` would turn the older loop into a `While`.
    assert (is_called(result), stored(result)) == (place != "Switch loop", [[64, 64]])
    for x in (abs(X), -abs(X)):
        assert_serves_alike(original, result, x=x)


def test_signatures_that_feed_and_fetch_inside_each_other_keep_their_tensors(tmp_path):
    def make():
        x, w = placeholder("x", (None, 64)), v1.get_variable("w", initializer=matrix(64, 64))
        hidden = tf.sin(x, "hidden")
        noise = tf.random.uniform([64], name="noise")
        y, z = tf.matmul(hidden, w, name="y"), tf.cos(hidden) + noise
        return {
            "serving_default": ({"x": x}, {"y": y, "hidden": hidden}),
            "tail": ({"h": hidden}, {"y": y}),
            "noisy": ({"x": x}, {"z": z, "y": y}),
            "noisy too": ({"x": x}, {"z": z}),
        }

    original = save_v1(tmp_path / "in", make)
    result = served(original)
    assert (is_called(result), stored(result)) == (False, [[64, 64]])
    assert_serves_alike(original, result, x=X)
    assert_serves_alike(original, result, "tail", h=X)


def test_an_output_still_needs_only_its_own_inputs_and_a_flag_can_still_be_fed(tmp_path):
    def make():
        a, b = placeholder("a"), placeholder("b")
        gain = v1.placeholder_with_default(2.0, [], "gain")
        outputs = {"p": tf.multiply(a, gain, "p"), "q": tf.sin(b)}
        return {"serving_default": ({"a": a, "b": b}, outputs)}

    original = save_v1(tmp_path / "in", make)
    result = served(original)
    assert_serves_alike(original, result, a=[1.0, 2.0], b=[3.0, 4.0])
    rewrite(
        original,
        "serving",
        inputs="gain",
        check=graphwright.Check(hold={"gain": 3}),
        verify="require",
    )
    rewrite(original, "pin_inputs(gain=3) serving", verify="require")
    with tf.Graph().as_default(), v1.Session() as session:
        v1.saved_model.load(session, ["serve"], str(result))
        assert session.run("p:0", {"a:0": [1, 2], "gain:0": 5}).tolist() == [5, 10]


def test_tables_assets_and_local_variables_are_set_up_by_every_loader(tmp_path):
    (tmp_path / "words.txt").write_text("cat\ndog\n")

    def make():
        text = placeholder("text", (None,), tf.string)
        reader = tf.lookup.TextFileInitializer(
            str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1
        )
        local = [v1.GraphKeys.LOCAL_VARIABLES]
        offset = v1.Variable(np.int64(10), collections=local, use_resource=False)
        ids = v1.lookup.StaticHashTable(reader, -1).lookup(text) + offset
        return {"serving_default": ({"text": text}, {"ids": ids})}

    result = served(save_v1(tmp_path / "in", make))
    (tmp_path / "words.txt").unlink()
    assert meta_graph(result).HasField("object_graph_def")
    text = ["dog", "cow"]
    in_c = c_loader.Loaded(result).run("serving_default", {"text": tf.make_tensor_proto(text)})
    answers = in_c, in_python(result, text=text), in_session(result, text=text)
    assert [answer["ids"].tolist() for answer in answers] == [[11, 9]] * 3


def test_odd_keys_and_sparse_values_reach_python(tmp_path):
    def make():
        sparse = v1.sparse_placeholder(tf.float32, [None, 3])
        inputs = {"a/b:0": placeholder("a"), "me": placeholder("b"), "s": sparse}
        return {
            "serving_default": (
                inputs,
                {"out:0": inputs["a/b:0"] + inputs["me"], "t": sparse * 2.0},
            )
        }

    model = tf.saved_model.load(served(save_v1(tmp_path / "in", make)))
    sparse = tf.sparse.from_dense([[0.0, 3.0, 0.0]])
    parts = {f"s_{name}": getattr(sparse, name) for name in ("indices", "values", "dense_shape")}
    answer = model.signatures["serving_default"](**{"a/b:0": tf.ones(2), "me": tf.ones(2)}, **parts)
    assert answer["out:0"].numpy().tolist() == [2, 2]
    assert tf.sparse.to_dense(answer["t"]).numpy().tolist() == [[0, 6, 0]]


def test_each_signature_keeps_its_own_stream_of_seeded_draws(tmp_path):
    module = tf.Module()
    module.f = tf.function(lambda x: x + tf.random.uniform([2], seed=1), [tf.TensorSpec([2])])
    tf.saved_model.save(module, tmp_path / "in", {"a": module.f, "b": module.f})
    draws = []
    for folder in (tmp_path / "in", served(tmp_path / "in")):
        model = tf.saved_model.load(folder)
        draws.append([model.signatures[key](tf.zeros(2))["output_0"].numpy() for key in "abab"])
    np.testing.assert_array_equal(*draws)


def test_a_written_reference_variable_keeps_the_older_layout_and_says_so(tmp_path):
    def make():
        x, w = placeholder("x", (None, 64)), v1.get_variable("w", initializer=matrix(64, 64))
        calls = v1.Variable(0, name="calls", use_resource=False).assign_add(1)
        return {"serving_default": ({"x": x}, {"y": x @ w, "calls": calls + 0})}

    original = save_v1(tmp_path / "in", make)
    result = rewrite(original, "serving", output=tmp_path / "out", verify="require")
    assert "TensorFlow 1's layout" in result.report.warnings[0]
    assert "'calls'" in result.report.warnings[0]
    assert stored(tmp_path / "out") == [[], [64, 64]]
    assert_serves_alike(original, tmp_path / "out", x=X)


def test_constants_are_not_copied_into_several_functions_without_bound(tmp_path):
    def make():
        x = placeholder("x", (None, 1024))
        y = x @ matrix(1024, 1024)
        return {f"s{n}": ({"x": x}, {"y": y, "z": y * float(n + 2)}) for n in range(6)}

    original = save_v1(tmp_path / "in", make)
    kept = rewrite(original, "inference(keep_constants=true)")
    assert "copies of shared nodes" in kept.report.warnings[0]
    assert len(kept.model["saved_model.pb"]) < 5 << 20
    assert meta_graph(served(original, "inference", verify="off")).HasField("object_graph_def")


def table_model(folder):
    module = tf.Module()
    entries = tf.lookup.KeyValueTensorInitializer(list(map(str, range(3000))), np.arange(3000) * 2)
    module.table = tf.lookup.StaticHashTable(entries, -1)
    module.f = tf.function(lambda x: module.table.lookup(x), [tf.TensorSpec([1], tf.string)])
    tf.saved_model.save(module, folder, module.f)
    return folder


def test_a_table_is_set_up_when_the_result_is_loaded_into_a_graph_or_converted(tmp_path):
    result = served(table_model(tmp_path / "in"), "inference")
    with tf.Graph().as_default(), v1.Session() as session:
        answer = tf.saved_model.load(result).signatures["serving_default"](tf.constant(["21"]))
        session.run([v1.global_variables_initializer(), v1.tables_initializer()])
        assert session.run(answer)["output_0"].tolist() == [42]
    interpreter = tf.lite.Interpreter(
        model_content=tf.lite.TFLiteConverter.from_saved_model(str(result)).convert()
    )
    assert interpreter.get_signature_runner()(x=np.array([b"21"]))["output_0"].tolist() == [42]


def test_a_signature_with_no_outputs_keeps_its_effects(tmp_path):
    module = tf.Module()
    module.calls = tf.Variable(0.0)
    count = tf.function(lambda: module.calls.assign_add(1.0), [])
    reset = tf.function(lambda to: (module.calls.assign(to), {})[1], [tf.TensorSpec([])])
    tf.saved_model.save(module, tmp_path / "in", {"count": count, "reset": reset})
    once = served(tmp_path / "in")
    rewrite(once, "serving", output=tmp_path / "twice", verify="require")
    for folder in (once, tmp_path / "twice"):
        model = tf.saved_model.load(folder)
        model.signatures["reset"](to=tf.constant(7.0))
        assert model.signatures["count"]()["output_0"] == 8


def test_a_default_in_a_signature_and_an_output_that_writes_are_verified(tmp_path):
    def make():
        x, gain = placeholder("x"), v1.placeholder_with_default(2.0, [], "gain")
        calls = v1.get_variable("calls", initializer=0.0, use_resource=True)
        outputs = {"y": x * gain * calls.assign_add(1.0), "z": x + 1}
        return {"serving_default": ({"x": x, "gain": gain}, outputs)}

    original = save_v1(tmp_path / "in", make)
    assert_serves_alike(original, served(original), x=[1.0, 2.0], gain=3.0)


def test_outputs_in_two_branches_can_still_be_fetched_apart(tmp_path):
    def make():
        x = placeholder("x")
        low, high = tf.raw_ops.Switch(data=x, pred=x[0] > 0)
        return {"serving_default": ({"x": x}, {"p": tf.sin(high, "p"), "q": tf.cos(low)})}

    result = served(save_v1(tmp_path / "in", make), verify="auto")
    with tf.Graph().as_default(), v1.Session() as session:
        v1.saved_model.load(session, ["serve"], str(result))
        np.testing.assert_allclose(session.run("p:0", {"x:0": [1, 2]}), np.sin([1, 2]), 1e-6)


def test_what_an_iterator_gives_can_still_be_fed(tmp_path):
    def make():
        rows = v1.data.make_one_shot_iterator(tf.data.Dataset.from_tensors([1.0, 2.0]).repeat())
        x = placeholder("x")
        return {"serving_default": ({"x": x}, {"y": x * rows.get_next()})}

    assert not is_called(served(save_v1(tmp_path / "in", make)))


def test_a_session_loads_a_function_that_asks_for_a_device_which_it_lacks(tmp_path):
    def on_gpu(x):
        with tf.device("/device:GPU:0"):
            return x @ tf.constant(matrix(64, 64))

    original = save(tmp_path / "in", on_gpu, (None, 64))
    assert_serves_alike(original, served(original), x=X)


def counted_loop(x):
    return v1.while_loop(lambda i, _: i < 2, lambda i, v: (i + 1, tf.tanh(v)), [0, x])[1]


def checked(x):
    with tf.control_dependencies([tf.Assert(x[0, 0] < 1e9, ["too large"])]):
        return x * 2


def checked_branch(x):
    return tf.cond(x[0, 0] > 0, lambda: checked(x), lambda: -x)


@pytest.mark.parametrize("flow", [contextlib.nullcontext, switch_merge_control_flow])
@pytest.mark.parametrize("function", [counted_loop, checked, checked_branch])
def test_a_session_is_left_no_call_that_it_would_optimize_again(tmp_path, function, flow):
    def make():
        x = placeholder("x", (None, 64))
        with flow():
            y = function(x @ v1.get_variable("w", initializer=matrix(64, 64)))
        return {"serving_default": ({"x": x}, {"y": y})}

    original = save_v1(tmp_path / "in", make)
    result, ran = served(original), v1.RunMetadata()
    with tf.Graph().as_default(), v1.Session() as session:
        signature = v1.saved_model.load(session, ["serve"], str(result)).signature_def
        x, y = signature["serving_default"].inputs["x"], signature["serving_default"].outputs["y"]
        session.run(y.name, {x.name: X}, v1.RunOptions(output_partition_graphs=True), ran)
    found = [node.op for part in ran.partition_graphs for node in part.node]
    assert any("MatMul" in op for op in found)
    assert not any("PartitionedCall" in op for op in found)
    assert_serves_alike(original, result, x=X)
