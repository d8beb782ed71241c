"""Graphwright is installed beside an older TensorFlow, and its jobs call a server on this one."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.graphs import of_x
from tests.support.installs import python_of

ROOT = Path(__file__).parents[2]
KEPT = ("tensorflow", "keras", "numpy", "protobuf", "ml-dtypes", "grpcio")


def call(*command, check=True):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=ROOT)
    assert not (check and done.returncode), done.stderr[-3000:]
    return done


def versions(python):
    listed = json.loads(call(python, "-m", "pip", "list", "--format=json").stdout)
    return {entry["name"].lower().replace("_", "-"): entry["version"] for entry in listed}


def site_of(python):
    return Path(call(python, "-c", "import site; print(site.getsitepackages()[0])").stdout.strip())


@pytest.fixture(scope="module", params=["2.15", "2.19"])
def job(request, tmp_path_factory):
    """The `bin` of an environment that has that install's packages, and then Graphwright."""
    folder = tmp_path_factory.mktemp("job")
    call(sys.executable, "-m", "venv", folder)
    python = folder / "bin/python"
    shared = site_of(python_of(f"tensorflow-{request.param}"))
    (site_of(python) / "tensorflow.pth").write_text(str(shared))
    before = versions(python)
    call(python, "-m", "pip", "install", ROOT)
    after = versions(python)
    assert before["tensorflow"].startswith(request.param)
    assert [after[name] for name in KEPT] == [before[name] for name in KEPT]
    return folder / "bin"


def test_a_keras_file_is_opened_by_the_keras_of_the_job(job, server, tmp_path):
    path = tmp_path / "tokens.keras"
    call(job / "python", "-m", "tests.support.keras_layers", "keras", path)
    flags = ["-o", tmp_path / "out", "--server", server, "--sample", f"{path}.inputs.npz"]
    done = call(job / "graphwright", "rewrite", path, *flags, "--verify", "require")
    assert "Keras predicts in 3 trials" in " ".join(done.stdout.split())


@pytest.mark.parametrize("kind", ["single", "mirrored"])
def test_keras_jobs(job, server, kind):
    call(job / "python", "-m", "tests.support.keras_jobs", kind, server)


def test_the_example(job, server):
    printed = call(job / "python", "examples/training_job.py", server).stdout
    assert printed.count("ms a step") == 2
    assert "They agreed" in printed


def test_the_command_line_needs_a_server(job, server, tmp_path):
    (tmp_path / "model.pb").write_bytes(of_x(lambda x: x * 2 * 3).SerializeToString())
    command = [job / "graphwright", "rewrite", tmp_path / "model.pb", "-o", tmp_path / "out.pb"]
    refused = call(*command, check=False)
    assert refused.returncode
    assert "--server" in refused.stderr
    assert "Traceback" not in refused.stderr
    assert "needs TensorFlow 2.22" in call(job / "graphwright", "serve", check=False).stderr
    batch = [job / "graphwright", "batch", tmp_path, "-o", tmp_path.with_name("rewritten")]
    assert "--server" in call(*batch, check=False).stderr
    call(*batch, "--server", server)
    for report in ("report.json", "report.html"):
        call(*command, "-p", "inference", "--server", server, "--report", tmp_path / report)
    assert json.loads((tmp_path / "report.json").read_text())["warnings"] == []


def test_a_keras_file_and_a_message_go_through_the_client(job, server, tmp_path):
    program = f"""
import graphwright, keras, tensorflow as tf
keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)]).save("{tmp_path}/model.keras")
with graphwright.Client("{server}") as client:
    client.rewrite("{tmp_path}/model.keras", "inference", output="{tmp_path}/out.pb")
    graph_def = tf.function(lambda: tf.ones(2) * 3).get_concrete_function().graph.as_graph_def()
    tf.graph_util.import_graph_def(client.rewrite(graph_def, "inference").model)
"""
    call(job / "python", "-c", program)
