"""The tutorial's own commands, in a copy of the checkout and an environment of its own."""

import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import tensorflow as tf

from tests.support.c_loader import Loaded

ROOT = Path(__file__).parents[2]


def test_the_tutorial_leads_from_an_export_to_a_served_model(tmp_path):
    subprocess.run(
        ["git", "checkout-index", "--all", f"--prefix={tmp_path}/"], cwd=ROOT, check=True
    )
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    script = "".join(
        code if language == "sh" else f"python - <<'END'\n{code}END\n"
        for language, code in re.findall(r"^```(sh|python)\n(.*?)^```", page, re.S | re.M)
    )
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        ["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count("Verdict: equivalent") == 2 and done.stdout.endswith("(1, 384)\n")

    folder = tmp_path / "tutorial"
    assert "serving" in (folder / "tuning.html").read_text(encoding="utf-8")
    assert (folder / "models/encoder/2/assets.extra/tf_serving_warmup_requests").exists()
    rows = json.loads((folder / "request.json").read_text())["inputs"]
    request = {key: tf.make_tensor_proto(value, tf.int32) for key, value in rows.items()}
    stock, *versions = (
        Loaded(folder / name).run("serving_default", request)["embedding"]
        for name in ("encoder", "models/encoder/1", "models/encoder/2")
    )
    for embedding in versions:
        np.testing.assert_allclose(embedding, stock, atol=1e-5)
