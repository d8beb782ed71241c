import json

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import graphwright
from graphwright import Check
from graphwright_protos.v1.report_pb2 import RuntimeResult
from tests.support import keras_models
from tests.support.graphs import (
    APPROXIMATE,
    DIFFERENT,
    EQUIVALENT,
    checked,
    compare,
    nodes,
    normal,
    of_x,
    refused,
    run,
)
from tests.support.lite import converted, under_litert
from tests.support.plugins import write_plugin
from tests.support.saved_models import in_python, save

X = normal(200, 64, seed=9)
REAL = {"samples": [{"x": X}]}
WEIGHTS = {name: normal(64, 64, seed=seed) / 8 for seed, name in enumerate(["a", "b", "c"])}


def towers(x, a, b, c):
    """The weights are alike, and only what follows makes the second one matter."""
    first, second, third = (tf.matmul(x, w, name=f"by_{n}") for n, w in enumerate([a, b, c]))
    return 0.01 * tf.tanh(first) + tf.tanh(second) + 0.01 * tf.tanh(third)


def frozen(wrap=lambda y: y):
    def model(x):
        return wrap(towers(x, **{name: tf.constant(w, name=name) for name, w in WEIGHTS.items()}))

    return of_x(model, (None, 64))


def share(actual, expected):
    return abs(actual - expected).max() / abs(expected).max()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = save(tmp_path_factory.mktemp("towers") / "in", towers, (None, 64), **WEIGHTS)
    return folder, in_python(folder, x=X)["y"]


def test_the_figures_are_those_of_plain_tensorflow():
    result = checked(frozen(), "round_weights(num_steps=32)", check=Check(**REAL))
    verdict, (old, new) = (
        result.report.verification,
        (run(g, "y:0", x=X) for g in (frozen(), result.model)),
    )
    [error] = verdict.accuracy.outputs
    agreement = np.mean(old.argmax(1) == new.argmax(1))
    assert (verdict.verdict, verdict.accuracy.on_real_inputs, error.name) == (
        APPROXIMATE,
        True,
        "y",
    )
    assert (error.choices, error.agreement) == (200, pytest.approx(agreement)) and agreement < 1
    assert error.max_error == pytest.approx(abs(new - old).max(), rel=1e-3)
    assert error.max_relative_error == pytest.approx(share(new, old), rel=1e-3)
    assert error.rms_relative_error == pytest.approx((new - old).std() / old.std(), rel=1e-2)
    assert [runtime.outcome for runtime in verdict.runtimes] == [RuntimeResult.OUTCOME_MEASURED] * 3


def test_made_up_inputs_are_said_to_be_and_no_tolerance_makes_it_equivalent():
    verdict = checked(frozen(), "quantize_weights", check=Check(rtol=1, atol=1)).report.verification
    assert (verdict.verdict, verdict.accuracy.on_real_inputs) == (APPROXIMATE, False)
    assert "made-up inputs" in verdict.reason


def test_labels_are_compared_and_features_have_no_top_choice():
    labels = checked(
        frozen(lambda y: tf.argmax(y, 1)), "round_weights(num_steps=8)", check=Check(**REAL)
    )
    [error] = labels.report.verification.accuracy.outputs
    assert 0 < error.agreement == pytest.approx(1 - error.max_relative_error)
    features = frozen(lambda y: tf.reshape(y, [-1, 8, 8]))
    assert not checked(features, "round_weights").report.verification.accuracy.outputs[0].choices
    with pytest.raises(graphwright.NotVerifiedError, match=r"min_agreement.* bounds nothing"):
        checked(features, "round_weights", verify="auto", check=Check(min_agreement=0.5))


