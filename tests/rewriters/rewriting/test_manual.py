"""The rule and the test that the architecture page shows, put where it says."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.mark.slow
def test_the_manuals_rule_needs_one_file_and_passes_the_manuals_test(tmp_path):
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    rule, test = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    for folder in ("rewriters", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    passes = tmp_path / "rewriters/graphwright_rewriters/passes"
    (passes / "inference/multiply_by_inverse.py").write_text(rule, encoding="utf-8")
    path = tmp_path / "tests/rewriters/passes/test_multiply_by_inverse.py"
    path.write_text(test, encoding="utf-8")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "rewriters")}
    command = [sys.executable, "-m", "pytest", "-q", path]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "6 passed" in done.stdout, done.stdout
