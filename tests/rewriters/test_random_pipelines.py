"""Random graphs, control flow included, keep their answers under random pipelines."""

import random

import numpy as np
import pytest

from tests.support import corpus, mutants
from tests.support.graphs import rewrite
from tests.support.passes import EXACT_PASSES
from tests.support.random_graphs import random_graph


@pytest.mark.parametrize("seed", range(40))
def test_random_pipelines_keep_the_answers(seed):
    rng = random.Random(seed)
    stateful = seed % 3 == 0
    graph_def = random_graph(1000 + seed, stateful=stateful)
    outputs = ["y", "train"] if stateful else ["y"]
    steps = rng.choices([*EXACT_PASSES, "inference", "serving"], k=rng.randint(2, 8))
    flag = rng.choice([None, None, False, True])
    if flag is not None:
        steps.insert(0, f'pin_inputs(value="training={flag}")')
    kept = [*outputs, "v0/Assign", "v1/Assign"] if stateful else outputs
    result = rewrite(graph_def, " ".join(steps), inputs="training", outputs=kept, verify="require")

    # A plain session is a second witness, which shares no code with verification.
    feeds = mutants.random_graph_feeds(4)
    if flag is not None:
        feeds = [feed | {"training:0": flag} for feed in feeds]
    expected = mutants.observe(graph_def, outputs, feeds)
    if flag is not None:
        feeds = [{"x:0": feed["x:0"]} for feed in feeds]
    actual = mutants.observe(result.model, outputs, feeds)
    for old, new in zip(expected, actual, strict=True):
        np.testing.assert_allclose(new, old, rtol=1e-3, atol=1e-3, err_msg=result.report.pipeline)


@pytest.mark.parametrize("path", corpus.models("graphdef"))
@pytest.mark.parametrize("preset", ["inference", "serving"])
def test_public_graphs_keep_their_answers(path, preset):
    diff = rewrite(path, preset, verify="require").report.diff
    assert diff.after.nodes <= diff.before.nodes