@pytest.mark.parametrize(
    ("pipeline", "budget"),
    [
        ("quantize_weights", {"max_error": 0.002}),
        ("round_weights(num_steps=32)", {"min_agreement": 0.985}),
    ],
)
def test_a_budget_keeps_the_sensitive_weight_in_float(pipeline, budget):
    result = checked(frozen(), pipeline, check=Check(**REAL, **budget))
    assert result.report.verification.accuracy.kept_weights == ["b"]
    assert "keep=b" in result.report.pipeline
    exact = [(run(result.model, f"{name}:0") == w).all() for name, w in WEIGHTS.items()]
    old, new = (run(graph_def, "y:0", x=X) for graph_def in (frozen(), result.model))
    assert exact == [False, True, False]
    assert share(new, old) <= budget.get("max_error", 1)
    assert np.mean(old.argmax(1) == new.argmax(1)) >= budget.get("min_agreement", 0)


def test_a_budget_holds_for_a_saved_model(saved, tmp_path):
    check = Check(**REAL, max_error=0.002)
    result = checked(saved[0], "quantize_weights", outputs=[], check=check, output=tmp_path / "out")
    assert result.report.verification.accuracy.kept_weights == ["b"]
    assert 0 < share(in_python(tmp_path / "out", x=X)["y"], saved[1]) <= 0.002


def test_a_result_past_the_budget_is_withheld(tmp_path, cli, server):
    (tmp_path / "m.pb").write_bytes(frozen().SerializeToString())
    flags = ["-p", "quantize_weights", "--server", server, "--report", tmp_path / "r.json"]
    status, printed = cli(
        "rewrite", tmp_path / "m.pb", "-o", tmp_path / "o.pb", *flags, "--max-error", "1e-5%"
    )
    assert (status, "past the budget" in printed, (tmp_path / "o.pb").exists()) == (1, True, False)
    assert json.loads((tmp_path / "r.json").read_text())["verification"]["accuracy"]["outputs"]
    status, printed = cli(
        "rewrite", tmp_path / "m.pb", "-o", tmp_path / "o.pb", *flags, "--max-error", "0.3%"
    )
    assert (status, "Verdict: approximate" in printed, "Kept in float" in printed) == (
        0,
        True,
        True,
    )


def test_a_lossy_pass_and_a_budget_hide_no_fault_of_another_pass(tmp_path):
    plugin = write_plugin(
        tmp_path,
        "return build.op('Mul', match.x, build.constant(match.c * 2))",
        'op("Mul", "x", constant("c"))',
    )
    for pipeline in ("mine quantize_weights", "mine"):
        with pytest.raises(graphwright.ModelsDifferError, match="The pass mine"):
            checked(frozen(), pipeline, plugins=[plugin], check=Check(max_error=1e30))


def test_a_number_that_becomes_nan_is_a_difference():
    verdict = compare(
        lambda x: tf.sqrt(abs(x)), lambda x: tf.sqrt(abs(x) - 0.5), check=Check(max_error=9)
    )
    assert (verdict.verdict, "NaN" in verdict.reason) == (DIFFERENT, True)


@pytest.mark.parametrize(("masked", "words"), [(-np.inf, "infinity"), (np.nan, "NaN")])
def test_a_mask_that_becomes_a_number_is_a_difference(masked, words):
    first, second = (lambda x, fill=fill: tf.where(x > 0, x, fill) for fill in (masked, 5.0))
    verdict = compare(first, second, check=Check(max_error=0.01))
    assert (verdict.verdict, words in verdict.reason) == (DIFFERENT, True)


def test_signatures_share_a_sample_and_only_one_needs_scores(tmp_path):
    module = tf.Module()
    module.w = tf.Variable(WEIGHTS["a"])

    def signature(key, width=64):
        spec = tf.TensorSpec((None, width), name="x")
        return tf.function(lambda x: {key: x @ module.w[:width]}, input_signature=[spec])

    signatures = {"serving_default": signature("logits"), "embed": signature("embedding")}
    tf.saved_model.save(module, tmp_path / "alike", signatures)
    tf.saved_model.save(module, tmp_path / "unlike", {**signatures, "short": signature("y", 8)})
    for name, are_real in (("alike", True), ("unlike", False)):
        check = Check(**REAL, min_agreement=0.5)
        result = checked(tmp_path / name, "quantize_weights", outputs=[], check=check)
        assert result.report.verification.accuracy.on_real_inputs == are_real


