import numpy as np
import pytest

from graphwright_rewriters.runtimes import traces
from graphwright_rewriters.tune.timing import stats
from graphwright_rewriters.tune.timing.stats import Record
from graphwright_rewriters.tune.timing.stopwatch import Startup, Turn


def record(calls):
    return Record("a loader", Startup("", False, 1.0, 1 << 24, [0.5]), [Turn([list(calls)], 0)])


def noisy(rng, seconds, scatter, processes):
    return [record([seconds * rng.lognormal(0, scatter)]) for _ in range(processes)]


@pytest.mark.parametrize("processes", [2, 3, 6])
def test_equal_models_seldom_seem_to_differ(processes):
    rng = np.random.default_rng(0)
    pairs = ([noisy(rng, 1, 0.04, processes) for _ in range(2)] for _ in range(500))
    assert (
        np.mean([stats.gains(list(zip(*pair, strict=True))).latency.is_noise for pair in pairs])
        > 0.97
    )


def test_a_real_gain_stands_out_and_lies_in_its_interval():
    rng = np.random.default_rng(0)
    pairs = zip(noisy(rng, 1.3, 0.04, 4), noisy(rng, 1, 0.04, 4), strict=True)
    gain = stats.gains(list(pairs)).latency
    assert not gain.is_noise and 1 < gain.low < 1.3 < gain.high


def test_the_99th_percentile_is_a_call_that_was_made():
    [latency] = stats.timing("m", [record(range(1, 101)), record(range(101, 201))]).latencies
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


@pytest.mark.parametrize("true_gain", [0.9, 0.97, 1.0, 1.05, 1.3])
def test_stopping_early_decides_as_all_the_rounds_would(true_gain):
    runs = np.random.default_rng(0).lognormal(np.log(true_gain), 0.05, (1000, 4))
    taken = [next(r[:n] for n in range(1, 5) if stats.is_settled(r[:n], 1, 4)) for r in runs]
    early, full = ([np.log(ratios).mean() > 0 for ratios in found] for found in (taken, runs))
    assert np.mean(np.equal(early, full)) > 0.975
    assert np.mean(list(map(len, taken))) < (1.1 if true_gain > 1.2 else 3.5)
