"""Tuning with a budget of error."""

import json
import re
import shlex

import numpy as np
import pytest
import tensorflow as tf

from graphwright import Check
from graphwright._client.options import resolve
from graphwright_protos.v1.report_pb2 import Candidate, Verification
from graphwright_protos.v1.rewriter_pb2 import Form
from graphwright_rewriters.formats import IRKind
from graphwright_rewriters.options import Options
from graphwright_rewriters.targets import Target
from graphwright_rewriters.tune import tune
from graphwright_rewriters.tune.report import untried
from graphwright_rewriters.tune.task import prepare
from tests.support.graphs import EQUIVALENT
from tests.support.layers import needs
from tests.support.lite import under_litert
from tests.support.model_stores import files_in
from tests.support.saved_models import in_python, matrix, save

APPROXIMATE = Verification.VERDICT_APPROXIMATE
X = np.random.default_rng(0).normal(size=(64, 1024)).astype(np.float32)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """All its time and memory go to its weights, so that no test rests on a close race."""
    weights = {"first": matrix(1024, 2048), "second": matrix(2048, 1024)}
    folder = tmp_path_factory.mktemp("budget") / "wide"
    return save(
        folder, lambda x, first, second: tf.tanh(x @ first) @ second * 0.3, (None, 1024), **weights
    )


def options_of(**values):
    return resolve({"samples": [{"x": X}], **values}).options


def error_of(answer, model):
    expected = in_python(model, x=X)["y"]
    return np.abs(answer - expected).max() / np.abs(expected).max()


@pytest.mark.very_slow
def test_a_lossy_winner_is_approximate_and_its_flags_repeat_it(wide, cli, tmp_path):
    np.savez(sample := tmp_path / "x.npz", x=X)
    status, printed = cli(
        *("tune", wide, "-o", tmp_path / "m.tflite", "--sample", sample, "--shape", "x=1,1024"),
        *("--max-error", "5%", "--aim", "memory", "--report", tmp_path / "r.json"),
    )
    assert status == 0 and "Verdict: approximate" in printed
    assert "Memory against error" in printed and "an error of at most 5%" in printed
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["profile"]["inputs"] == ["Made-up inputs: x [1,1024]"]
    assert report["verification"]["accuracy"]["on_real_inputs"]
    lossy = [row for row in report["tuning"]["candidates"] if "quantize" in row["pipeline"]]
    assert len(lossy) == 2 and all(row["verification"]["accuracy"]["outputs"] for row in lossy)
    assert 1e-4 < error_of(under_litert(tmp_path / "m.tflite", x=X)["y"], wide) <= 0.05
    flags = shlex.split(printed.partition("the same samples and: ")[2].splitlines()[0])
    assert cli("rewrite", wide, "-o", tmp_path / "again.tflite", "--sample", sample, *flags)[0] == 0
    assert (tmp_path / "again.tflite").read_bytes() == (tmp_path / "m.tflite").read_bytes()


@needs("x86")
def test_lower_precision_is_tried_and_set_against_its_error(wide, cli, tmp_path):
    np.savez(sample := tmp_path / "x.npz", x=X)
    status, printed = cli(
        *("tune", wide, "-o", tmp_path / "out", "--sample", sample, "--shape", "x=1,1024"),
        *("--target", "x86", "--max-error", "5%", "--report", tmp_path / "r.json"),
    )
    assert status == 0 and "Speed against error" in printed
    rows = json.loads((tmp_path / "r.json").read_text())["tuning"]["candidates"]
    [row] = [row for row in rows if "lower_precision" in row["pipeline"]]
    assert 1e-4 < row["verification"]["max_relative_error"] <= 0.05
    assert error_of(in_python(tmp_path / "out", x=X)["y"], wide) <= 0.05


@pytest.mark.very_slow
def test_a_candidate_past_the_budget_is_a_row_and_the_base_is_verified_once(wide):
    stages = []
    options = options_of(max_error=1e-5, aim="memory", seconds=3000)
    _, report = tune(files_in(wide), options, stages.append, bool)
    [row] = [row for row in report.tuning.candidates if "quantize_weights" in row.pipeline]
    assert row.status == Candidate.STATUS_REJECTED and "past the budget" in row.detail
    assert row.verification.max_relative_error > 1e-5 and report.verification.verdict == EQUIVALENT
    assert sum(stage.startswith("serving: verifying") for stage in stages) == 1
    assert "has no kernels for bfloat16 or int8" in report.tuning.notes[0]


def test_a_budget_excuses_no_fault_of_the_exact_base(tmp_path, client):
    scaled = save(tmp_path / "m", lambda x, w: x @ w * 0.3 + 1, w=matrix(4, 512))
    result = client.tune(scaled, aim="memory", check=Check(rtol=0, atol=0, max_error=0.5))
    assert result.model == files_in(scaled) and result.report.tuning.max_error == 0.5
    assert result.report.tuning.candidates[1].status == Candidate.STATUS_REJECTED
    assert not any(
        row.verification.verdict == APPROXIMATE for row in result.report.tuning.candidates
    )


@pytest.mark.parametrize(
    ("seconds", "calibrates", "timed"),
    [
        (0.1, True, ["The sample 1, row 1: x [1,1024]"]),
        (1e6, True, ["The sample 1: x [64,1024]"]),
        (0.1, False, ["The sample 1: x [64,1024]", "The sample 2: x [64,1024]"]),
    ],
)
def test_no_more_of_a_calibration_sample_is_timed_than_there_is_time_for(
    wide, seconds, calibrates, timed
):
    options = options_of(samples=[{"x": X}, {"x": -X}])
    task = prepare(files_in(wide), options, seconds, calibrates)
    assert [workload.describe() for workload in task.workloads] == timed
    is_cut = "row 1" in timed[0]
    assert any("first rows" in note for note in task.notes) == is_cut
    assert [len(sample.npz) < X.nbytes for sample in task.samples] == [is_cut, is_cut]


@pytest.mark.parametrize(
    ("isa", "needs", "given", "words"),
    [
        ("AVX", "portable", {}, None),
        ("AVX", "portable", {"max_error": 0.02}, "so neither was tried.$"),
        ("AVX", "portable", {"aim": "memory"}, "would add 8-bit weights.$"),
        ("AVX2", "x86", {}, "`target='x86'` would add oneDNN's kernels.*a budget.* add int8"),
        ("AVX2", "x86", {"target": Target.parse("x86"), "max_error": 0.02}, None),
        ("AVX2", "x86", {"target": Target.parse("portable")}, None),
        ("AVX512_CORE_VNNI", "x86-vnni", {"max_error": 0.02}, "neither.*give `target='x86-vnni'`"),
        ("ALL", "x86-bf16", {"target": Target.parse("x86-bf16")}, "^A budget.*bfloat16 and int8"),
        ("ALL", "x86-bf16", {"target": Target.parse("x86-bf16"), "max_error": 0.02}, None),
    ],
)
def test_one_line_says_what_this_machine_could_add(monkeypatch, isa, needs, given, words):
    if obstacle := Target.parse(needs).obstacle_here():
        pytest.skip(obstacle)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", isa)
    line = untried(resolve(given).options, IRKind.GRAPH)
    assert re.search(words, line) if words else not line


def test_a_tflite_output_is_told_of_a_budget_and_of_no_target():
    line = untried(Options(form=Form.FORM_TFLITE), IRKind.GRAPH)
    assert "8-bit weights and int8 throughout" in line and "target" not in line
