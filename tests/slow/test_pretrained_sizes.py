"""Pretrained models with 8-bit weights, on real inputs that Graphwright has not seen."""

import subprocess

import numpy as np
import pytest

from tests.support.installs import SCRIPTS, python_of
from tests.support.quantized import least_cosine, size
from tests.support.saved_models import in_python


@pytest.fixture
def quantized(tmp_path, cli):
    def both_answers(name, *flags):
        original, result = tmp_path / "original", tmp_path / "result"
        given, held_out = tmp_path / "given.npz", tmp_path / "held_out.npz"
        for script in (["export_pretrained.py", original], ["real_inputs.py", given, held_out]):
            subprocess.run(
                [python_of("exporter"), SCRIPTS / script[0], name, *script[1:]], check=True
            )
        flags = ["-p", "inference quantize_weights", "--sample", given, *flags]
        status, printed = cli("rewrite", original, "-o", result, *flags)
        assert (status, "Verdict: approximate. On 1 real sample" in printed) == (0, True), printed
        assert size(original) / size(result) >= 3.5
        inputs = dict(np.load(held_out))
        return inputs, *(next(iter(in_python(m, **inputs).values())) for m in (original, result))

    return both_answers


def test_sentences_keep_their_embeddings(quantized):
    inputs, *answers = quantized("sentence-transformers/all-MiniLM-L6-v2")
    assert least_cosine(*answers, inputs["attention_mask"]) >= 0.99


def test_a_budget_leaves_a_classifier_small_and_close(quantized):
    # With AVX2 alone, oneDNN can take most of a minute for one image, in either model.
    _, old, new = quantized("microsoft/resnet-50", "--max-error", "5%", "--verify-seconds", 1200)
    assert np.sqrt(np.mean((new - old) ** 2) / np.mean(old**2)) < 0.03
