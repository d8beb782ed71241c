import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import distributed
import fsspec
import numpy as np
import psutil
import pytest
import tensorflow as tf

from tests.support import corpus
from tests.support.graphs import endless
from tests.support.model_stores import counts, files_in, manifest_of, save
from tests.support.servers import wait_until


@pytest.fixture
def store(tmp_path):
    folder = tmp_path / "les modèles"
    for name in ("a.pb", "deep/b.pb"):
        save(folder / name, lambda x: tf.tanh(tf.identity(x), name="inner"))
    save(folder / "deep/reads.pb", lambda x: tf.io.read_file("absent"))
    (folder / "broken.pb").write_bytes(b"\x0a\xff\x01")
    (folder / "notes.txt").write_text("not a model")
    module = tf.Module()
    module.gain = tf.Variable(2.0)
    signature = tf.function(lambda x: x * module.gain, input_signature=[tf.TensorSpec([2])])
    tf.saved_model.save(module, folder / "saved/1", signature)
    return folder


def test_a_second_run_redoes_only_what_changed_or_failed(store, tmp_path, cli, server):
    out, before = tmp_path / "out", files_in(store)
    command = ["batch", store, "-o", out, "-p", "inference", "--server", server]
    status, printed = cli(*command)
    assert (status, counts(printed), "Failed: broken.pb" in printed) == (1, [3, 1, 1, 0], True)
    written = {name for name in files_in(out) if "/variables/" not in name}
    assert written == {"a.pb", "deep/b.pb", "deep/reads.pb", "saved/1/saved_model.pb", "notes.txt"}
    entry = manifest_of(out)["a.pb"]
    assert (entry["format_version"], entry["report"]["verification"]["verdict"]) == (
        1,
        "VERDICT_EQUIVALENT",
    )
    assert files_in(store) == before

    save(store / "a.pb", tf.sin)
    save(store / "broken.pb", tf.cos)
    (out / "deep/b.pb").unlink()
    status, printed = cli(*command)
    assert (status, counts(printed), len(manifest_of(out))) == (0, [4, 1, 0, 2], 5)
    assert "Not verified: deep/reads.pb" in printed
    assert counts(cli(*command, "-p", "prune")[1])[3] == 0


def test_another_target_is_another_result(tmp_path, cli, server):
    save(tmp_path / "in/a.pb", tf.tanh)
    command = ["batch", tmp_path / "in", "-o", tmp_path / "out", "--server", server, "--target"]
    for target, skipped in (("portable", 0), ("portable", 1), ("portable+xla", 0)):
        assert counts(cli(*command, target)[1]) == [1, 0, 0, skipped]
        assert manifest_of(tmp_path / "out")["a.pb"]["report"]["target"] == target


def test_patterns_a_dry_run_and_a_config(store, tmp_path, cli, server):
    command = [
        "batch",
        store,
        "-o",
        tmp_path / "out",
        "--include",
        "deep",
        "--include",
        "a.*",
        "--exclude",
        "*reads*",
    ]
    assert cli(*command, "--dry-run")[1].split() == ["a.pb", "deep/b.pb", "2", "models."]
    assert not (tmp_path / "out").exists()
    np.savez(tmp_path / "real.npz", x=np.ones((1, 4)))
    config = tmp_path / "batch.toml"
    text = '\ufeff["*"]\r\npipeline = "prune"\r\n'
    text += '["deep/*"] # mine\r\noutputs = ["inner"]\r\nsamples = "real.npz"\r\n'
    config.write_bytes(text.encode())
    assert cli(*command, "--config", config, "--server", server)[0] == 0
    report = manifest_of(tmp_path / "out")["deep/b.pb"]["report"]
    assert (report["pipeline"], report["interface"]["outputs"]) == ("prune", ["inner"])
    assert report["verification"]["sample_trials"] == 1
    for text, words in (
        ('[a.pb]\noutputs = "y"', "in quotes"),
        ('["z*"]', "matches no model"),
        ("[", "TOML"),
    ):
        config.write_text(text)
        status, printed = cli(*command, "--config", config)
        assert (status, words in printed) == (2, True)


def test_faults_of_the_whole_job_stop_it(store, tmp_path, cli, server):
    for output in (store, store / "out", store.parent):
        assert cli("batch", store, "-o", output)[0] == 2
    assert cli("batch", tmp_path / "absent", "-o", tmp_path / "out")[0] == 2
    assert cli("batch", store, "-o", tmp_path / "out", "-p", "prunes", "--server", server)[0] == 2


def test_a_store_may_be_any_fsspec_url(store, cli, server):
    memory = fsspec.filesystem("memory")
    memory.pipe({f"/in/{name}": content for name, content in files_in(store).items()})
    command = [
        "batch",
        "memory://in",
        "-o",
        "memory://out",
        "--exclude",
        "broken*",
        "--server",
        server,
    ]
    assert [counts(cli(*command)[1]) for _ in range(2)] == [[3, 1, 0, 0], [3, 1, 0, 4]]
    assert memory.exists("/out/saved/1/variables/variables.index")


