"""The rules that choose among finalists, on figures that are written down and not measured."""

import pytest

from graphwright_protos.v1.report_pb2 import Candidate, Report, Verification
from graphwright_rewriters.tune.candidates import Build, Finalist
from graphwright_rewriters.tune.standings import ORIGINAL, Standings
from graphwright_rewriters.tune.timing.stats import Record
from graphwright_rewriters.tune.timing.stopwatch import Startup, Turn


def record(gain=1.0, start=1.0, mebibytes=100):
    startup = Startup("", True, start, mebibytes << 20, [1])
    return Record("", startup, [Turn([[1 / gain]], 0)])


def finalist(name, gain, *, is_lossy=False, **costs):
    verdict = Verification.VERDICT_APPROXIMATE if is_lossy else Verification.VERDICT_EQUIVALENT
    row = Candidate(name=name, gain=gain, verification=Verification(verdict=verdict))
    return Finalist(row, Build({}, Report(), name), None, record(gain, **costs))


@pytest.mark.parametrize("costs", [{"start": 2}, {"mebibytes": 300}])
@pytest.mark.parametrize(("gain", "winner"), [(1.55, "frugal"), (1.7, "costly")])
def test_a_later_start_or_more_memory_has_to_buy_speed(costs, gain, winner):
    finalists = [finalist("costly", gain, **costs), finalist("frugal", 1.5)]
    assert Standings("latency", record(), finalists).ranked(finalists)[0].row.name == winner


def test_a_lossy_finalist_has_to_beat_the_best_exact_one_beyond_noise():
    exact = [finalist("slow", 1.1), finalist("exact", 1.5)]
    close, far = finalist("close", 1.8, is_lossy=True), finalist("far", 3, is_lossy=True)
    standings = Standings("latency", record(), [*exact, close, far])
    assert [standings.rival_of(f) for f in (*exact, close, far)] == [None, None, exact[1], None]
    standings.rounds += [{"exact": record(1.5), "close": record(1.8)}] * 2
    assert standings.rival_of(close) is None
    standings.rounds += [{"exact": record(1.5), "close": record(1.2)}] * 2
    assert standings.rival_of(close) is exact[1]


@pytest.mark.parametrize(
    ("aim", "gain", "costs", "wins"),
    [
        ("latency", 1.3, {}, True),
        ("latency", 1.08, {}, False),
        ("latency", 1.08, {"start": 0.3}, True),
        ("latency", 1.08, {"mebibytes": 50}, True),
        ("latency", 1.08, {"start": 0.3, "mebibytes": 150}, False),
        ("latency", 0.98, {"start": 0.3, "mebibytes": 50}, False),
        ("memory", 1.3, {"start": 0.3}, False),
    ],
)
def test_a_gain_within_the_noise_wins_by_a_sooner_start_or_less_memory(aim, gain, costs, wins):
    one = finalist("one", gain, **costs)
    rounds = [{ORIGINAL: record(), "one": one.record}] * 2
    assert Standings(aim, record(), [one], rounds).beats_original(one) == wins