def test_a_budget_says_why_it_keeps_no_weight_and_a_wrong_name_is_noted():
    result = checked(frozen(), "round_weights(keep=nosuch)")
    assert "'nosuch'" in result.report.passes[0].notes[0]
    before = of_x(lambda x: x @ WEIGHTS["a"] * 3, (None, 64))
    with pytest.raises(graphwright.ModelsDifferError) as caught:
        checked(before, "round_weights fold_affine", check=Check(max_error=1e-4))
    assert "put the lossy pass last" in caught.value.verification.notes[-1]


@pytest.mark.parametrize(
    ("factor", "wanted"), [(1.0, EQUIVALENT), (1.01, APPROXIMATE), (1.03, DIFFERENT)]
)
def test_any_two_models_can_be_held_to_a_budget(factor, wanted):
    assert (
        compare(tf.sin, lambda x: factor * tf.sin(x), check=Check(max_error=0.02)).verdict == wanted
    )


@pytest.mark.parametrize(
    ("verify", "budget", "words"),
    [
        ("off", {"max_error": 0.1}, "`verify='off'`"),
        ("require", {"min_agreement": 99}, "from 0 to 1"),
        ("require", {"max_error": -1}, "at least 0"),
    ],
)
def test_a_budget_that_cannot_hold_is_refused(verify, budget, words):
    with refused("INVALID_OPTION", words):
        checked(frozen(), "quantize_weights", verify=verify, check=Check(**budget))


def test_a_batch_takes_a_budget(tmp_path, cli, server):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/m.pb").write_bytes(frozen().SerializeToString())
    flags = ["-p", "quantize_weights", "--max-error", "0.003", "--server", server]
    assert cli("batch", tmp_path / "in", "-o", tmp_path / "out", *flags)[0] == 0
    entry = json.loads((tmp_path / "out/graphwright-manifest.jsonl").read_text())
    assert (entry["status"], entry["report"]["verification"]["verdict"]) == (
        "STATUS_DONE",
        "VERDICT_APPROXIMATE",
    )
    after = tf.compat.v1.GraphDef.FromString((tmp_path / "out/m.pb").read_bytes())
    assert [nodes(after)[name].op for name in "abc"] == ["Dequantize", "Const", "Dequantize"]


def tensor_dtypes(path):
    details = Interpreter(str(path)).get_tensor_details()
    return sorted(t["dtype"].__name__ for t in details if list(t["shape"]) == [64, 64])


@pytest.mark.parametrize(
    ("step", "dtype", "error"),
    [
        ("quantize_weights", "int8", 0.05),
        ("quantize_weights(dtype=float16)", "float16", 0.002),
        ("quantize_activations", "int8", 0.1),
    ],
)
def test_a_tflite_file_is_quantized_and_a_budget_keeps_a_weight(
    saved, tmp_path, step, dtype, error
):
    path = tmp_path / "m.tflite"
    verdict = graphwright.rewrite(
        saved[0], step, check=Check(**REAL, max_error=1), output=path
    ).report.verification
    found = share(under_litert(path, x=X)["y"], saved[1])
    assert (verdict.verdict, tensor_dtypes(path).count(dtype)) == (APPROXIMATE, 3)
    assert 0 < verdict.max_relative_error == pytest.approx(found, rel=1e-2) and found < error
    budget = found * (0.95 if "activations" in step else 0.5)
    result = graphwright.rewrite(saved[0], step, check=Check(**REAL, max_error=budget), output=path)
    assert "by_1" in result.report.verification.accuracy.kept_weights[0]
    assert tensor_dtypes(path).count(dtype) == 2
    assert share(under_litert(path, x=X)["y"], saved[1]) <= budget


