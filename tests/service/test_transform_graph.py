import logging
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright import TransformGraph
from tests.support import corpus
from tests.support.graphs import (
    APPROXIMATE,
    EQUIVALENT,
    assert_close_answers,
    build,
    nodes,
    normal,
    of_x,
    ops,
    parse,
    placeholder,
    refused,
    session_for,
    v1,
    weights,
)
from tests.support.saved_models import assert_serves_alike, meta_graph, save

STRIP = 'strip_unused_nodes(type=float, shape="1,299,299,3")'
FOLD = ["fold_constants(ignore_errors=true)", "fold_batch_norms", "fold_old_batch_norms"]
TIDY = "remove_nodes(op=Identity, op=CheckNumerics)"
RECIPES = {
    "first": [STRIP, TIDY, "fold_old_batch_norms"],
    "deployment": [STRIP, TIDY, *FOLD],
    "missing kernels": [STRIP, *FOLD],
    "rounding": [STRIP, *FOLD, "round_weights(num_steps=256)"],
    "eight-bit weights": [STRIP, *FOLD, "quantize_weights"],
    "names": ["obfuscate_names"],
    "logging": ['insert_logging(op=RequantizationRange, show_name=true, message="min_max:")\\\n'],
}


def normalized(x, w, gain):
    x = tf.nn.conv2d(tf.debugging.check_numerics(x, ""), tf.identity(w, name="read"), 1, "SAME")
    return v1.nn.fused_batch_norm(x, gain, gain, gain, gain * gain, is_training=False)[0]


def small_model():
    return of_x(lambda x: normalized(x, weights(3, 3, 2, 4), weights(4)), (None, 5, 5, 2))


@pytest.mark.parametrize(
    ("name", "flags", "is_text"),
    [
        ("out", [], False),
        ("out.pb", ["--output_as_text"], True),
        ("out.pb", ["--output_as_text=true"], True),
        ("out.pbtxt", ["--output_as_text=false"], False),
    ],
)
def test_the_command_takes_the_tools_flags(tmp_path, cli, name, flags, is_text):
    (tmp_path / "in.pbtxt").write_text(str(before := small_model()))
    status, printed = cli(
        "transform_graph",
        *flags,
        *(f"--in_graph={tmp_path}/in.pbtxt", f"--out_graph={tmp_path}/{name}"),
        *(
            "--inputs=x:0",
            "--outputs=y:0",
            "--transforms=\n" + "\r\n  ".join(RECIPES["deployment"]),
        ),
    )
    assert (status, "Verdict: equivalent" in printed, "Diff: " in printed) == (0, True, True)
    content = (tmp_path / name).read_bytes()
    after = parse(content) if is_text else v1.GraphDef.FromString(content)
    assert ops(after) == {"Conv2D": 1, "BiasAdd": 1}
    assert_close_answers(before, after, x=normal(2, 5, 5, 2))


def test_a_tilde_is_the_home_folder(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "in.pb").write_bytes(small_model().SerializeToString())
    flags = ["--in_graph=~/in.pb", "--out_graph=~/out.pb", "--transforms=remove_device"]
    assert (cli("transform_graph", *flags)[0], (tmp_path / "out.pb").exists()) == (0, True)


def test_the_function_gives_a_graph_def_and_hands_over_the_report(server, caplog):
    before, reports = small_model(), []
    after = TransformGraph(before, ["x"], ["y"], FOLD, server=server, on_report=reports.append)
    assert isinstance(after, v1.GraphDef) and "FusedBatchNormV3" not in ops(after)
    assert (reports[0].verification.verdict, before) == (EQUIVALENT, small_model())
    with caplog.at_level(logging.WARNING):
        TransformGraph(before, ["x"], ["y"], ["round_weights"])
    assert "The result is approximate" in caplog.text


def test_fold_constants_does_all_that_the_tools_did():
    def make():
        tf.exp(x := placeholder(), name="unused")
        tf.add(x * tf.identity(tf.constant([1.0, 2.0])), tf.sqrt(tf.abs([4.0, 9.0])), name="y")

    with tf.Graph().as_default() as graph:
        make()
    before = graph.as_graph_def(add_shapes=True)
    after = TransformGraph(before, "x", "y", "fold_constants")
    assert sorted(node.op for node in after.node) == [
        "AddV2",
        "Const",
        "Const",
        "Mul",
        "Placeholder",
    ]
    assert b"_output_shapes" not in after.SerializeToString()
    recipe = "fold_constants(clear_output_shapes=false, exclude_op=Sqrt)"
    found = nodes(TransformGraph(before, "x", "y", recipe))
    assert ("_output_shapes" in found["y"].attr, found["Sqrt"].op, found["Abs"].op) == (
        True,
        "Sqrt",
        "Const",
    )


