import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.tools import flatbuffer_utils

import graphwright
from graphwright import Check
from tests.support import keras_models
from tests.support.graphs import (
    DIFFERENT,
    EQUIVALENT,
    NOT_VERIFIED,
    build,
    of_x,
    placeholder,
    refused,
    run,
    v1,
    write_checkpoint,
)
from tests.support.lite import converted, under_litert, with_flex_ops
from tests.support.saved_models import in_python, matrix, save

X = matrix(3, 4) * 3


def dense(x, w):
    return tf.nn.relu(x @ w + 0.25)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save(tmp_path_factory.mktemp("lite") / "dense", dense, w=matrix(4, 512))


def assert_answers(path, expected, **inputs):
    answers = under_litert(path, **inputs)
    assert answers.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(answers[name], value, rtol=1e-4, atol=1e-5)


def test_keys_and_unknown_sizes_are_kept_and_the_bytes_repeat(tmp_path, client):
    module = tf.Module()
    module.w = tf.Variable(matrix(4, 4))
    spec = tf.TensorSpec([None, 4])
    both = tf.function(lambda b, a: {"sum": a @ module.w + b, "best": tf.argmax(a - b, 1)})
    one = tf.function(lambda x: {"y": tf.tanh(x @ module.w)})
    signatures = {"serving_default": both.get_concrete_function(spec, spec)}
    tf.saved_model.save(
        module, tmp_path / "m", signatures | {"one": one.get_concrete_function(spec)}
    )
    path = tmp_path / "é x.TFLITE"
    report = graphwright.rewrite(tmp_path / "m", output=path).report
    assert report.verification.verdict == EQUIVALENT
    assert [runtime.name for runtime in report.verification.runtimes] == ["LiteRT"]
    assert report.diff.after.bytes == path.stat().st_size and "freeze" in report.pipeline
    for rows in (1, 3):
        inputs = {"a": X[:rows], "b": X[:rows] ** 2}
        assert_answers(path, in_python(tmp_path / "m", **inputs), **inputs)
    assert_answers(path, in_python(tmp_path / "m", "one", x=X), key="one", x=X)
    inspection = client.inspect(path)
    assert inspection.signatures == ["one", "serving_default"]
    assert {(i.key, i.shape) for i in inspection.inputs} == {("a", "[?,4]"), ("b", "[?,4]")}
    again = client.rewrite(tmp_path / "m", output=tmp_path / "again.tflite", verify="off")
    assert again.model == path.read_bytes()


def test_a_graph_gets_a_signature_of_its_names(tmp_path):
    before = of_x(lambda x: dense(x, matrix(4, 4)))
    report = graphwright.rewrite(before, "", output=tmp_path / "g.tflite").report
    assert report.verification.verdict == EQUIVALENT
    assert_answers(tmp_path / "g.tflite", {"y": run(before, "y:0", x=X)}, x=X)


def test_what_only_tensorflow_runs_is_left_out(saved, tmp_path):
    report = graphwright.rewrite(saved, "serving", output=tmp_path / "m.tflite").report
    assert "fuse_kernels" not in report.pipeline and "fuse_kernels" in report.warnings[0]
    assert_answers(tmp_path / "m.tflite", in_python(saved, x=X), x=X)


def test_a_vocabulary_goes_into_the_file(tmp_path):
    (tmp_path / "words.txt").write_text("one\ntwo\nthree\n")
    module = tf.Module()
    source = tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1)
    module.table = tf.lookup.StaticHashTable(source, -1)
    serve = tf.function(lambda x: {"y": module.table[x]})
    tf.saved_model.save(
        module, tmp_path / "m", serve.get_concrete_function(tf.TensorSpec([None], tf.string))
    )
    report = graphwright.rewrite(tmp_path / "m", output=tmp_path / "m.tflite").report
    assert report.verification.verdict == EQUIVALENT
    assert_answers(tmp_path / "m.tflite", {"y": [2, -1, 0]}, x=[b"three", b"six", b"one"])


def test_an_op_that_does_not_convert_is_named_with_its_node(cli, tmp_path):
    (tmp_path / "g.pb").write_bytes(
        of_x(lambda x: tf.math.erfinv(x, name="odd")).SerializeToString()
    )
    status, printed = cli("rewrite", tmp_path / "g.pb", "-o", tmp_path / "g.tflite")
    assert status == 2 and "cannot convert Erfinv (at 'odd/Erfinv')" in printed
    assert not (tmp_path / "g.tflite").exists()