@pytest.mark.very_slow
def test_a_hung_model_fails_alone_and_a_killed_driver_loses_nothing(tmp_path, cli):
    for index in range(6):
        save(
            tmp_path / f"in/{index}.pb", endless if index == 3 else lambda x, index=index: x + index
        )
    out = tmp_path / "out"
    command = ["batch", tmp_path / "in", "-o", out, "--workers", "1"]
    with subprocess.Popen([sys.executable, "-m", "graphwright", *map(str, command)]) as driver:
        wait_until(lambda: len(list(out.glob(".graphwright-receipts/*.json"))) >= 3, 120)
        driver.kill()
    written = {path: path.stat().st_mtime_ns for path in out.glob("[012].pb")}
    status, printed = cli(*command, "--timeout", 6)
    assert (status, "Failed: 3.pb: The work took more" in printed) == (1, True)
    assert counts(printed)[3] >= 3
    assert written == {path: path.stat().st_mtime_ns for path in written}
    assert (len(files_in(out)), len(manifest_of(out))) == (5, 6)


def test_a_killed_dask_worker_costs_no_model(tmp_path, cli):
    for index in range(60):
        save(tmp_path / f"in/{index}.pb", lambda x, index=index: x + index)
    out, loopback = tmp_path / "out", "127.0.0.1:0"
    options = {
        "host": "127.0.0.1",
        "dashboard_address": loopback,
        "worker_dashboard_address": loopback,
    }
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster,
        ThreadPoolExecutor(1) as threads,
    ):
        victim = psutil.Process(cluster.workers[0].pid)
        killed = threads.submit(
            lambda: (wait_until(lambda: any(out.glob("*.pb")), 120), victim.kill())
        )
        status, printed = cli(
            "batch",
            tmp_path / "in",
            "-o",
            out,
            "--verify",
            "off",
            "--dask",
            cluster.scheduler_address,
        )
        killed.result()
    assert (status, counts(printed), len(manifest_of(out))) == (0, [0, 60, 0, 0], 60)


@corpus.needs_corpus
@pytest.mark.very_slow
def test_public_models_give_the_same_bytes_in_all_three_ways(tmp_path, cli, server):
    # One model is 73 MB of text, which takes longer than all the others together.
    command = ["batch", corpus.ROOT, "--verify", "off", "--exclude", "*opens2s*", "--workers", 1]
    results = []
    for index, way in enumerate([[], ["--server", server], ["--dask", "local"]]):
        status, printed = cli(*command, "-o", tmp_path / str(index), *way)
        assert (status, counts(printed)) == (0, [0, 63, 0, 0]), printed
        results.append(files_in(tmp_path / str(index)))
    assert results[0] == results[1] == results[2]


def test_a_saved_model_that_holds_a_tflite_file_stays_whole(store, cli, tmp_path):
    (store / "saved/1/model.tflite").write_bytes(b"TensorFlow Serving reads one from here")
    assert cli("batch", store, "-o", tmp_path / "out", "--include", "saved")[0] == 0
    assert {"saved/1/saved_model.pb", "saved/1/model.tflite"} <= files_in(tmp_path / "out").keys()


@pytest.mark.very_slow
def test_models_are_tuned_timed_or_converted_as_the_config_says(cli, tmp_path):
    for name in ("tuned.pb", "timed.pb", "lite.pb"):
        save(tmp_path / "in" / name, lambda x: tf.tanh(tf.identity(x)))
    (tmp_path / "c.toml").write_text("""
        ["tuned.pb"]
        tune = true
        aim = "memory"
        shapes = [{ x = [3, 4] }]
        ["timed.pb"]
        profile = true
        seconds = 8
        ["lite.pb"]
        tflite = true
    """)
    command = "batch", tmp_path / "in", "-o", tmp_path / "out", "--config", tmp_path / "c.toml"
    status, printed = cli(*command)
    assert status == 0 and counts(printed) == [3, 0, 0, 0] and "tuned.pb: the original" in printed
    reports = {name: entry["report"] for name, entry in manifest_of(tmp_path / "out").items()}
    assert reports["tuned.pb"]["tuning"]["aim"] == "AIM_MEMORY"
    assert reports["tuned.pb"]["profile"]["inputs"] == ["Made-up inputs: x [3,4]"]
    assert len(reports["timed.pb"]["profile"]["models"]) == 2
    assert files_in(tmp_path / "out")["lite.pb.tflite"][4:8] == b"TFL3"
    assert counts(cli(*command)[1]) == [3, 0, 0, 3]
    for setting in ('aim = "size"', "seconds = -1", 'shapes = "x"', "seconds = true"):
        (tmp_path / "c.toml").write_text(f'["*"]\n{setting}')
        status, printed = cli(*command)
        assert status == 2 and "c.toml: in [*]" in printed
