"""Pretrained encoders, from the command line to plain TensorFlow with its default settings."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import rewrite
from tests.support.installs import OLDER, SCRIPTS, assert_run_alike, python_of
from tests.support.layers import needs
from tests.support.saved_models import in_python

EMBED = """
import sys, numpy as np, tensorflow as tf
ids = np.random.default_rng(0).integers(1000, 20000, (3, 24), np.int32)
mask = (np.arange(24) < [[24], [15], [4]]).astype(np.int32)
model = tf.saved_model.load(sys.argv[1])
answer = model.signatures["serving_default"](input_ids=ids, attention_mask=mask)
np.save(sys.argv[2], answer["last_hidden_state"])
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
    subprocess.run(
        [python_of("exporter"), SCRIPTS / "export_pretrained.py", request.param, folder], check=True
    )
    return folder, embeddings(folder, "0")


@pytest.mark.parametrize("preset", ["inference", "serving"])
def test_the_result_is_equivalent_and_gives_the_same_embeddings(encoder, preset, cli, tmp_path):
    (original, expected), result = encoder, tmp_path / "result"
    flags = ["-p", preset, "--verify", "require", "--report", tmp_path / "report.json"]
    status, printed = cli("rewrite", original, "-o", result, *flags)
    assert status == 0, printed
    assert ("normalisations guarded" if preset == "inference" else "GELUs exposed") in printed
    runtimes = json.loads((tmp_path / "report.json").read_text())["verification"]["runtimes"]
    assert [runtime["outcome"] for runtime in runtimes] == ["OUTCOME_AGREED"] * 3
    for onednn in "01":
        np.testing.assert_allclose(embeddings(result, onednn), expected, atol=1e-4)


@needs("x86")
def test_the_forms_for_small_requests_are_equivalent(encoder, tmp_path):
    (original, expected), result = encoder, tmp_path / "result"
    rewrite(original, "serving(input_elements=32)", target="x86", verify="require", output=result)
    for onednn in "01":
        np.testing.assert_allclose(embeddings(result, onednn), expected, atol=1e-4)


def test_older_runtimes_run_the_result_and_a_bad_token_still_fails(encoder, tmp_path):
    original, result = encoder[0], tmp_path / "result"
    rewrite(original, "serving", output=result)
    for version, onednn in zip(OLDER, "10", strict=True):
        assert_run_alike(python_of(f"tensorflow-{version}"), [(original, result)], onednn)
    with pytest.raises(tf.errors.InvalidArgumentError):
        in_python(result, input_ids=[[99_999]], attention_mask=[[1]])
