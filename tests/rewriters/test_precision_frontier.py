import itertools

import numpy as np
import pytest

from graphwright_rewriters.driver.precision.frontier import Cost, frontier
from graphwright_rewriters.graph.context import Precision


def drawn(seed, layers):
    rng = np.random.default_rng(seed)
    return {
        str(layer): {Precision.FLOAT32: Cost(body=1 + rng.random())}
        | {p: Cost(*rng.random(4)) for p in list(Precision)[1:] if rng.random() < 0.8}
        for layer in range(layers)
    }


def price(costs, mix):
    time = harm = 0
    for _, run in itertools.groupby(zip(mix, costs.values(), strict=True), lambda pair: pair[0]):
        own = [options[precision] for precision, options in run]
        time += own[0].entry + sum(cost.body for cost in own) + own[-1].exit
        harm += sum(cost.harm for cost in own)
    return time, harm


@pytest.mark.parametrize("seed", range(5))
def test_it_has_just_the_mixes_that_no_other_beats(seed):
    costs, expected = drawn(seed, 6), []
    mixes = itertools.product(*costs.values())
    for (time, harm), mix in sorted((price(costs, mix), mix) for mix in mixes):
        if not expected or harm < expected[-1][1]:
            expected.append((time, harm, mix))
    assert [point.precisions for point in frontier(costs)] == [mix for *_, mix in expected]


def test_a_long_chain_keeps_its_true_figures_and_ends_exact():
    points = frontier(costs := drawn(0, 300))
    assert len(points) > 100 and set(points[-1].precisions) == {Precision.FLOAT32}
    for point in points[::20]:
        assert point[:2] == pytest.approx(price(costs, point.precisions))
