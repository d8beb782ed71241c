import numpy as np
import pytest

from graphwright_rewriters.runtimes import traces
from graphwright_rewriters.tune.timing import figures
from graphwright_rewriters.tune.timing.figures import Record
from graphwright_rewriters.tune.timing.stopwatch import Start, Turn


def record(calls):
    return Record("a loader", Start("", False, 1.0, 1 << 24, [0.5]), [Turn([list(calls)], 0)])


def noisy(rng, seconds, scatter, processes):
    return [record([seconds * rng.lognormal(0, scatter)]) for _ in range(processes)]


@pytest.mark.parametrize("processes", [2, 3, 6])
def test_equal_models_seldom_seem_to_differ(processes):
    rng = np.random.default_rng(0)
    pairs = ([noisy(rng, 1, 0.04, processes) for _ in range(2)] for _ in range(500))
    assert np.mean([figures.gains(*pair).latency.is_noise for pair in pairs]) > 0.97


def test_a_real_gain_stands_out_and_lies_in_its_interval():
    rng = np.random.default_rng(0)
    gain = figures.gains(noisy(rng, 1.3, 0.04, 4), noisy(rng, 1, 0.04, 4)).latency
    assert not gain.is_noise and 1 < gain.low < 1.3 < gain.high


def test_the_99th_percentile_is_a_call_that_was_made():
    [latency] = figures.timing("m", [record(range(1, 101)), record(range(101, 201))]).latencies
    assert (latency.calls, latency.p99_seconds, latency.seconds.median) == (200, 198, 100.5)


def test_one_slow_run_does_not_make_a_node_costly():
    events = [traces.Event("a", "Mul", seconds) for seconds in (1, 1, 90)]
    events += [traces.Event(node, "Add", 2) for node in "bc" * 3]
    ops, nodes = traces.costs(events, calls=3)
    assert [(c.op, c.runs, c.seconds, c.share) for c in ops] == [
        ("Add", 2, 4, 0.8),
        ("Mul", 1, 1, 0.2),
    ]
    assert [cost.node for cost in nodes] == ["b", "c", "a"]
