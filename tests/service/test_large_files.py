"""Large files are passed on without being held, and may change under a call."""

import copy
import dataclasses
import os
import pickle
import tracemalloc

import fsspec
import numpy as np
import psutil
import pytest
import tensorflow as tf

import graphwright
from graphwright._client.local import LocalBackend
from graphwright._client.remote import RemoteBackend
from graphwright._files.model_files import gather
from graphwright_rewriters.options import Options
from tests.support.graphs import of_x, refused

MIB = 1 << 20
OPTIONS = Options(pipeline="", verify="off")


@pytest.fixture(scope="module")
def content():
    weights = np.arange(10 * MIB, dtype=np.float32)
    return of_x(lambda x: x + tf.reduce_sum(weights)).SerializeToString(deterministic=True)


@pytest.fixture
def path(tmp_path, content):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/m.pb").write_bytes(content)
    return tmp_path / "in/m.pb"


@pytest.fixture
def saved(tmp_path):
    """A SavedModel with 40 large files that no pass reads."""
    model = tf.Module()
    model.serve = tf.function(tf.tanh, input_signature=[tf.TensorSpec([2])])
    tf.saved_model.save(model, tmp_path / "saved", model.serve)
    (tmp_path / "saved/assets.extra").mkdir()
    for number in range(40):
        (tmp_path / f"saved/assets.extra/{number}").write_bytes(bytes([number]) * MIB)
    return tmp_path / "saved"


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("command", ["rewrite", "batch"])
def test_a_command_never_holds_a_large_model(cli, server, path, content, command, is_remote):
    out = path.parent.with_name("out")
    places = {"rewrite": [path, "-o", out / "m.pb"], "batch": [path.parent, "-o", out]}[command]
    tracemalloc.start()
    try:
        status, _ = cli(command, *places, "--verify", "off", *["--server", server] * is_remote)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (status, (out / "m.pb").read_bytes() == content) == (0, True)
    assert peak < len(content) / 2


def test_a_large_model_goes_through_an_object_store(cli, content):
    store = fsspec.filesystem("memory")
    store.pipe_file("/large/in/m.pb", content)
    status, _ = cli("batch", "memory://large/in", "-o", "memory://large/out", "--verify", "off")
    assert (status, store.cat_file("/large/out/m.pb") == content) == (0, True)
    store.rm("/large", recursive=True)


@pytest.mark.parametrize(
    "read",
    [
        lambda result: result.model,
        lambda result: vars(result)["model"],
        lambda result: copy.deepcopy(result).model,
        lambda result: pickle.loads(pickle.dumps(result)).model,
        lambda result: dataclasses.asdict(result)["model"],
    ],
)
def test_a_written_result_is_built_when_it_is_read(path, content, tmp_path, read):
    tracemalloc.start()
    result = graphwright.rewrite(path, "", verify="off", output=tmp_path / "out.pb")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(content) / 2
    assert (type(model := read(result)), model == content) == (bytes, True)


def test_a_result_outlasts_changes_to_its_input_and_output(saved, tmp_path):
    result = graphwright.rewrite(saved, "", verify="off", output=tmp_path / "out")
    for folder in saved, tmp_path / "out":
        for number in range(40):
            os.truncate(folder / f"assets.extra/{number}", 0)
    assert all(result.model[f"assets.extra/{n}"] == bytes([n]) * MIB for n in range(40))


def test_many_large_files_take_few_descriptors(saved):
    before = psutil.Process().num_fds()
    files = gather(saved)
    assert psutil.Process().num_fds() - before < 35
    assert all(bytes(files[f"assets.extra/{n}"]) == bytes([n]) * MIB for n in range(40))


@pytest.mark.parametrize("stage", ["load", "upload"])
def test_an_input_that_is_cut_short_during_a_call_is_named(server, path, stage):
    backend = LocalBackend() if stage == "load" else RemoteBackend(server)
    with refused("FILE_ERROR", r"m\.pb: it changed while it was in use"):
        backend.rewrite(gather(path), OPTIONS, lambda at: at == stage and os.truncate(path, 10))
