"""A user's own environment, with the versions that pip picks, outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.graphs import normal
from tests.support.minio import needs_minio, running_minio
from tests.support.model_stores import VERSIONS, counts, files_in, serving_repository, write
from tests.support.saved_models import assert_serves_alike

ROOT = Path(__file__).parent.parent.parent


@needs_minio
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_rewrites_a_repository_on_an_object_store(source, tmp_path):
    url = f"git+{ROOT.as_uri().replace('://', '://localhost')}"  # An old pip needs a host.
    if source == "wheel":
        build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
        subprocess.run(build, cwd=ROOT, check=True)
        url = next(tmp_path.glob("*.whl")).as_uri()
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    tools = tmp_path / "env/bin"
    subprocess.run([tools / "pip", "install", "--quiet", f"graphwright[s3] @ {url}"], check=True)

    original = serving_repository(tmp_path / "original")
    with running_minio(tmp_path) as minio:
        minio.fs.mkdir("models")
        minio.put("models/in", files_in(original))
        ran = subprocess.run(
            [
                tools / "graphwright",
                "batch",
                "s3://models/in",
                "-o",
                "s3://models/out",
                "-p",
                "serving",
            ],
            cwd=tmp_path,
            env=os.environ | minio.environment(),
            capture_output=True,
            text=True,
        )
        assert counts(ran.stdout) == [3, 0, 1, 0], ran.stdout + ran.stderr
        write(tmp_path / "out", minio.objects("models/out"))
    for name in VERSIONS:
        assert_serves_alike(original / name, tmp_path / "out" / name, x=normal(2, 4))
    lacking = subprocess.run([tools / "graphwright", "inspect", "gs://a/b.pb"], capture_output=True)
    assert (lacking.returncode, b"needs the gcs extra" in lacking.stderr) == (2, True)
