"""SavedModels that are cut at inner tensors, and the check that any result can be served."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import graphwright
from graphwright import Check
from tests.support import c_loader
from tests.support.graphs import EQUIVALENT, placeholder, refused, rewrite, v1
from tests.support.lite import under_litert
from tests.support.saved_models import in_python, in_session, matrix, meta_graph, save, save_v1
from tests.support.warm_up import FILE, predict, requests_in, with_file

H, S, B = matrix(2, 4), matrix(2, 3), matrix(4, 3)
Y = np.maximum(H[:, [2, 3, 0, 1]] @ B, 0) + S


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    def make():
        x, s = placeholder("x", (None, 4)), placeholder("s", (None, 3))
        ids, keep = (
            placeholder("ids", (None,), tf.int64),
            v1.placeholder_with_default(1.0, (), "keep"),
        )
        hidden = tf.tanh(x @ v1.get_variable("a", initializer=matrix(4, 4)), name="hidden")
        left, right = tf.split(hidden, 2, 1, name="halves")
        product = tf.concat([right, left], 1) @ v1.get_variable("b", initializer=B)
        y = tf.add(tf.nn.relu(product * keep, name="active"), s, name="y")
        keys = tf.identity(np.int64([0, 1]), name="keys")
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, [5, 6]), 0)
        return {
            "serving_default": ({"features": x, "s": s}, {"y": y}),
            "embed": ({"features": x}, {"e": hidden * 2}),
            "look_up": ({"ids": ids}, {"found": table.lookup(ids)}),
        }

    return save_v1(tmp_path_factory.mktemp("cut") / "model", make)


def assert_serves(folder, key, expected, **inputs):
    """Under each loader, given just these inputs."""
    assert meta_graph(folder).signature_def[key].inputs.keys() == inputs.keys()
    tensors = {name: tf.make_tensor_proto(value) for name, value in inputs.items()}
    for answer in (
        in_python(folder, key, **inputs),
        in_session(folder, key, **inputs),
        c_loader.Loaded(folder).run(key, tensors),
    ):
        [value] = answer.values()
        np.testing.assert_allclose(value, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("pipeline", ["serving", "prune"])
def test_each_signature_that_computed_the_tensor_takes_it(model, tmp_path, pipeline):
    out = tmp_path / "out"
    rewrite(model, pipeline, inputs="hidden", output=out, verify="require")
    assert_serves(out, "serving_default", Y, hidden=H, s=S)
    assert_serves(out, "embed", 2 * H, hidden=H)
    assert_serves(out, "look_up", [6], ids=np.int64([1]))
    assert graphwright.verify(model, out, inputs="hidden").verdict == EQUIVALENT


@pytest.mark.parametrize(
    ("pipeline", "names", "inputs", "expected"),
    [
        (
            "inference",
            ("halves:0,halves:1", ""),
            {"halves": H[:, :2], "halves_1": H[:, 2:], "s": S},
            Y,
        ),
        ("inference", ("hidden", "y"), {"hidden": H, "s": S}, Y),
        ("strip_unused_nodes", ("hidden,keep", ""), {"hidden": H, "s": S, "keep": 0.0}, S),
    ],
)
def test_other_cuts_serve_too(model, tmp_path, pipeline, names, inputs, expected):
    rewrite(model, pipeline, inputs=names[0], outputs=names[1], output=tmp_path / "out")
    assert_serves(tmp_path / "out", "serving_default", expected, **inputs)


def test_an_inner_output_takes_the_inputs_that_callers_know(model, tmp_path):
    rewrite(model, "inference", outputs="active", output=tmp_path / "out", verify="require")
    expected = in_python(model, features=H, s=0 * S)["y"]
    assert_serves(tmp_path / "out", "serving_default", expected, features=H)


def test_a_pipeline_that_cuts_nothing_keeps_the_signatures(model, tmp_path):
    rewrite(model, "training", inputs="hidden", output=tmp_path / "out")
    assert meta_graph(tmp_path / "out").signature_def == meta_graph(model).signature_def


def test_a_cut_model_converts(tmp_path):
    def make():
        x = placeholder("x", (None, 4))
        return {"serving_default": ({"x": x}, {"y": tf.tanh(x, name="hidden") @ B})}

    out = tmp_path / "m.tflite"
    rewrite(save_v1(tmp_path / "in", make), "tflite", inputs="hidden", output=out, verify="require")
    np.testing.assert_allclose(under_litert(out, hidden=H)["y"], H @ B, rtol=1e-5, atol=1e-6)


def test_timing_starts_at_the_cut_too(model, tmp_path):
    rewrite(model, "inference", inputs="hidden", output=tmp_path / "out")
    profile = graphwright.profile(model, tmp_path / "out", inputs="hidden", seconds=20)
    assert "hidden" in profile.inputs[0] and "features" not in profile.inputs[0]
    assert not any("Tanh" in cost.op for cost in profile.models[0].ops)


def test_warm_up_requests_are_for_the_cut_model(model, tmp_path):
    model = with_file(shutil.copytree(model, tmp_path / "in"), predict("embed", features=H))
    assert FILE not in rewrite(model, "prune", inputs="hidden").model
    check, out = Check(samples=[{"hidden": H, "s": S}]), tmp_path / "out"
    rewrite(model, "prune", inputs="hidden", check=check, warm_up=True, output=out)
    [request] = requests_in(out)
    np.testing.assert_allclose(c_loader.Loaded(out).run(*request)["y"], Y, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("pipeline", "names", "words"),
    [
        ("inference", {"inputs": "y"}, "also an output"),
        ("inference", {"inputs": "a"}, "is a resource"),
        ("prune", {"inputs": "halves:1"}, "Name all its outputs"),
        ("inference", {"inputs": "keys"}, "its init op needs 'keys'"),
        ("inference", {"outputs": "x"}, "both feeds and fetches 'x'"),
        ("inference", {"outputs": "a"}, "the handle of a variable"),
    ],
)
def test_what_could_not_be_served_is_refused_with_no_check(model, tmp_path, pipeline, names, words):
    with refused("INVALID_OPTION", words):
        rewrite(model, pipeline, output=tmp_path / "out", verify="off", **names)
    assert not (tmp_path / "out").exists()


def test_a_variable_that_the_saver_needs_stays_and_can_be_fed(tmp_path):
    def make():
        x, w = placeholder("x", (None, 4)), v1.get_variable("w", initializer=B, use_resource=False)
        return {"serving_default": ({"x": x}, {"y": x @ w})}

    rewrite(save_v1(tmp_path / "in", make), "prune", inputs="w", output=tmp_path / "out")
    serve = tf.saved_model.load(tmp_path / "out").signatures["serving_default"]
    np.testing.assert_array_equal(serve(x=tf.ones((1, 4)), w=tf.ones(B.shape))["y"], [[4] * 3])


def test_a_model_of_tensorflow_2_is_cut_only_as_it_is_frozen(tmp_path):
    saved = save(tmp_path / "in", lambda x, w: x @ w, w=B)
    graph = (meta := meta_graph(saved)).graph_def
    [result] = meta.signature_def["serving_default"].outputs.values()
    graph.node.add(name="negated", op="Neg", input=[result.name], attr={"T": {"type": 1}})
    inner, result.name = result.name, "negated:0"
    content = SavedModel(saved_model_schema_version=1, meta_graphs=[meta]).SerializeToString()
    (saved / "saved_model.pb").write_bytes(content)
    with refused("INVALID_OPTION", "Add `freeze`"):
        rewrite(saved, "prune", inputs=inner)
    rewrite(saved, "inference", inputs=inner, output=tmp_path / "out")
    assert_serves(tmp_path / "out", "serving_default", -S, **{inner.removesuffix(":0"): S})
