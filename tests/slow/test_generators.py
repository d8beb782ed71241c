"""Pretrained generators, from the command line to plain TensorFlow with its default settings."""

import subprocess

import numpy as np
import pytest

from tests.support.installs import SCRIPTS, python_of
from tests.support.lite import under_litert
from tests.support.saved_models import in_python

IDS = np.array(
    [[464, 1266, 835, 284, 6061, 257, 2746, 318], [40, 588, 284, 4483, 290, 262, 3290, 11]]
)
PROMPTS = {"input_ids": IDS.astype(np.int32), "attention_mask": np.ones(IDS.shape, np.int32)}
SOUND = {"input_features": np.random.default_rng(0).uniform(-1, 1, (1, 80, 3000)).astype("f")}
REQUESTS = {
    "distilbert/distilgpt2": PROMPTS,
    "google-t5/t5-small": PROMPTS,
    "openai/whisper-tiny": SOUND,
}


@pytest.fixture(scope="module", params=REQUESTS)
def generator(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("generator") / "original"
    command = [python_of("exporter"), SCRIPTS / "export_generator.py", request.param, folder]
    subprocess.run(command, check=True)
    inputs = REQUESTS[request.param]
    return folder, inputs, in_python(folder, **inputs)["tokens"]


def size_of(path):
    return sum(file.stat().st_size for file in path.rglob("*"))


def test_the_result_gives_the_same_tokens_and_has_each_weight_once(generator, cli, tmp_path):
    (original, inputs, expected), result = generator, tmp_path / "result"
    status, printed = cli("rewrite", original, "-o", result, "-p", "serving", "--verify", "require")
    assert status == 0, printed
    np.testing.assert_array_equal(in_python(result, **inputs)["tokens"], expected)
    graphs = [(folder / "saved_model.pb").stat().st_size for folder in (result, original)]
    assert graphs[0] < graphs[1]
    assert size_of(result) < size_of(original)


def test_the_tflite_file_gives_the_same_tokens(generator, cli, tmp_path):
    (original, inputs, expected), result = generator, tmp_path / "result.tflite"
    status, printed = cli("rewrite", original, "-o", result, "--verify", "require")
    assert status == 0, printed
    rows = 1 if "with a batch of 1" in " ".join(printed.split()) else len(expected)
    answer = under_litert(result, **{name: value[:rows] for name, value in inputs.items()})
    np.testing.assert_array_equal(answer["tokens"], expected[:rows])
