"""Statistics of what timers recorded: medians, ratios with confidence intervals, stopping rules."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from graphwright_protos.v1.report_pb2 import Cost, Gain, Gains, Latency, Spread, Timing
from graphwright_rewriters.tune.timing.stopwatch import Startup, Turn

# Two processes of one model differ by some percent, however many calls each makes. So a pair of
# processes is one observation, and a few that happen to agree are tempered by this much scatter.
_USUAL_SCATTER = 0.05
_USUAL_SCATTER_WEIGHT = 2
# Student's t for a 98% interval, by degrees of freedom.
_STUDENT = {2: 6.965, 3: 4.541, 4: 3.747, 5: 3.365, 6: 3.143, 7: 2.998, 8: 2.896, 9: 2.821}
_SETTLING_DEVIATIONS = 2
# Less memory than this is the allocator's own doing.
_LEAST_BYTES = 1 << 20
_NOT_STARTED = Startup("", False, 0, 0, [])


@dataclass
class Record:
    """What one process measured. Those that are compared took their turns together."""

    loader: str
    start: Startup = _NOT_STARTED
    turns: list[Turn] = field(default_factory=list)
    ops: Sequence[Cost] = ()
    nodes: Sequence[Cost] = ()


Pairs = Sequence[tuple[Record, Record]]


def pairs_of(rounds: Iterable[Mapping[str, Record]], old: str, new: str) -> Pairs:
    return [(records[old], records[new]) for records in rounds if {old, new} <= records.keys()]


def timing(name: str, records: Sequence[Record]) -> Timing:
    latencies = []
    for index in range(len(records[0].start.first_calls)):
        first_call = statistics.median(record.start.first_calls[index] for record in records)
        calls = [t for record in records for turn in record.turns for t in turn.calls[index]]
        latencies.append(latency := Latency(first_call_seconds=first_call, calls=len(calls)))
        if calls:
            latency.seconds.CopyFrom(_spread(calls))
            latency.p99_seconds = np.quantile(calls, 0.99, method="inverted_cdf")
    return Timing(
        name=name,
        loader=records[0].loader,
        processes=len(records),
        start_seconds=_spread([record.start.seconds for record in records]),
        memory_bytes=_spread([record.start.memory_bytes for record in records]),
        latencies=latencies,
        ops=records[0].ops,
        nodes=records[0].nodes,
    )


def gains(pairs: Pairs) -> Gains:
    """It has none for latency unless both models have taken a turn."""
    found = Gains(start=gain(ratios("start", pairs)), memory=gain(ratios("memory", pairs)))
    if all(old.turns and new.turns for old, new in pairs):
        found.latency.CopyFrom(gain(ratios("latency", pairs)))
        by_workload = zip(*(_latency_ratios(*pair) for pair in pairs), strict=True)
        found.latencies.extend(map(gain, by_workload))
    return found


def ratios(aim: str, pairs: Pairs) -> list[float]:
    """How many times better the second of each pair is. An aim is named as a field of `Gains`."""
    if aim == "start":
        return [old.start.seconds / new.start.seconds for old, new in pairs]
    if aim == "memory":
        return [_memory(old) / _memory(new) for old, new in pairs]
    return [statistics.geometric_mean(_latency_ratios(*pair)) for pair in pairs]


def gain(observed: Sequence[float]) -> Gain:
    logs = np.log(observed)
    student = _STUDENT[min(_freedom(observed), max(_STUDENT))]
    reach = student * scatter(observed) / math.sqrt(len(logs))
    times, low, high = np.exp(logs.mean() + np.array([0, -reach, reach]))
    return Gain(times=times, low=low, high=high, is_noise=bool(low <= 1 <= high))


def scatter(observed: Sequence[float], usual: float = _USUAL_SCATTER) -> float:
    """The standard deviation of the ratios' logarithms, tempered by the usual one."""
    logs = np.log(observed)
    squares = ((logs - logs.mean()) ** 2).sum()
    squares += _USUAL_SCATTER_WEIGHT * max(usual, _USUAL_SCATTER) ** 2
    return math.sqrt(squares / _freedom(observed))


def is_settled(
    observed: Sequence[float], threshold: float, total: int, usual: float = _USUAL_SCATTER
) -> bool:
    """Whether the mean of `total` ratios would lie on the same side of the threshold as theirs.

    This is stochastic curtailment: it saves the observations that could hardly change a decision.
    """
    drift = scatter(observed, usual) * math.sqrt(max(1 / len(observed) - 1 / total, 0))
    distance = abs(math.log(statistics.geometric_mean(observed) / threshold))
    return distance >= _SETTLING_DEVIATIONS * drift


def _freedom(observed: Sequence[float]) -> int:
    return len(observed) - 1 + _USUAL_SCATTER_WEIGHT


def _latency_ratios(first: Record, second: Record) -> list[float]:
    """Of the turns that they took together, which are the last. A slow spell slows both alike."""
    turns = list(zip(reversed(first.turns), reversed(second.turns), strict=False))
    return [
        statistics.median(
            statistics.median(old.calls[index]) / statistics.median(new.calls[index])
            for old, new in turns
        )
        for index in range(len(first.start.first_calls))
    ]


def _memory(record: Record) -> int:
    return max(record.start.memory_bytes, _LEAST_BYTES)


def _spread(values: Sequence[float]) -> Spread:
    low, median, high = np.quantile(values, [0.25, 0.5, 0.75])
    return Spread(median=median, low=low, high=high)
