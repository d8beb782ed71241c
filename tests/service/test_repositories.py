"""A batch's output can be served as its input was."""

import json
import os
import shutil

import pytest
import tensorflow as tf

from tests.support import saved_models
from tests.support.graphs import normal, of_x, placeholder, run, v1
from tests.support.model_stores import (
    COPIES,
    MANIFEST,
    counts,
    files_in,
    manifest_of,
    save,
    serving_repository,
    write,
)
from tests.support.saved_models import assert_serves_alike


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return serving_repository(tmp_path_factory.mktemp("original"))


@pytest.fixture
def store(original, tmp_path):
    return shutil.copytree(original, tmp_path / "in [é]")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def batch(cli, server, store, out):
    def call(*flags):
        return cli("batch", store, "-o", out, "-p", "inference", "--server", server, *flags)

    return call


def test_what_is_no_model_is_carried_over(store, out, batch):
    others = {
        "README.md": b"# Models\n",
        "ranker/config.pbtxt": b'\xef\xbb\xbf# node { }\r\nname: "r"\r\ninput [{ dims: 4 }]\r\n',
        "empty/config.pbtxt": b"",
        "label_map.pbtxt": b"item {\n  id: 1\n  name: 'node'\n}\n",
        "run.sh": b"#!/bin/sh\n",
    }
    graph = str(of_x(tf.tanh)).encode()
    write(store, others | {"graph/config.pbtxt": graph, ".git/HEAD": b"x", "junk.pbtxt": b"?"})
    (store / "run.sh").chmod(0o755)
    (store / "ensemble/1").mkdir(parents=True)
    (store / "dangling").symlink_to("nothing")
    _, printed = batch()
    assert (counts(printed), "Carried over 7 other files." in printed) == ([4, 0, 2, 0], True)
    assert "Failed: junk.pbtxt" in printed and "Left out: dangling: It is a link" in printed
    assert others.items() <= files_in(out).items() and not (out / ".git").exists()
    assert (out / "ensemble/1").is_dir() and os.access(out / "run.sh", os.X_OK)

    written = (out / "run.sh").stat().st_mtime_ns
    write(store, {"README.md": b"# Modelz\n"})
    assert counts(batch()[1]) == [4, 0, 2, 4]
    assert (out / "README.md").read_bytes() == b"# Modelz\n"
    assert (out / "run.sh").stat().st_mtime_ns == written


def test_patterns_choose_among_other_files_too(store, out, batch):
    write(store, {"ranker/config.pbtxt": b"", "ranker/notes.txt": b""})
    flags = "--include", "ranker", "--exclude", "*.txt"
    assert batch(*flags, "--dry-run")[1].endswith("2 models, with 1 other file.\n")
    assert batch(*flags)[0] == 0
    assert sorted(path.name for path in out.glob("ranker/*")) == ["1", "2", "config.pbtxt"]


def test_a_config_leads_to_the_results(store, out, batch, tmp_path):
    (tmp_path / "alias").symlink_to(store)
    (store / "towers").symlink_to((store / "towers").rename(tmp_path / "far"))
    text = (
        "\ufeff# It's base_path: '{store}/ranker'\r\nmodel_config_list {{\r\n"
        " config {{ name: '#' base_path : # here\r\n '{0}' }}\r\n"
        ' config {{ base_path: "{1}" }} config {{ base_path: "{2}" }}\r\n'
        ' config {{ base_path: "{3}" }} config {{ base_path: "{store}2/ranker" }}\r\n}}'
    )
    escaped = str(store).replace("é", r"\303\251")
    paths = f"{tmp_path}/alias/ranker/", f'file://{escaped}" "/ranker', store / "towers"
    config = text.format(*paths, tmp_path / "far", store=store).encode()
    (tmp_path / "outside").write_bytes(config)
    (store / "linked").symlink_to(tmp_path / "outside")
    prose = f'Set base_path: "{store}/ranker" to serve it.'.encode()
    write(store, {"serve": config, "a.pbtxt": config, "ranker/1/own": config, "README": prose})
    for _ in range(2):
        assert "Warning" not in batch("--exclude", "towers/8")[1]
        wanted = text.format(*[out / "ranker"] * 2, *[out / "towers"] * 2, store=store).encode()
        assert [(out / n).read_bytes() for n in ("serve", "a.pbtxt", "linked")] == [wanted] * 3
    assert (out / "README").read_bytes() == prose
    assert f"'{out}/ranker'" in (out / "ranker/1/own").read_text()


