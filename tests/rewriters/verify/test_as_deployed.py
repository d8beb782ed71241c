"""The result is also run with TensorFlow's default settings, with oneDNN off and on."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright import Check, ModelsDifferError
from graphwright_protos.v1.report_pb2 import RuntimeResult
from tests.support.graphs import DIFFERENT, EQUIVALENT, compare, nodes, of_x, v1, weights
from tests.support.plugins import write_plugin
from tests.support.transformer_layers import norm_over

PLAIN, OFF, ON = "optimizers off", "default settings, oneDNN off", "default settings, oneDNN on"
AGREED, DIFFERED = RuntimeResult.OUTCOME_AGREED, RuntimeResult.OUTCOME_DIFFERED
TOKENS, IMAGE = (None, None, 4), (1, 4, 4, 4)


def outcomes(verification):
    return {runtime.name: runtime.outcome for runtime in verification.runtimes}


def grouped(add):
    return lambda x: add(tf.nn.conv2d(x, weights(3, 3, 2, 4), 1, "SAME"), weights(4))


def test_the_report_names_each_runtime_and_every_sample_runs_in_each():
    samples = [{"x": np.full((1, 4), value)} for value in range(7)]
    found = compare(tf.tanh, tf.tanh, check=Check(samples=samples))
    assert outcomes(found) == {PLAIN: AGREED, OFF: AGREED, ON: AGREED}
    assert [runtime.trials for runtime in found.runtimes] == [found.trials, 7 + 4, 7 + 4]


def test_a_fault_that_shows_only_with_onednn_is_a_difference():
    found = compare(norm_over(-1), norm_over(2), TOKENS)
    assert (found.verdict, found.difference.runtime) == (DIFFERENT, ON)
    assert outcomes(found) == {PLAIN: AGREED, OFF: AGREED, ON: DIFFERED}


def test_a_result_that_fails_only_once_it_is_optimized_is_different():
    found = compare(grouped(tf.add), grouped(tf.nn.bias_add), IMAGE)
    assert (found.verdict, found.difference.runtime) == (DIFFERENT, OFF)
    assert "grouped convolutions" in found.reason


@pytest.mark.parametrize(
    ("model", "shape", "runtime"),
    [(norm_over(2), TOKENS, ON), (grouped(tf.nn.bias_add), IMAGE, OFF)],
)
def test_where_the_original_goes_wrong_too_it_is_a_note(model, shape, runtime):
    found = compare(model, model, shape)
    assert (found.verdict, found.max_error < 1e-4) == (EQUIVALENT, True)
    assert outcomes(found)[runtime] == RuntimeResult.OUTCOME_BOTH_WRONG
    assert f"With {runtime}, TensorFlow gets the first model wrong too" in found.notes[0]


def test_a_shared_fault_does_not_hide_one_in_another_output():
    def model(axis):
        return of_x(lambda x: [tf.add(norm_over(axis)(-x), 0, "z"), norm_over(2)(x)][1], TOKENS)

    found = graphwright.verify(model(-1), model(2), outputs=["y", "z"])
    assert (found.verdict, found.difference.output) == (DIFFERENT, "z")


def test_a_result_that_cannot_be_compiled_is_different():
    call = tf.function(lambda x: tf.strings.to_number(tf.as_string(x)), autograph=False)
    original = of_x(call)
    compiled = v1.GraphDef.FromString(original.SerializeToString())
    nodes(compiled)["PartitionedCall"].attr["_XlaMustCompile"].b = True
    found = graphwright.verify(original, compiled)
    assert (found.verdict, "XLA" in found.reason) == (DIFFERENT, True)
    assert graphwright.verify(compiled, compiled).verdict == EQUIVALENT


def test_a_pass_is_not_blamed_for_what_the_guards_mend(tmp_path):
    """Until they are in, TensorFlow fuses the folded convolution with the sum, and fails."""

    def model(x):
        scaled = tf.nn.conv2d(x, weights(3, 3, 4, 4), 1, "SAME") * weights(4)
        grouped = tf.nn.conv2d(x, weights(3, 3, 2, 4), 1, "SAME") - weights(4)
        return tf.stack([scaled + weights(4, seed=1) + weights(1, 4, 4, 1), grouped])

    body = "return build.op('BiasAdd', match.x, build.constant(-match.c))"
    plugin = write_plugin(tmp_path, body, 'op("Sub", "x", constant("c"))')
    pipeline = "fold_affine prune prune prune guard_fusions mine"
    with pytest.raises(ModelsDifferError, match="The pass mine"):
        graphwright.rewrite(of_x(model, IMAGE), pipeline, plugins=[plugin])


@pytest.mark.very_slow
def test_the_callers_onednn_setting_changes_no_verdict(tmp_path):
    paths = [tmp_path / "a.pb", tmp_path / "b.pb"]
    for path, axis in zip(paths, (-1, 2), strict=True):
        path.write_bytes(of_x(norm_over(axis), TOKENS).SerializeToString())
    verdicts = []
    for setting in "01":
        command = ["verify", *paths, "--report", tmp_path / "report.json"]
        environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": setting}
        done = subprocess.run([sys.executable, "-m", "graphwright", *command], env=environment)
        stored = json.loads((tmp_path / "report.json").read_text())["verification"]
        verdicts.append((done.returncode, stored["difference"]))
    assert verdicts[0] == verdicts[1]
    assert verdicts[0][1]["runtime"] == ON
