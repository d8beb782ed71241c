"""`make demo`, as a newcomer runs it."""

import re
import subprocess
import sys


def test_the_demo_verifies_its_results_and_times_them():
    done = subprocess.run([sys.executable, "examples/demo.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-1500:] + done.stderr[-1500:]
    assert "Verdict: equivalent" in done.stdout
    errors = dict(re.findall(r"^  (\w+) .* s .* ms .* ([\d.]+)%$", done.stdout, re.MULTILINE))
    assert float(errors.pop("lowered")) < 2
    assert errors == {"stock": "0.00", "exact": "0.00"}
