"""A batch's output can be served as its input was."""

import os
import shutil

import pytest
import tensorflow as tf

from tests.batches import counts, files_in, manifest_of, save, serving_repository, write
from tests.graphs import normal, of_x, placeholder, v1
from tests.saved_models import assert_serves_alike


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
    def run(*flags):
        return cli("batch", store, "-o", out, "-p", "inference", "--server", server, *flags)

    return run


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


def test_a_config_that_leads_to_the_originals_gets_a_warning(store, batch):
    assert "base_path" not in batch()[1]
    write(store, {"models.config": f'config {{ base_path: "{store}/ranker" }}'.encode()})
    assert "Warning: models.config: Its base_path still leads to the originals" in batch()[1]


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
    write(out, {"ranker/2/assets.extra/requests": b"theirs", "ranker/2/variables/stale": b""})
    (store / "ranker/2/old.txt").unlink()
    assert counts(batch()[1]) == [3, 0, 1, 0]
    found = {name for name in files_in(out / "ranker/2") if "variables." not in name}
    assert found == {"saved_model.pb", "labels.txt", "assets.extra/requests"}
    assert_serves_alike(original / "ranker/2", out / "ranker/2", x=normal(2, 4))


def test_one_rewrite_can_replace_its_own_output_and_no_other_files(store, out, cli, server):
    command = "rewrite", store / "ranker/2", "-o", out, "--server", server
    assert [cli(*command)[0] for _ in range(2)] == [0, 0]
    write(out, {"notes.txt": b"mine"})
    assert (cli(*command)[0], (out / "notes.txt").exists()) == (2, True)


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
