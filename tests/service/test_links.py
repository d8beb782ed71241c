"""SavedModels whose parts are links, or are missing."""

import shutil

import pytest
import tensorflow as tf

from tests.support.graphs import refused, rewrite


@pytest.fixture
def saved(tmp_path):
    (tmp_path / "words.txt").write_text("cat\ndog\n")
    module = tf.Module()
    module.rows = tf.Variable([5.0, 7.0], name="rows")
    module.words = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1), 0
    )
    serve = tf.function(
        lambda text: {"y": tf.gather(module.rows, module.words.lookup(text))},
        [tf.TensorSpec([None], tf.string, name="text")],
        autograph=False,
    )
    tf.saved_model.save(module, tmp_path / "m", serve)
    (tmp_path / "words.txt").unlink()
    return tmp_path / "m"


def assert_whole(folder):
    loaded = tf.saved_model.load(folder)
    assert loaded.signatures["serving_default"](text=tf.constant(["dog"]))["y"].numpy() == [7]


def move_behind_link(path, blobs):
    blobs.mkdir(exist_ok=True)
    path.symlink_to(path.rename(blobs / f"{len(list(blobs.iterdir()))}"))


@pytest.mark.parametrize("pipeline", ["training", "inference"])
@pytest.mark.parametrize("pattern", ["*", "*/*"])
def test_links_are_followed_and_a_cycle_is_not(saved, tmp_path, pattern, pipeline):
    for path in list(saved.glob(pattern)):
        move_behind_link(path, tmp_path / "blobs")
    (saved / "variables/up").symlink_to(saved)
    (saved / "assets/here").symlink_to(".")
    rewrite(saved, pipeline, output=tmp_path / "out")
    shutil.rmtree(tmp_path / "blobs")
    assert_whole(tmp_path / "out")


def test_a_batch_follows_links(saved, tmp_path, cli, server):
    move_behind_link(saved / "variables", tmp_path / "blobs")
    (tmp_path / "store").mkdir()
    (tmp_path / "store/latest").symlink_to(saved)
    (tmp_path / "store/all").symlink_to(".")
    flags = ["-o", tmp_path / "out", "-p", "inference", "--server", server]
    assert cli("batch", tmp_path / "store", *flags)[0] == 0
    assert_whole(tmp_path / "out/latest")


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ("variables", "no variables/variables.index, and so no value for 'rows'"),
        ("variables/variables.index", "variables/variables.index is missing"),
        ("variables/variables.data-00000-of-00001", "variables/variables.data-00000-of-00001"),
        ("assets", "needs assets/words.txt"),
    ],
)
def test_a_missing_part_is_named(saved, tmp_path, part, message):
    (saved / part).rename(tmp_path / "elsewhere")
    with refused("MALFORMED_MODEL", message):
        rewrite(saved, "inference", output=tmp_path / "out")
    (saved / part).symlink_to("unmounted")
    with refused("FILE_ERROR", f"{part} is a link to unmounted"):
        rewrite(saved, "inference", output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_model_that_is_not_frozen_comes_back_with_a_warning(saved):
    shutil.rmtree(saved / "variables")
    [warning] = rewrite(saved, "training").report.warnings
    assert "came without variables/variables.index" in warning