@pytest.mark.parametrize(
    ("body", "limit", "left"),
    [
        (lambda: tf.range(10 << 18, dtype=tf.float32), "", {}),
        (lambda: tf.range((10 << 18) + 1, dtype=tf.float32), "", {"Range": 1}),
        (lambda: tf.transpose(weights(8, 8)), "max_constant_size_in_bytes=256", {}),
        (lambda: tf.transpose(weights(8, 8)), "max_constant_size_in_bytes=255", {"Transpose": 1}),
        (lambda: tf.reduce_sum(-tf.abs(weights(8, 8))), "max_constant_size_in_bytes=4", {}),
        (
            lambda: -tf.tile(tf.abs(weights(2)), [9]),
            "max_constant_size_in_bytes=8",
            {"Neg": 1, "Tile": 1},
        ),
    ],
)
def test_a_recipe_limits_the_size_of_a_folded_constant(body, limit, left):
    before, reports = of_x(lambda x: x * body(), ()), []
    recipe = [f"repeat(fold_constants({limit}))"]
    after = TransformGraph(before, "x", "y", recipe, verify="off", on_report=reports.append)
    assert (ops(after), list(reports[0].warnings)) == ({"Mul": 1, **left}, [])
    assert_close_answers(before, after, x=np.float32(2))
    assert graphwright.rewrite(before, reports[0].pipeline, verify="off").model == after


@pytest.mark.parametrize("rows", [64, 90_000])
def test_a_recipe_quantizes_to_the_form_that_old_runtimes_read(rows):
    table = normal(rows, 32) * np.geomspace(0.01, 1, 32, dtype=np.float32)
    before = of_x(lambda x: tf.gather(table, x), (None,), tf.int32)
    after = TransformGraph(before, "x", "y", ["quantize_weights"], verify="off")
    [widening] = (node for node in after.node if node.op == "Dequantize")
    assert (set(widening.attr), widening.attr["mode"].s) == ({"T", "mode"}, b"MIN_FIRST")
    with session_for(after) as session:
        found, *ends = session.run([f"{name}:0" for name in (widening.name, *widening.input[1:])])
    assert [end.shape for end in ends] == [(), ()]
    np.testing.assert_allclose(found, table, atol=np.ptp(table) / 500)


@pytest.mark.parametrize("message", [r"it's \"x\", (y)", r"ends in \\"])
def test_an_escaped_quote_does_not_end_a_value(message):
    recipe, reports = [f'insert_logging(message="{message}", op=Tanh)'], []
    after = TransformGraph(of_x(tf.tanh), "x", "y", recipe, verify="off", on_report=reports.append)
    [printing] = (node for node in after.node if node.op == "Print")
    assert message in printing.attr["message"].s.decode()
    assert graphwright.rewrite(of_x(tf.tanh), reports[0].pipeline, verify="off").model == after


def test_the_other_names_of_our_passes():
    def make():
        with tf.device("/gpu:0"):
            tf.add(tf.sin(x := placeholder("x", (2, 2))), tf.matmul(tf.sin(x), x), name="y")

    before = build(make)
    nodes(before)["MatMul"].attr.pop("grad_a")
    after = TransformGraph(
        before, "x", "y", "merge_duplicate_nodes remove_device add_default_attributes"
    )
    assert (ops(after)["Sin"], {node.device for node in after.node}) == (1, {""})
    assert "grad_a" in nodes(after)["MatMul"].attr


@pytest.mark.parametrize("name", ["quantize_nodes(input_min=0)", "freeze_requantization_ranges"])
def test_eight_bit_calculations_point_to_tflite(name):
    with refused("INVALID_PIPELINE", "model.tflite.*'tflite quantize_activations'.*samples="):
        TransformGraph(small_model(), "x", "y", ["quantize_weights", name])


@pytest.mark.parametrize(
    "failing",
    [
        "quantize_nodes(ignore_errors=true)",
        "rename_op(ignore_errors=true)",
        "round_weights(num_steps=many, ignore_errors=true)",
        'pin_inputs(shape="x=1,5,5,2", nothing=1, ignore_errors=true)',
    ],
)
def test_ignore_errors_skips_a_transform_whole(failing):
    reports = []
    after = TransformGraph(small_model(), "x", "y", [failing, *FOLD], on_report=reports.append)
    assert f"{failing.partition('(')[0]} was skipped" in reports[0].warnings[0]
    assert nodes(after)["x"].attr["shape"].shape.dim[0].size == -1
    assert "FusedBatchNormV3" not in ops(after)
    with pytest.raises(graphwright.InvalidInputError):
        TransformGraph(small_model(), "x", "y", failing.replace("=true", "=false"))


def test_ignore_errors_does_not_excuse_a_misspelt_name():
    with refused("UNKNOWN_PASS", "Did you mean 'fold_batch_norms'"):
        TransformGraph(small_model(), "x", "y", "fold_batch_norm(ignore_errors=true)")


