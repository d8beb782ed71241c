import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tests.support.control_flow import PLACES
from tests.support.graphs import declined, ops, placeholder, rewrite, v1
from tests.support.saved_models import save_v1

X = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)


def served(tmp_path, other):
    """The ops of a model whose second signature is `other`, once all its answers are checked."""
    module = tf.Module()
    module.w, module.v = (tf.Variable(X.T @ X / n) for n in (9, 7))

    def signature(body, name):
        spec = tf.TensorSpec([None, 4], name=name)
        return tf.function(lambda x: {f"of_{name}": body(module, x)}, [spec], autograph=False)

    signatures = {"serving_default": signature(usual, "x"), "other": signature(other, "z")}
    tf.saved_model.save(module, tmp_path / "in", signatures)
    rewrite(tmp_path / "in", "inference", output=tmp_path / "out", verify="require")
    loaded = tf.saved_model.load(tmp_path / "out")
    with tf.Graph().as_default(), v1.Session() as session:
        found = v1.saved_model.load(session, ["serve"], str(tmp_path / "out")).signature_def
        by_session = {
            key: session.run(found[key].outputs[f"of_{n}"].name, {found[key].inputs[n].name: X})
            for key, n in (("serving_default", "x"), ("other", "z"))
        }
    for key, name, body in (("serving_default", "x", usual), ("other", "z", other)):
        answer = loaded.signatures[key](**{name: tf.constant(X)})[f"of_{name}"]
        np.testing.assert_allclose([answer, by_session[key]], [body(module, X)] * 2, atol=1e-5)
    content = (tmp_path / "out/saved_model.pb").read_bytes()
    return ops(SavedModel.FromString(content).meta_graphs[0].graph_def)


def usual(module, x):
    return tf.tanh(x @ module.w)


def test_two_traces_of_one_function_share_their_nodes(tmp_path):
    found = served(tmp_path, usual)
    assert (found["MatMul"], found["Tanh"]) == (1, 1)


@pytest.mark.parametrize(
    "other",
    [
        lambda module, x: tf.tanh(x @ module.v),
        lambda module, x: tf.tanh(tf.matmul(x, module.w, transpose_b=True)),
        lambda module, x: tf.sin(x @ module.w),
    ],
    ids=["weights", "attribute", "op"],
)
@pytest.mark.may_not_fire
def test_signatures_that_differ_keep_their_own(tmp_path, other):
    assert served(tmp_path, other)["MatMul"] == 2


@pytest.mark.parametrize("output", ["out", "out.pb"])
@pytest.mark.parametrize("count", [2, 3])
def test_one_run_of_a_session_takes_all_of_them(tmp_path, output, count):
    keys = ["serving_default", "second", "third"][:count]
    with tf.Graph().as_default(), v1.Session() as session:
        w, signatures = v1.Variable(X.T @ X / 9), {}
        for key in keys:
            x = placeholder(f"x_{key}", (None, 4))
            y = tf.tanh(x @ w, name=f"y_{key}")
            signatures[key] = v1.saved_model.predict_signature_def({x.op.name: x}, {y.op.name: y})
        session.run(w.initializer)
        builder = v1.saved_model.Builder(str(tmp_path / "in"))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()
    rewrite(tmp_path / "in", "serving", signatures=keys, output=tmp_path / output, verify="require")
    with tf.Graph().as_default(), v1.Session() as session:
        if output == "out":
            v1.saved_model.load(session, ["serve"], str(tmp_path / output))
        else:
            tf.import_graph_def(v1.GraphDef.FromString((tmp_path / output).read_bytes()), name="")
        feeds = {f"x_{key}:0": X - number for number, key in enumerate(keys)}
        answers = session.run([f"y_{key}:0" for key in keys], feeds)
    expected = [np.tanh(x @ X.T @ X / 9) for x in feeds.values()]
    np.testing.assert_allclose(answers, expected, atol=1e-5)


def test_a_switch_merge_loop_is_given_as_the_reason(tmp_path):
    def signatures():
        x = placeholder()
        return dict.fromkeys("ab", ({"x": x}, {"y": PLACES["Switch loop"](tf.sin)(x)}))

    result = rewrite(save_v1(tmp_path / "in", signatures), "share_signatures")
    [reason] = declined(result).values()
    assert "Switch/Merge loops" in reason