@pytest.mark.parametrize("shape", [(None,), (None, 3), ()])
def test_a_tflite_table_is_never_widened_whole(tmp_path, shape):
    def model(x, table):
        ids = tf.cast(abs(x), tf.int32) % 64
        return tf.gather(table, ids) + tf.gather(table, 63 - ids)

    table = WEIGHTS["a"] * 2.0 ** -(np.arange(64, dtype=np.float32)[:, None] ** 0.5)
    original, path = save(tmp_path / "in", model, shape, table=table), tmp_path / "m.tflite"
    graphwright.rewrite(original, "quantize_weights", verify="require", output=path)
    x = 20 * normal(*(size or 5 for size in shape))
    assert tensor_dtypes(path) == ["int8"]
    assert 0 < share(under_litert(path, x=x)["y"], in_python(original, x=x)["y"]) < 0.01


def test_a_tflite_table_of_single_values_stays_in_float(tmp_path):
    def model(x, table):
        return tf.gather(table, tf.cast(abs(x), tf.int32) % 4096)

    original = save(tmp_path / "in", model, table=normal(4096))
    result = graphwright.rewrite(original, "quantize_weights", output=tmp_path / "m.tflite")
    assert result.report.verification.verdict == EQUIVALENT


def test_a_quantizer_that_fails_can_be_skipped(saved, tmp_path):
    module, original, check = tf.saved_model.load(saved[0]), tmp_path / "in", Check(**REAL)
    unfed = tf.function(lambda z: {"y": 2 * z}, input_signature=[tf.TensorSpec([3], name="z")])
    tf.saved_model.save(module, original, {**module.signatures, "unfed": unfed})
    with refused("INVALID_SAMPLE", "No sample calibrates"):
        graphwright.rewrite(
            original, "quantize_activations", check=check, output=tmp_path / "a.tflite"
        )
    pipeline, path = "quantize_activations(ignore_errors=true)", tmp_path / "b.tflite"
    report = graphwright.rewrite(original, pipeline, check=check, output=path).report
    assert "quantize" not in report.pipeline and "No sample calibrates" in report.warnings[-1]
    assert share(under_litert(path, x=X)["y"], saved[1]) < 1e-5


def test_full_int8_needs_samples_and_a_tflite_output(saved, tmp_path):
    with refused("INVALID_OPTION", "Check.samples="):
        graphwright.rewrite(saved[0], "quantize_activations", output=tmp_path / "m.tflite")
    with refused("INVALID_OPTION", "is for a .tflite output"):
        graphwright.rewrite(saved[0], "quantize_activations", check=Check(**REAL))


@pytest.mark.slow
@pytest.mark.parametrize("step", ["quantize_weights", "quantize_activations"])
def test_a_keras_model_is_as_small_as_the_converter_makes_it_and_keeps_its_keys(tmp_path, step):
    layers, x = keras_models.keras.layers, normal(8, 8, 8, 128)
    parts = [
        layers.DepthwiseConv2D(3),
        layers.Conv2D(64, 3, activation="relu"),
        layers.Flatten(),
        layers.Dense(10),
    ]
    model = keras_models.keras.Sequential([layers.Input((8, 8, 128), name="x"), *parts])
    model.export(tmp_path / "in", verbose=False)
    path, check = tmp_path / "m.tflite", Check(samples=[{"x": x}], max_error=1)
    graphwright.rewrite(
        tmp_path / "in", f"tflite {step}", check=check, verify="require", output=path
    )
    for key in ("serve", "serving_default"):
        assert share(under_litert(path, key, x=x)["output_0"], model(x).numpy()) < 0.05
    theirs = converted(tmp_path / "in", optimizations=[tf.lite.Optimize.DEFAULT])
    assert path.stat().st_size < 1.05 * len(theirs)