def test_a_recipe_is_guarded_from_tensorflows_wrong_fusions_and_still_sorted():
    before = of_x(lambda x: tf.maximum(x, x * tf.sqrt(4.0)))
    after = TransformGraph(before, "x", "y", "fold_constants sort_by_execution_order")
    names = [node.name for node in after.node]
    assert names.index("Maximum/guard") < names.index("Maximum")


@pytest.mark.parametrize("output", ["out", "out.pb"])
def test_a_saved_model_is_frozen_for_a_recipe(tmp_path, cli, output):
    variables = {"w": normal(3, 3, 2, 4), "gain": normal(4)}
    original = save(tmp_path / "in", normalized, (None, 5, 5, 2), **variables)
    recipe = " ".join([*RECIPES["deployment"], "remove_attribute(attribute_name=dilations)"])
    flags = ["--in_graph", original, "--out_graph", tmp_path / output, "--transforms", recipe]
    status, printed = cli("transform_graph", *flags, "--verify", "require")
    assert status == 0, printed
    if output == "out":
        after = meta_graph(tmp_path / output).graph_def
        assert_serves_alike(original, tmp_path / output, x=normal(2, 5, 5, 2))
    else:
        after = v1.GraphDef.FromString((tmp_path / output).read_bytes())
    assert not {"FusedBatchNormV3", "CheckNumerics"} & ops(after).keys()
    assert b"dilations" not in after.SerializeToString()


SOUND = tf.audio.encode_wav(normal(16_000, 1) / 8, 16_000).numpy()
PUBLIC = {
    "ARM-software__ML-KWS-for-MCU/DS_CNN_S.pb": {"wav_data": SOUND},
    "ARM-software__ML-KWS-for-MCU/LSTM_S.pb": {"wav_data": SOUND},
    "ARM-software__ML-KWS-for-MCU/Basic_LSTM_S.pb": {"wav_data": SOUND},
    "ARM-software__ML-KWS-for-MCU/DNN_S.pb": {"wav_data": SOUND},
    "onnx__tensorflow-onnx/ae0.pb": {"X": normal(2, 784)},
    "onnx__tensorflow-onnx/fc-layers.pb": {"X": normal(2, 784)},
    "onnx__tensorflow-onnx/gru.pb": {"X": normal(2, 784), "keep_prob": 1.0},
    "onnx__tensorflow-onnx/lstm.pb": {"X": normal(2, 784), "keep_prob": 1.0},
    "blaueck__tf-mtcnn/mtcnn.pb": {
        "input": abs(normal(64, 64, 3)) * 64,
        "min_size": 20.0,
        "thresholds": [0.0, 0.0, 0.0],
        "factor": 0.7,
    },
    "dotnet__machinelearning-testdata/cifar_frozen.pb": {"Input": normal(2, 32, 32, 3)},
    "uTensor__utensor_cgen/simple_mnist.pb": {"x": normal(10, 784)},
    "uTensor__utensor_cgen/quant_mnist.pb": {"x": normal(2, 784)},
    "uTensor__utensor_cgen/test_cnn.pb": {"img_batch": normal(8, 32, 32, 3), "keep_prob": 1.0},
    "sonos__tract/hey_snips_3.pb": {"inputs": normal(200, 40)},
    "Saafke__FSRCNN_Tensorflow/FSRCNN-small_x2.pb": {"IteratorGetNext": normal(1, 8, 8, 1)},
}
QUICK = ("DS_CNN_S.pb", "LSTM_S.pb")


@corpus.needs_corpus
@pytest.mark.parametrize(
    "path",
    [pytest.param(p, marks=[] if Path(p).name in QUICK else pytest.mark.very_slow) for p in PUBLIC],
)
def test_each_recipe_of_the_tools_manual_runs_on_a_public_graph(path):
    before = v1.GraphDef.FromString((corpus.ROOT / path).read_bytes())
    read = {name.lstrip("^").partition(":")[0] for node in before.node for name in node.input}
    outputs = [node.name for node in before.node if node.name not in read]
    for node in before.node:
        if node.op == "RandomUniform":  # Dropout's draws are among one graph's outputs.
            node.attr["seed"].i = 1

    def answers(graph_def):
        with session_for(graph_def) as session:
            feeds = {f"{name}:0": value for name, value in PUBLIC[path].items()}
            return session.run([f"{name}:0" for name in outputs], feeds)

    expected = answers(before)
    for name, recipe in RECIPES.items():
        reports = []
        after = TransformGraph(
            before, list(PUBLIC[path]), outputs, recipe, verify="require", on_report=reports.append
        )
        is_lossy = reports[0].verification.verdict == APPROXIMATE
        assert name in ("rounding", "eight-bit weights") or not is_lossy
        for old, new in zip(expected, answers(after), strict=True):
            if not is_lossy:
                np.testing.assert_allclose(
                    new, old, rtol=1e-3, atol=1e-4 * abs(old).max(), err_msg=name
                )
            elif "mtcnn" not in path:  # Its boxes come in another order.
                assert np.median(abs(np.float64(new) - old)) <= 0.05 * abs(old).max(), name
