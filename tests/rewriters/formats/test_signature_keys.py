"""Inputs and outputs that are named by a signature's keys."""

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from tests.support.graphs import EQUIVALENT, parse, refused, rewrite, run

X = np.array([[1, -2]], np.float32)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    module, folder = tf.Module(), tmp_path_factory.mktemp("keys")
    module.gain = tf.Variable(3.0)
    spec = tf.TensorSpec([None, 2], name="pixels")
    serve = tf.function(
        lambda x: {"score": x * module.gain, "size": abs(x)}, [spec], autograph=False
    )
    tf.saved_model.save(module, folder, serve)
    return folder


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        ({"outputs": "score"}, ["score"]),
        ({"inputs": "pixels"}, ["score", "size"]),
        ({"inputs": "pixels", "outputs": "size, score"}, ["score", "size"]),
    ],
)
def test_a_saved_model_keeps_the_keys(saved, tmp_path, names, keys):
    rewrite(saved, "inference", output=tmp_path / "out", verify="require", **names)
    loaded = tf.saved_model.load(tmp_path / "out")
    answers = loaded.signatures["serving_default"](pixels=tf.constant(X))
    assert sorted(answers) == keys
    np.testing.assert_array_equal(answers["score"], 3 * X)
    assert graphwright.verify(saved, tmp_path / "out", **names).verdict == EQUIVALENT


def test_a_frozen_graph_has_nodes_for_the_keys(saved, tmp_path):
    names, out = {"inputs": "pixels", "outputs": "score"}, tmp_path / "out.pbtxt"
    report = rewrite(saved, "inference", output=out, verify="require", **names).report
    assert (report.interface.inputs, report.interface.outputs) == (["pixels"], ["score"])
    np.testing.assert_array_equal(run(parse(out.read_text()), "score:0", pixels=X), 3 * X)
    assert graphwright.verify(saved, out, **names).verdict == EQUIVALENT


def test_keys_are_shown_and_suggested(saved, cli):
    assert {"Key", "pixels", "score"} <= set(cli("inspect", saved)[1].split())
    with refused("UNKNOWN_OUTPUT", "Did you mean 'score'"):
        rewrite(saved, "inference", outputs="scor")
