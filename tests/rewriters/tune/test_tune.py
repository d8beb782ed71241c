import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright import Check, Client
from graphwright_protos.v1.report_pb2 import Candidate, Cost
from graphwright_rewriters.options import Options
from graphwright_rewriters.pipeline import parse_pipeline
from graphwright_rewriters.targets import Target
from graphwright_rewriters.tune import search_space, tune
from tests.support.graphs import (
    DIFFERENT,
    EQUIVALENT,
    build,
    of_x,
    placeholder,
    refused,
    run,
    v1,
    write_checkpoint,
)
from tests.support.hlo_programs import from_text
from tests.support.lite import under_litert
from tests.support.model_stores import files_in
from tests.support.saved_models import assert_serves_alike, in_python, matrix, save, wasteful
from tests.support.servers import descendants_named, server_process, wait_until

X = matrix(5, 4)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return wasteful(tmp_path_factory.mktemp("tune") / "wasteful")


def rows_of(report):
    return {row.name: row for row in report.tuning.candidates}


def test_one_command_gives_a_quicker_model_that_its_pipeline_repeats(saved, cli, tmp_path):
    np.savez(tmp_path / "one.npz", x=X[:1])
    status, printed = cli(
        *("tune", saved, "-o", tmp_path / "out", "--sample", tmp_path / "one.npz"),
        *("--shape", "x=2,4", "--report", tmp_path / "r.json"),
    )
    assert status == 0 and "serving: verifying" in printed and "In a fresh round" in printed
    report = json.loads((tmp_path / "r.json").read_text())
    tuning, profile = report["tuning"], report["profile"]
    [winner] = [row for row in tuning["candidates"] if row["status"] == "STATUS_WON"]
    assert winner["name"] == tuning["winner"] != "the original"
    assert report["verification"] == winner["verification"]
    assert (winner["verification"]["verdict"], winner["verification"]["sample_trials"]) == (
        "VERDICT_EQUIVALENT",
        1,
    )
    assert report["target"] == profile["target"] == "portable"
    assert not any("xla" in row["pipeline"] for row in tuning["candidates"])
    assert len(profile["inputs"]) == 2 and profile["machine"]["cores"]
    assert any(note.startswith("With oneDNN") for note in profile["notes"])
    assert b"_Xla" not in (tmp_path / "out/saved_model.pb").read_bytes()
    [copies] = [row for row in tuning["candidates"] if "tensor copies" in row["name"]]
    assert copies["status"] == "STATUS_SKIPPED" and "changed nothing" in copies["detail"]
    assert_serves_alike(saved, tmp_path / "out", x=X)  # No shape that was timed has five rows.
    repeated = graphwright.rewrite(saved, tuning["pipeline"], verify="off").model
    assert repeated == files_in(tmp_path / "out")


def test_the_original_comes_back_if_nothing_beats_it():
    content = b"# A comment, which a rewrite drops.\r\n" + str(of_x(tf.tanh)).encode()
    result = graphwright.tune(content, aim="memory", target="host")
    assert result.model == content and result.report.diff.identical
    assert (result.report.tuning.winner, result.report.tuning.pipeline) == ("the original", "")


@pytest.mark.very_slow
def test_a_graph_with_a_checkpoint_comes_back_frozen(cli, tmp_path):
    graph = build(
        lambda: tf.matmul(placeholder("x", (None, 4)), v1.get_variable("w", (4, 4)), name="y")
    )
    (tmp_path / "g.pb").write_bytes(graph.SerializeToString())
    write_checkpoint(tmp_path / "c", {"w": matrix(4, 4)})
    flags = "--checkpoint", tmp_path / "c", "--aim", "start"
    status, printed = cli("tune", tmp_path / "g.pb", "-o", tmp_path / "frozen", *flags)
    assert status == 0 and "frozen, and no more" in printed and "were guessed" in printed
    frozen = v1.GraphDef.FromString((tmp_path / "frozen").read_bytes())
    np.testing.assert_allclose(run(frozen, "y:0", x=X), X @ matrix(4, 4), rtol=1e-5)