def test_a_config_keeps_a_model_that_has_no_result(store, out, batch):
    write(store, {"models.config": f'config {{ base_path: "{store}/ranker" }}'.encode()})
    assert f"It still serves {store}/ranker" in batch("--exclude", "ranker")[1]
    batch()
    assert f'"{out}/ranker"' in (out / "models.config").read_text()


@pytest.mark.parametrize("flags", [[], ["--copy-failed"]])
def test_a_first_batch_overwrites_nothing(store, out, batch, flags):
    save(store / "a.pb", tf.tanh)
    (store / "latest").symlink_to("ranker")
    names = "a.pb", "models.config", "latest", "ranker/2/labels.txt", "towers/8/saved_model.pb"
    write(out, theirs := dict.fromkeys([*names, ".graphwright-notes/a"], b"mine"))
    for _ in range(2):
        status, printed = batch(*flags)
        assert (status, counts(printed)[:3]) == (1, [2, 0, 3]), printed
        assert theirs.items() <= files_in(out).items()


def test_what_the_user_edits_in_the_output_stays(store, out, batch):
    batch("--exclude", "towers")
    write(out, theirs := {"models.config": b"mine", "ranker/2/labels.txt": b"mine"})
    status, printed = batch("--exclude", "towers")
    assert (status, "models.config: Its copy in the output has been changed" in printed) == (
        0,
        True,
    )
    status, printed = batch("--exclude", "towers", "-p", "prune")
    assert (counts(printed), theirs.items() <= files_in(out).items()) == ([1, 0, 1, 0], True)
    (out / "ranker/2/labels.txt").unlink()
    assert counts(batch("--exclude", "towers", "-p", "prune")[1]) == [2, 0, 0, 1]


def edit_manifest(out, edit):
    entries = list(manifest_of(out).values())
    for entry in entries:
        edit(entry)
    (out / MANIFEST).write_text("".join(f"{json.dumps(entry)}\n" for entry in entries))


def test_results_in_a_manifest_without_digests_are_replaced_if_untouched(store, out, batch):
    batch("--exclude", "towers")
    edit_manifest(out, lambda entry: entry.pop("written"))
    (out / COPIES).unlink()
    graph = out / "ranker/1/saved_model.pb"
    graph.write_bytes(mine := bytes(graph.stat().st_size))
    os.utime(graph, ns=(0, (out / MANIFEST).stat().st_mtime_ns + 10**6))
    write(store, {"ranker/2/more.txt": b""})
    for skipped in (0, 1):
        assert counts(batch("--exclude", "towers", "-p", "prune")[1]) == [1, 0, 1, skipped]
    assert graph.read_bytes() == mine


def test_a_model_whose_check_was_cut_short_is_tried_again(out, batch):
    flags = "--include", "ranker/1", "--verify-seconds", 0.001
    for _ in range(2):
        printed = batch(*flags)[1]
        assert (counts(printed), "`verify_seconds`" in printed) == ([0, 1, 0, 0], True), printed
    for mib, skipped in ((8192, 0), (8192, 1), (9000, 0)):
        assert counts(batch(*flags[:2], "--verify-memory", mib)[1]) == [1, 0, 0, skipped]


