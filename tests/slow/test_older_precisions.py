"""Each form in int8 and bfloat16, on the oldest installs that its target names, and later ones."""

import os
import subprocess

import numpy as np
import pytest

from graphwright_rewriters.graph.context import Precision
from tests.support.graphs import normal, of_x, run
from tests.support.installs import python_of
from tests.support.layers import needs
from tests.support.precisions import LAYERS, in_mix, rms

RUN = """
import pathlib, sys, numpy as np, tensorflow.compat.v1 as tf
for path in sorted(pathlib.Path(sys.argv[1]).glob("*.pb")):
    print(path.stem, flush=True)
    with tf.Graph().as_default(), tf.Session() as session:
        tf.import_graph_def(tf.GraphDef.FromString(path.read_bytes()), name="")
        for _ in range(2):  # The second call uses what the first has cached.
            answer = session.run("y:0", {"x:0": np.load(path.with_suffix(".npy"))})
        np.save(path.with_suffix(".answer.npy"), answer)
"""
CASES = [
    *(pytest.param(Precision.INT8, v, marks=needs("x86")) for v in ("2.13", "2.15", "2.17")),
    *(pytest.param(Precision.BFLOAT16, v, marks=needs("x86-bf16")) for v in ("2.17", "2.19")),
]


@pytest.mark.parametrize(("precision", "version"), CASES)
def test_each_form_is_as_close_there_as_here(precision, version, tmp_path):
    wanted = {}
    for name, (function, shape, _) in LAYERS.items():
        before, x = of_x(function, shape), 3 * normal(16, *(size or 5 for size in shape[1:]))
        after, exact = in_mix(before, precision, x), run(before, "y:0", x=x)
        (tmp_path / f"{name}.pb").write_bytes(after.SerializeToString())
        np.save(tmp_path / name, x)
        wanted[name] = exact, rms(run(after, "y:0", x=x), exact)
    for onednn in "01":
        command = [python_of(f"tensorflow-{version}"), "-c", RUN, tmp_path]
        environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": onednn}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{done.stdout.splitlines()[-1:]}: {done.stderr[-1500:]}"
        for name, (exact, error) in wanted.items():
            assert 0 < rms(np.load(tmp_path / f"{name}.answer.npy"), exact) < 1.3 * error, name