def test_a_candidate_that_differs_is_a_row(saved):
    exact = Check(rtol=0, atol=0)
    saved = save(saved.parent / "scaled", lambda x, w: x @ w * 0.3 + 1, w=matrix(4, 4))
    result = graphwright.tune(saved, aim="memory", check=exact)
    row = rows_of(result.report)["serving"]
    assert (row.status, row.verification.verdict) == (Candidate.STATUS_REJECTED, DIFFERENT)
    assert result.model == files_in(saved)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Past the size at which every candidate is verified. Folding it changes the rounding."""

    def model(x, first, w):
        return x @ (first @ (w @ w)) * 0.3 + 1

    folder = tmp_path_factory.mktemp("tune") / "large"
    return save(folder, model, first=matrix(4, 1024), w=matrix(1024, 1024))


def stages_of(model, options, finish_at=None):
    stages = []

    def should_finish():
        return bool(finish_at) and any(stage.startswith(finish_at) for stage in stages)

    _, report = tune(files_in(model), options, stages.append, should_finish)
    return report, [stage.partition(" (")[0] for stage in stages]


@pytest.mark.parametrize("finish_at", [None, "inference: building"])
def test_of_a_large_model_only_the_winner_is_verified(large, finish_at):
    report, stages = stages_of(large, Options(max_seconds=3000), finish_at)
    tuning = report.tuning
    assert tuning.winner != "the original" and tuning.interrupted == bool(finish_at)
    assert [stage for stage in stages if "verifying" in stage] == [f"{tuning.winner}: verifying"]
    assert report.verification.verdict == EQUIVALENT and report.verification.trials > 1
    assert finish_at or report.profile.models[1].processes >= 2


@pytest.mark.very_slow
def test_a_search_that_a_wrong_leader_has_misled_is_run_again(large):
    report, stages = stages_of(large, Options(max_seconds=3000).with_check(rtol=0, atol=0))
    assert stages.count("timing the original") == 2 and report.tuning.winner == "the original"
    checks = [stage for stage in stages if "verifying" in stage]
    assert len(checks) == len(set(checks))
    assert rows_of(report)["serving"].status == Candidate.STATUS_REJECTED


@pytest.mark.very_slow
def test_a_target_with_xla_gets_its_candidates():
    model = of_x(lambda x: tf.tanh(tf.exp(tf.sin(x) + x) * x))
    report = graphwright.tune(model, target="portable+xla").report
    compiled = [row for row in report.tuning.candidates if "compile_with_xla" in row.pipeline]
    assert any(row.timing.latencies and row.compiles_for_each_shape for row in compiled)
    assert report.target == report.profile.target == "portable+xla"


@pytest.mark.parametrize("call", [graphwright.tune, graphwright.profile])
def test_a_target_that_this_machine_cannot_stand_in_for_is_refused(call):
    with refused("CANNOT_RUN", "needs a GPU.*nothing can be timed"):
        call(of_x(tf.tanh), target="gpu")


def test_a_target_whose_instructions_are_lacking_is_refused(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    with refused("CANNOT_RUN", "needs .*bfloat16.*nothing can be timed"):
        tune({}, Options(target=Target.parse("x86-bf16")), print, bool)


def test_with_no_time_the_original_comes_back(saved):
    result = graphwright.tune(saved, seconds=0.01)
    assert result.model == files_in(saved) and "Raise `seconds`" in result.report.tuning.reason


@pytest.mark.very_slow
def test_tflite_is_tried_when_the_suffix_asks(saved, tmp_path, cli):
    status, printed = cli(
        "tune", saved, "-o", tmp_path / "m.tflite", "--report", tmp_path / "r.html"
    )
    assert status == 0 and "With LiteRT: agreed" in printed
    assert "the converter alone" in (tmp_path / "r.html").read_text()
    answer = under_litert(tmp_path / "m.tflite", x=X)["y"]
    np.testing.assert_allclose(answer, in_python(saved, x=X)["y"], rtol=1e-3, atol=1e-6)
    with refused("UNSUPPORTED_FORMAT", "converted from"):
        graphwright.tune(tmp_path / "m.tflite", output=tmp_path / "again.tflite")
    with refused("CANNOT_CONVERT", "Erfinv"):
        graphwright.tune(of_x(tf.math.erfinv), output=tmp_path / "odd.tflite")


@pytest.mark.very_slow
def test_a_module_gets_partitionings():
    module = from_text("""
        f { p = f32[512,512] parameter(0)\n ROOT t = f32[512,512] tanh(p) }
        ENTRY e { x = f32[512,512] parameter(0)
            ROOT y = f32[512,512] fusion(x), kind=kLoop, calls=f }
    """)
    result = graphwright.tune(module, seconds=40)
    timed = [row for row in result.report.tuning.candidates[1:] if row.HasField("timing")]
    assert timed and all(row.pipeline.startswith("prepare_cpu_parallelism(") for row in timed)
    assert result.report.verification.verdict == EQUIVALENT and type(result.model) is type(module)


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.usefixtures("interruptible")
def test_a_crash_is_a_row_and_ctrl_c_gives_the_best_so_far(saved, tmp_path, is_remote, request):
    flags = ["--server", request.getfixturevalue("server")] if is_remote else []
    command = [sys.executable, "-m", "graphwright", "tune", saved, "-o", tmp_path / "out", *flags]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [*command, "--report", tmp_path / "r.json"], text=True, **pipes
    ) as tuning:
        if not is_remote:
            next(line for line in tuning.stderr if line.startswith("serving: building"))
            wait_until(lambda: [p.kill() for p in descendants_named(tuning.pid, "gw-builder")])
        next(line for line in tuning.stderr if "best so far" in line)
        tuning.send_signal(signal.SIGINT)
        printed = tuning.communicate(timeout=60)[0]
    assert tuning.returncode == 0 and "before a fresh round could confirm" in printed
    assert ("Measured on the server at 127.0.0.1" in printed) == is_remote
    tuning = json.loads((tmp_path / "r.json").read_text())["tuning"]
    assert tuning["interrupted"] and tuning["winner"] != "the original"
    assert is_remote or tuning["candidates"][1]["status"] in ("STATUS_FAILED", "STATUS_REJECTED")
    assert_serves_alike(saved, tmp_path / "out", x=X)


def test_a_server_times_one_model_at_once_and_goes_on_rewriting():
    model = of_x(tf.tanh)
    with (
        server_process("--workers", 2) as server,
        Client(server.address) as client,
        ThreadPoolExecutor() as threads,
    ):
        calls = [threads.submit(client.profile, model) for _ in range(2)]
        wait_until(
            lambda: server.metric("queued_requests") == server.metric("running_requests") == 1
        )
        assert client.rewrite(model, verify="off").report.diff.identical
        first, second = (call.result() for call in calls)
    assert first.machine.server == server.address and first.machine.host == os.uname().nodename
    assert first.models[0].latencies != second.models[0].latencies  # Neither came from the cache.


def proposals_after(*fired, size=1000, aim="latency", **known):
    state = search_space.SearchState(aim, [1, 64], size, fired=set(fired), **known)
    found = list(search_space.for_tensorflow(state))
    assert all(parse_pipeline(proposal.pipeline) for proposal in found)
    return {proposal.pipeline: proposal.name for proposal in found if not proposal.skip_reason}


def test_what_has_fired_chooses_what_to_try_and_nothing_asks_for_xla():
    plain = {"serving", "inference", "serving insert_tensor_copies"}
    assert proposals_after().keys() == plain
    assert proposals_after("batch_towers", "store_weights").keys() - plain == {
        "serving(rows=64)",
        "serving(without=batch_towers)",
        "serving(keep_constants=true)",
    }


def test_onednns_forms_are_chosen_by_the_timed_inputs_and_need_no_constants():
    def tried(*sizes):
        x86 = Target.parse("x86")
        return proposals_after("use_onednn", "store_weights", target=x86, input_elements=sizes)

    assert tried(32, 64).keys() == {
        "serving(input_elements=64)",
        "serving(input_elements=64, without=use_onednn)",
        "serving(input_elements=64) insert_tensor_copies",
        "inference",
    }
    assert tried(32, 2048)["serving(input_elements=32)"] == "serving for small inputs"
    assert tried(32, 2048)["serving(input_elements=2048)"] == "serving"


def test_xla_on_the_whole_graph_gets_none_of_onednns_kernels():
    pipelines = proposals_after(target=Target.parse("x86+xla"))
    assert "serving(without=fuse_kernels, without=use_onednn) compile_with_xla" in pipelines


def test_a_name_holds_all_that_a_candidate_does_and_no_more():
    names = proposals_after("batch_towers", best=search_space.PresetConfig("serving", rows=64))
    assert names["serving(without=batch_towers)"] == "serving without batch_towers"
    copies = names["serving(rows=64) insert_tensor_copies"]
    assert copies == "serving for 64 rows, with tensor copies"


@pytest.mark.parametrize(
    ("op", "share", "tried"),
    [
        ("Tanh", 1, ["XLA on the whole graph", "XLA's clusters"]),
        ("MatMul", 0.6, ["XLA on the whole graph", "XLA between the products", "XLA's clusters"]),
        ("_MklNativeFusedConv2D", 0.6, ["XLA between the convolutions", "XLA's clusters"]),
        ("Conv2D", 0.9, []),
    ],
)
def test_where_the_time_goes_chooses_among_xlas_candidates(op, share, tried):
    names = proposals_after(
        target=Target.parse("portable+xla"), ops=[Cost(op=op, share=share)]
    ).values()
    assert [name.partition(", with ")[2] for name in names if "XLA" in name] == tried


def test_large_weights_are_no_constants_where_that_cannot_help():
    def skip_reason(aim, call_seconds):
        state = search_space.SearchState(aim, [1], 300 << 20, None, {"store_weights"})
        state.call_seconds = call_seconds
        return next(p.skip_reason for p in search_space.for_tensorflow(state) if "const" in p.name)

    assert "reading the weights" in skip_reason("latency", 0.01)
    assert "starts later" in skip_reason("start", 1)
    assert skip_reason("latency", 1) == "" or "is free" in skip_reason("latency", 1)
