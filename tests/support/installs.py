"""The other installs of TensorFlow that `make test-slow` makes."""

import os
import subprocess
from pathlib import Path

SCRIPTS = Path(__file__).with_name("scripts")
"""Programs that tests run in a process of their own, some under another install."""
OLDER = ("2.13", "2.15")


def python_of(name):
    return SCRIPTS.parents[2] / ".tools" / name / "bin" / "python"


def assert_run_alike(python, pairs, onednn):
    """Each result gives its original's answers there, through every loader."""
    command = [
        python,
        "-m",
        "tests.support.scripts.run_served",
        *(path for pair in pairs for path in pair),
    ]
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": onednn}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"{done.stdout.splitlines()[-1:]}: {done.stderr[-1500:]}"