def test_a_model_off_the_allowlist_is_not_converted(tmp_path):
    (tmp_path / "size").write_text("4")

    def model(x):
        size = tf.strings.to_number(tf.io.read_file(str(tmp_path / "size"), name="read"), tf.int32)
        return tf.reshape(x, [-1, size])

    with refused("FORBIDDEN_OP", "'read@.*ReadFile"):
        graphwright.rewrite(of_x(model), output=tmp_path / "g.tflite")


def test_a_fault_of_the_converter_withholds_the_file(tmp_path):
    # It takes an input of unknown rank for a scalar, and so drops the broadcast.
    saved = save(tmp_path / "m", lambda x: x * tf.ones([2, 3]), shape=None)
    with pytest.raises(graphwright.ModelsDifferError, match="TFLite's converter changed"):
        graphwright.rewrite(saved, "", output=tmp_path / "m.tflite")
    assert not (tmp_path / "m.tflite").exists()


def test_a_users_own_file_is_checked(saved, tmp_path, cli):
    (tmp_path / "own").write_bytes(converted(saved))
    status, printed = cli("verify", saved, tmp_path / "own")
    assert status == 0 and "With LiteRT: agreed" in printed
    other = save(tmp_path / "other", dense, w=matrix(4, 512) * 1.001)
    assert graphwright.verify(other, tmp_path / "own").verdict == DIFFERENT
    for arguments in (
        ("verify", tmp_path / "own", saved),
        ("rewrite", tmp_path / "own", "-o", tmp_path / "o"),
    ):
        status, printed = cli(*arguments)
        assert status == 2 and "it was converted" in printed


def test_quantized_weights_differ_unless_that_is_allowed(saved):
    small = converted(saved, optimizations=[tf.lite.Optimize.DEFAULT])
    verdict = graphwright.verify(saved, small)
    assert (verdict.verdict, verdict.difference.runtime) == (DIFFERENT, "LiteRT")
    assert "quantized" in verdict.reason
    assert graphwright.verify(saved, small, check=Check(atol=1e4, rtol=1)).verdict == EQUIVALENT


def test_a_file_with_a_fixed_batch_differs_unless_one_shape_is_meant(saved, tmp_path):
    fixed = converted(save(tmp_path / "fixed", dense, shape=(1, 4), w=matrix(4, 512)))
    assert "takes only the shape [1,4]" in graphwright.verify(saved, fixed).reason
    assert graphwright.verify(saved, fixed, check=Check(shapes={"x": [1, 4]})).verdict == EQUIVALENT


def test_a_lost_signature_counts_unless_another_gives_its_answers(tmp_path):
    def with_signatures(name, **factors):
        functions = {k: tf.function(lambda x, f=f: {"y": x * f}) for k, f in factors.items()}
        traces = {k: f.get_concrete_function(tf.TensorSpec([2])) for k, f in functions.items()}
        tf.saved_model.save(tf.Module(), tmp_path / name, traces)
        return tmp_path / name

    content = converted(with_signatures("one", a=2.0))
    verdict = graphwright.verify(with_signatures("same", a=2.0, b=2.0), content)
    assert verdict.verdict == EQUIVALENT and "no signature 'b'" in verdict.notes[0]
    assert graphwright.verify(with_signatures("other", a=2.0, b=3.0), content).verdict == DIFFERENT


def test_an_input_that_keras_has_renamed_is_matched(tmp_path):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    model.save(tmp_path / "m.keras")
    content = tf.lite.TFLiteConverter.from_keras_model(model).convert()
    assert graphwright.verify(tmp_path / "m.keras", content).verdict == EQUIVALENT


def test_a_file_with_no_signature_is_matched_by_names():
    def make():
        tf.identity(placeholder("a", (1, 4)) - 2 * placeholder("b", (1, 4)), name="y")

    before = build(make)
    with tf.Graph().as_default() as graph, v1.Session() as session:
        tf.import_graph_def(before, name="")
        a, b, y = map(graph.get_tensor_by_name, ("a:0", "b:0", "y:0"))
        content = v1.lite.TFLiteConverter.from_session(session, [b, a], [y]).convert()
    assert not Interpreter(model_content=content).get_signature_list()
    assert graphwright.verify(before, content).verdict == EQUIVALENT