def test_an_unverified_result_goes_once_it_is_found_to_differ(store, out, batch, tmp_path):
    saved_models.save(store / "m/1", lambda x: x * 0.3 * 0.7)
    (tmp_path / "c.toml").write_text('["m"]\nrtol = 1e-12\natol = 1e-30')
    flags = "--include", "m", "--config", tmp_path / "c.toml"
    assert counts(batch(*flags, "--verify-seconds", 0.001)[1]) == [0, 1, 0, 0]
    assert (out / "m/1/saved_model.pb").exists()
    printed = batch(*flags)[1]
    assert (counts(printed), "has been removed" in printed) == ([0, 0, 1, 0], True), printed
    assert not (out / "m/1").exists()


def test_rewrite_takes_no_batchs_output_for_its_own(store, out, batch, cli, server):
    batch()
    assert cli("rewrite", store / "ranker/1", "-o", out, "--server", server)[0] == 2


def test_a_config_gives_a_checkpoint_a_shape_and_a_held_value(store, out, batch, tmp_path):
    with tf.Graph().as_default() as graph, v1.Session() as session:
        gain = v1.Variable(2.0) * v1.placeholder("float32", [], name="gain")
        tf.multiply(v1.placeholder("float32", name="x"), gain, name="y")
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(tmp_path / "run/weights"), write_meta_graph=False)
    shutil.move(tmp_path / "run", store)
    write(store, {"run/graph.pb": graph.as_graph_def().SerializeToString()})
    (tmp_path / "c.toml").write_text(
        '["run"]\ncheckpoint = "weights"\noutputs = "y"\nshape = {x = [2]}\nhold = {gain = 3}'
    )
    assert batch("--include", "run", "--config", tmp_path / "c.toml")[0] == 0
    frozen = v1.GraphDef.FromString((out / "run/graph.pb").read_bytes())
    assert run(frozen, "y:0", x=[1.0, 2.0], gain=3.0).tolist() == [6, 12]


def test_a_report_takes_the_place_of_no_other_file(store, out, batch):
    write(store, {"index.html": b"mine"})
    for folder in (store, out):
        status, printed = batch("--report", folder / "index.html")
        assert (status, "same command" in printed) == (2, True)


def test_a_private_store_or_model_stays_private(store, out, batch):
    store.chmod(0o755)
    (store / "ranker").chmod(0o700)
    write(store, {"ranker/key": b"secret"})
    batch()
    private = (out / name for name in ("ranker/1", "ranker/2/labels.txt", "ranker/key"))
    assert not any(path.stat().st_mode & 0o077 for path in private)
    assert (out / "towers/7").stat().st_mode == (store / "towers/7").stat().st_mode


def test_a_link_in_the_store_stays_one_and_another_is_followed(original, store, out, batch):
    (store / "ranker/latest").symlink_to("2")
    (store / "default").symlink_to(store / "ranker")
    (store / "towers/latest").symlink_to("8")
    (store / "towers/9").symlink_to(original / "ranker/1")
    _, printed = batch()
    assert (counts(printed), "Left out: towers/latest" in printed) == ([4, 0, 1, 0], True)
    assert [str((out / name).readlink()) for name in ("ranker/latest", "default")] == [
        "2",
        "ranker",
    ]
    assert not (out / "towers/9").is_symlink()
    assert_serves_alike(original / "ranker/1", out / "towers/9", x=normal(2, 4))

    (store / "ranker/latest").unlink()
    (store / "ranker/latest").symlink_to("1")
    batch()
    assert str((out / "ranker/latest").readlink()) == "1"


def test_a_link_whose_target_is_treated_otherwise_is_followed(store, out, batch, tmp_path):
    (store / "ranker/latest").symlink_to("2")
    (store / "default").symlink_to("ranker")
    batch()
    before = files_in(out / "ranker")
    (tmp_path / "c.toml").write_text('["default"]\npipeline = "prune"')
    batch("--config", tmp_path / "c.toml", "--exclude", "ranker/2")
    assert not (out / "default").is_symlink() and not (out / "ranker/latest").is_symlink()
    assert manifest_of(out)["default/1"]["report"]["pipeline"] == "prune"
    assert before.items() <= files_in(out / "ranker").items()


