"""The package works when installed outside the checkout. Its dependencies come from this run."""

import os
import subprocess
import sys
from pathlib import Path

import tensorflow as tf

from tests.support.graphs import build, placeholder

ROOT = Path(__file__).parent.parent


def test_the_wheel_rewrites_a_model(tmp_path):
    def call(*command, **options):
        return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout

    call(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    [wheel] = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    call(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    (tmp_path / "model.pb").write_bytes(
        build(lambda: tf.negative(placeholder())).SerializeToString()
    )

    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = "import graphwright_rewriters as package; print(package.__file__)"
    assert call(sys.executable, "-c", where, **outside).startswith(str(site))
    call(site / "bin/graphwright", "rewrite", "model.pb", "-o", "out.pb", **outside)
    assert (tmp_path / "out.pb").exists()
    assert (site / "graphwright_protos/v1/rewriter.proto").exists()
