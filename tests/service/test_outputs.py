"""Writing a result loses no file, and shows none to more people."""

import functools
import json
import os
import resource
import shutil
import stat
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright import Check
from graphwright._files.drafts import draft_in
from tests.support import saved_models
from tests.support.graphs import normal, of_x, placeholder, refused, v1
from tests.support.model_stores import RECORD, files_in, write
from tests.support.plugins import write_plugin

COMPANIONS = {
    "labels.txt": b"cat",
    "tokenizer/vocab.json": b"{}",
    "assets.extra/batching_params.pbtxt": b"max_batch_size { value: 8 }",
    "variables/README": b"notes",
    os.fsdecode(b"caf\xe9.txt"): b"latin",
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original") / "m"
    write(saved_models.save(folder, lambda x, w: x @ w * 2, w=normal(4, 3)), COMPANIONS)
    return folder


@pytest.fixture
def model(original, tmp_path):
    return shutil.copytree(original, tmp_path / "m")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def rewrite(client, model, out):
    return lambda pipeline="serving": client.rewrite(model, pipeline, output=out, verify="off")


@pytest.fixture
def meta(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        tf.multiply(placeholder(), v1.Variable(2.0), name="product")
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(tmp_path / "run/model"))
    return tmp_path / "run/model.meta"


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("pipeline", ["serving", "inference quantize_weights"])
def test_freezing_carries_every_file_and_names_those_of_the_old_graph(
    model, out, rewrite, pipeline
):
    stale = ["keras_metadata.pb", "debug/saved_model_debug_info.pb", "saved_model.pbtxt"]
    write(model, dict.fromkeys([*stale, ".git/config"], b"old"))
    (model / "dangling").symlink_to("nothing")
    said, found = " ".join(rewrite(pipeline).report.warnings), files_in(out)
    assert COMPANIONS.items() <= found.items() and b"old" not in found.values()
    for name in (*stale, "fingerprint.pb", ".git", "dangling"):
        assert name in said
    assert not any(name in said for name in found if name.startswith("variables/"))


def test_what_the_user_added_stays_and_what_we_no_longer_write_goes(model, out, rewrite):
    rewrite("prune")
    theirs = {"notes.txt": b"1", "assets.extra/more": b"2", "variables/mine": b"3", "a/b/c": b"4"}
    write(out, theirs)
    (out / "empty").mkdir()
    (out / "link").symlink_to("nothing")
    shutil.rmtree(model / "tokenizer")
    write(model, {"labels.txt": b"dog"})
    rewrite()
    assert (theirs | {"labels.txt": b"dog"}).items() <= files_in(out).items()
    assert (out / "empty").is_dir() and (out / "link").is_symlink()
    assert not (out / "tokenizer").exists() and not (out / "fingerprint.pb").exists()
    saved_models.assert_serves_alike(model, out, x=normal(2, 4))


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize(
    "name", ["labels.txt", "saved_model.pb", "variables/variables.index", "keras_metadata.pb"]
)
def test_a_file_that_the_user_changed_is_never_replaced(out, rewrite, name, has_record):
    rewrite()
    if not has_record:
        (out / RECORD).unlink()
    write(out, {name: b"mine"})
    os.utime(out / name, (0, out.stat().st_ctime + 1))
    before = files_in(out)
    with refused("FILE_ERROR", name):
        rewrite("inference")
    assert files_in(out) == before


@pytest.mark.parametrize(("first", "second"), [("serving", "inference"), ("prune", "prune")])
def test_a_result_from_before_there_were_records_is_replaced(out, rewrite, first, second):
    rewrite(first)
    (out / RECORD).unlink()
    rewrite(second)
    assert (out / RECORD).exists()


def test_another_saved_model_is_never_replaced(model, out, rewrite, client):
    before = files_in(saved_models.save(out, lambda x, w: x * w, w=normal(4)))
    for call in (rewrite, lambda: client.tune(model, output=out)):
        with refused("FILE_ERROR", "saved_model.pb"):
            call()
    assert files_in(out) == before


def test_a_link_to_the_output_stays_and_one_inside_it_is_not_written_through(
    out, rewrite, tmp_path
):
    (tmp_path / "real").mkdir()
    out.symlink_to("real")
    rewrite("prune")
    assert out.is_symlink() and (tmp_path / "real/saved_model.pb").exists()
    (out / "variables").symlink_to((out / "variables").rename(tmp_path / "blobs"))
    before = files_in(tmp_path / "blobs")
    with refused("FILE_ERROR", "variables/"):
        rewrite()
    assert files_in(tmp_path / "blobs") == before


def test_only_our_own_checkpoint_beside_a_meta_is_replaced(meta, out, client):
    for pipeline in ("prune", "training"):
        client.rewrite(meta, pipeline, output=out / "m.meta", verify="off")
    assert "m.index" in files_in(out)
    with refused("FILE_ERROR", "same command"):
        client.rewrite(meta, "inference", checkpoint=out / "m", output=out / "m.meta")
    client.rewrite(meta, "inference", output=out / "m.meta", verify="off")
    assert os.listdir(out) == ["m.meta"]  # noqa: PTH208
    write(out, {"m.index": b"mine"})
    for pipeline in ("prune", "inference"):
        with refused("FILE_ERROR", "m.index"):
            client.rewrite(meta, pipeline, output=out / "m.meta", verify="off")
    assert files_in(out)["m.index"] == b"mine"


def test_reduce_replaces_only_its_own_sample(tmp_path, out):
    plugin = write_plugin(tmp_path, 'return build.op("Neg", match.x)', 'op("Tanh", "x")')
    graph, small = of_x(tf.tanh), out / "small.pbtxt"
    reduce = functools.partial(graphwright.reduce, graph, "mine", plugins=[plugin], output=small)
    write(out, {"small.npz": b"real data"})
    with refused("FILE_ERROR", "small.npz"):
        reduce()
    assert files_in(out) == {"small.npz": b"real data"}
    (out / "small.npz").unlink()
    samples = [reduce(check=Check(samples=[{"x": normal(rows, 4)}])).sample for rows in (1, 2)]
    assert samples[0] != samples[1] == files_in(out)["small.npz"]


def test_no_call_writes_over_what_it_reads(client, meta, tmp_path):
    graph, sample, plugin = of_x(tf.tanh), tmp_path / "x.npz", tmp_path / "rule.py"
    np.savez(sample, x=normal(1, 4))
    plugin.touch()
    (tmp_path / "link.npz").symlink_to(sample)
    before, check = files_in(tmp_path), Check(samples=[sample])
    calls = [
        lambda: graphwright.rewrite(graph, plugins=[plugin], output=plugin),
        lambda: graphwright.reduce(graph, plugins=[plugin], output=plugin),
        lambda: graphwright.reduce(graph, check=check, output=tmp_path / "x.pbtxt"),
        lambda: client.rewrite(graph, output=tmp_path / "a", save_difference=tmp_path / "a"),
        lambda: client.rewrite(graph, checkpoint=meta.parent, output=meta.parent / "checkpoint"),
    ]
    for name in (
        sample,
        tmp_path / "link.npz",
        f"file://{sample}",
        f"simplecache::file://{sample}",
    ):
        for api in (graphwright, client):
            calls += [
                lambda a=api, n=name: a.rewrite(graph, check=check, output=n),
                lambda a=api, n=name: a.rewrite(graph, check=check, save_difference=n),
                lambda a=api, n=name: a.verify(graph, graph, check=check, save_difference=n),
                lambda a=api, n=name: a.tune(graph, check=check, output=n),
            ]
    for call in calls:
        with refused("FILE_ERROR", "same command"):
            call()
    assert files_in(tmp_path) == before


def test_a_report_may_lie_in_the_results_folder(model, out, cli, server, tmp_path):
    def rewrite(model, out, report, *flags):
        command = "rewrite", model, "-o", out, "--report", out / report, "--server", server
        return cli(*command, *flags or ("--verify", "off", "-p", "prune"))

    def reported(folder):
        return json.loads((folder / "report.json").read_text())

    assert rewrite(model, out, "report.json", "--verify=require", "--verify-seconds=1e-6")[0] == 3
    assert files_in(out).keys() == {"report.json"} and "verification" in reported(out)
    for _ in range(2):  # Also over an earlier result, and from one that has a report.
        assert rewrite(model, out, "report.json")[0] == 0 and reported(out)["pipeline"] == "prune"
        assert rewrite(out, tmp_path / "next", "report.json", "--verify", "off", "-p", "")[0] == 0
        assert reported(tmp_path / "next")["pipeline"] == ""
    assert tf.saved_model.contains_saved_model(out) and not list(
        out.glob(".graphwright-????????*/")
    )
    assert "same command" in rewrite(model, out, "assets/report.json")[1]
    assert "same command" in rewrite(model, tmp_path / "frozen.pb", "report.json")[1]
    (graph := tmp_path / "graph.pb").write_bytes(of_x(tf.tanh).SerializeToString())
    assert "is a file, and no folder" in rewrite(graph, tmp_path / "one", "report.json")[1]
    assert not (tmp_path / "one").exists()


def test_what_is_replaced_keeps_its_mode(model, out, rewrite, client, tmp_path):
    rewrite("prune")
    (graph := tmp_path / "graph.pb").touch()
    modes = {out: 0o700, out / "variables": 0o750, out / "labels.txt": 0o600, graph: 0o640}
    for path, wanted in modes.items():
        path.chmod(wanted)
    rewrite()
    client.rewrite(model, output=graph, verify="off")
    assert {path: mode(path) for path in modes} == modes


def test_a_private_input_gives_a_private_result(model, out, rewrite, cli, server, tmp_path):
    (model / "labels.txt").chmod(0o600)
    (model / "tokenizer/vocab.json").chmod(0o755)
    rewrite()
    assert mode(out / "labels.txt") == 0o600 and os.access(out / "tokenizer/vocab.json", os.X_OK)
    assert mode(out / "saved_model.pb") == mode(model / "saved_model.pb")
    model.chmod(0o700)
    for name in ("again", "a.pb"):
        flags = "-o", tmp_path / name, "--report", tmp_path / "r.json", "--verify", "off"
        assert cli("rewrite", model, *flags, "--server", server)[0] == 0
    assert [mode(tmp_path / name) for name in ("again", "a.pb", "r.json")] == [0o700, 0o600, 0o600]


def test_the_draft_of_a_killed_run_goes_and_that_of_a_live_one_stays(rewrite, tmp_path):
    # It is killed where a file system with no exchange has moved the old folder aside.
    script = """if True:
        import os, pathlib, sys
        from graphwright._files.drafts import draft_in
        with draft_in(pathlib.Path(sys.argv[1])) as draft:
            (draft / "aside/theirs").mkdir(parents=True)
            os.kill(os.getpid(), 9)"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=False)
    [abandoned] = tmp_path.glob(".graphwright-*")
    (notes := tmp_path / ".graphwright-notes").mkdir()
    with draft_in(tmp_path) as live:
        rewrite()
        assert (mode(live), set(tmp_path.glob(".graphwright-*"))) == (0o700, {live, notes})
    assert (tmp_path / "theirs").is_dir() and not abandoned.exists()


def test_a_record_cannot_name_a_file_outside_its_folder(model, out, rewrite):
    rewrite()
    record = json.loads((out / RECORD).read_text())
    [labels] = (file for file in record["files"] if file["name"] == "labels.txt")
    labels["name"] = "../m/labels.txt"
    (out / RECORD).write_text(json.dumps(record))
    rewrite()
    assert (model / "labels.txt").exists()


def test_no_room_for_a_workers_files_is_no_fault_of_ours(tmp_path):
    saved_models.save(tmp_path / "m", lambda x, w: x @ w, w=normal(4, 100_000))
    command = "rewrite", tmp_path / "m", "-p", "serving", "-o", tmp_path / "out", "--verify", "off"
    done = subprocess.run(
        [sys.executable, "-m", "graphwright", *command],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 19, 1 << 19)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, "no room for temporary files" in done.stderr) == (2, True), done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["m"]