def test_a_link_follows_its_model_to_a_new_name(store, out, batch):
    save(store / "graphs/a.pb", tf.tanh)
    (store / "graphs/latest.pb").symlink_to("a.pb")
    assert batch("--include", "graphs", "--include", "ranker/2", "--tflite")[0] == 0
    assert files_in(out / "ranker").keys() == {"2.tflite", "2/labels.txt"}
    assert str((out / "graphs/latest.pb.tflite").readlink()) == "a.pb.tflite"


def test_a_link_from_the_output_never_leads_a_write_into_the_input(store, out, batch):
    out.mkdir()
    (out / "ranker").symlink_to(store / "ranker")
    before = files_in(store)
    assert "a link leads from there into the input" in batch()[1]
    assert files_in(store) == before


def test_a_failed_model_is_copied_on_request_and_replaced_once_it_works(store, out, batch):
    status, printed = batch()
    assert (status, "Failed: towers/8" in printed, (out / "towers/8").exists()) == (1, True, False)
    status, printed = batch("--copy-failed")
    assert (status, "Copied the original of 1 failed model" in printed) == (1, True)
    assert files_in(out / "towers/8") == files_in(store / "towers/8")
    assert counts(batch("--copy-failed")[1]) == [3, 0, 1, 3]

    shutil.copy(store / "towers/7/saved_model.pb", store / "towers/8")
    assert batch("--copy-failed")[0] == 0
    assert files_in(out / "towers/8") == files_in(out / "towers/7")


def test_an_earlier_output_is_replaced_and_what_others_added_stays(original, store, out, batch):
    write(store, {"ranker/2/old.txt": b"gone soon"})
    batch("-p", "prune")
    write(out, {"ranker/2/assets.extra/requests": b"theirs", "ranker/2/variables/mine": b""})
    (store / "ranker/2/old.txt").unlink()
    assert counts(batch()[1]) == [3, 0, 1, 0]
    found = {name for name in files_in(out / "ranker/2") if "variables." not in name}
    assert found == {"saved_model.pb", "labels.txt", "assets.extra/requests", "variables/mine"}
    assert_serves_alike(original / "ranker/2", out / "ranker/2", x=normal(2, 4))


def test_names_that_are_not_utf_8_stay_as_they_are(store, out, batch):
    names = [os.fsdecode(name) for name in (b"odd/caf\xe9.pb", b"odd/caf\xe9.txt")]
    write(store, dict.fromkeys(names, of_x(tf.tanh).SerializeToString()))
    assert batch("--include", "odd")[0] == 0
    assert sorted(files_in(out)) == names


def test_two_models_never_share_an_output(store, out, batch):
    shutil.copytree(store / "ranker/1", store / "k/a.keras.savedmodel")
    write(store, {"k/a.keras": b"never opened"})
    _, printed = batch("--include", "k")
    assert (counts(printed), "would take the place of" in printed) == ([1, 0, 1, 0], True)


def test_the_copy_of_a_failed_model_goes_once_its_result_has_another_name(store, out, batch):
    write(store, {"g/a.pb": b"\x0a\xff"})
    batch("--include", "g", "--tflite", "--copy-failed")
    assert files_in(out).keys() == {"g/a.pb"}
    save(store / "g/a.pb", tf.tanh)
    batch("--include", "g", "--tflite", "--copy-failed")
    assert files_in(out).keys() == {"g/a.pb.tflite"}


def test_a_checkpoint_that_freezing_has_taken_in_gets_a_warning(store, batch):
    with tf.Graph().as_default(), v1.Session() as session:
        tf.multiply(placeholder(), v1.Variable(2.0), name="product")
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(store.parent / "run/model"))
    shutil.move(store.parent / "run", store)
    assert "Warning" not in batch("--include", "run", "-p", "training")[1]
    shutil.rmtree(store.parent / "out")
    assert "Warning: run/checkpoint: The checkpoint" in batch("--include", "run")[1]
