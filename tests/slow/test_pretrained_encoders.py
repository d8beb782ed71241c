"""Pretrained encoders, from the command line to plain TensorFlow with its default settings."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).parent
EXPORTER = HERE.parents[1] / ".tools" / "exporter" / "bin" / "python"
EMBED = """
import sys, numpy as np, tensorflow as tf
ids = np.random.default_rng(0).integers(1000, 20000, (3, 24), np.int32)
mask = (np.arange(24) < [[24], [15], [4]]).astype(np.int32)
model = tf.saved_model.load(sys.argv[1])
answer = model.signatures["serving_default"](input_ids=ids, attention_mask=mask)
np.save(sys.argv[2], answer["embeddings"])
"""


def embeddings(model, onednn):
    answer = model.with_name("answer.npy")
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": onednn}
    subprocess.run([sys.executable, "-c", EMBED, model, answer], env=environment, check=True)
    return np.load(answer)


@pytest.fixture(
    scope="module",
    params=["sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilbert-base-uncased"],
)
def encoder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder") / "original"
    subprocess.run([EXPORTER, HERE / "export_encoder.py", request.param, folder], check=True)
    return folder, embeddings(folder, "0")


@pytest.mark.parametrize("preset", ["inference", "serving"])
def test_the_result_is_equivalent_and_gives_the_same_embeddings(encoder, preset, cli, tmp_path):
    (original, expected), result = encoder, tmp_path / "result"
    flags = ["-p", preset, "--verify", "require", "--report", tmp_path / "report.json"]
    status, printed = cli("rewrite", original, "-o", result, *flags)
    assert (status, "normalisations guarded" in printed) == (0, True), printed
    runtimes = json.loads((tmp_path / "report.json").read_text())["verification"]["runtimes"]
    assert [runtime["outcome"] for runtime in runtimes] == ["OUTCOME_AGREED"] * 3
    for onednn in "01":
        np.testing.assert_allclose(embeddings(result, onednn), expected, atol=1e-4)