def test_a_near_tie_is_excused_and_a_wrong_choice_is_not(tmp_path):
    # The columns differ in the last bits alone, so rounding decides which is the largest.
    rng = np.random.default_rng(0)
    tied, twin = (
        save(tmp_path / name, lambda x, w: tf.argmax(x @ w, 1), (8, 64), w=np.float32(w))
        for name in ("tied", "twin")
        for w in [matrix(64, 1) * (1 + 2.0**-23 * rng.integers(-1, 2, (64, 8)))]
    )
    verdict = graphwright.verify(tied, converted(twin))
    assert verdict.verdict == EQUIVALENT and verdict.near_ties
    largest, least = (
        save(tmp_path / pick.__name__, lambda x, w, pick=pick: pick(x @ w, 1), w=matrix(4, 8))
        for pick in (tf.argmax, tf.argmin)
    )
    assert graphwright.verify(largest, converted(least)).verdict == DIFFERENT


def test_flex_ops_are_never_run(tmp_path):
    saved = save(tmp_path / "m", lambda x: tf.math.cumprod(x))
    content = with_flex_ops(saved)
    verdict = graphwright.verify(saved, content)
    assert verdict.verdict == NOT_VERIFIED and "'FlexCumprod'" in verdict.reason
    with refused("FORBIDDEN_OP", "'FlexCumprod'"):
        graphwright.profile(content)


def test_weights_in_other_files_are_never_read(saved):
    model = flatbuffer_utils.convert_bytearray_to_object(converted(saved))
    model.externalBufferGroups = [schema.ExternalBufferGroupT()]
    verdict = graphwright.verify(saved, bytes(flatbuffer_utils.convert_object_to_bytearray(model)))
    assert verdict.verdict == NOT_VERIFIED and "other files" in verdict.reason


def test_a_damaged_file_gets_a_verdict_or_a_clear_error(saved):
    content, rng = converted(saved), np.random.default_rng(0)
    with refused("MALFORMED_MODEL", "cut short or damaged"):
        graphwright.verify(saved, content[:200])
    for _ in range(8):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[np.r_[rng.integers(8, 300, 3), -rng.integers(1, 600, 6)]] = 255
        try:
            assert graphwright.verify(saved, damaged.tobytes()).reason
        except graphwright.InvalidInputError as error:
            assert error.reason == "MALFORMED_MODEL"


def gru():
    inputs = keras.Input((12, 8), batch_size=16)
    return keras.Model(inputs, keras.layers.GRU(8)(inputs))


def padded():
    inputs = keras.Input((9, 9, 3))
    return keras.Model(inputs, keras.layers.Conv2D(4, 3, 2)(keras.layers.ZeroPadding2D(3)(inputs)))


@pytest.mark.parametrize("make", [keras_models.transformer, keras_models.ranking, gru, padded])
def test_a_keras_export_converts_with_both_its_signatures(make, tmp_path):
    model = keras_models.calibrated(make)
    spec = tf.TensorSpec(model.input_shape, name="x")
    model.export(tmp_path / "m", verbose=False, input_signature=[spec])
    graphwright.rewrite(tmp_path / "m", output=tmp_path / "m.tflite", verify="require")
    x = np.random.default_rng(0).normal(size=(16, *model.input_shape[1:])).astype(np.float32)
    for key in ("serve", "serving_default"):
        assert_answers(tmp_path / "m.tflite", {"output_0": model(x).numpy()}, key=key, x=x)


def test_a_graph_converts_with_the_checkpoint_that_is_given_beside_it(tmp_path):
    graph_def = of_x(lambda x: x @ v1.Variable(tf.zeros([4, 2]), name="w"))
    write_checkpoint(tmp_path / "values", {"w": matrix(4, 2)})
    path = tmp_path / "model.tflite"
    graphwright.rewrite(graph_def, outputs="y", checkpoint=tmp_path / "values", output=path)
    assert_answers(path, {"y": X @ matrix(4, 2)}, x=X)
