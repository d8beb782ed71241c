"""From what timers recorded to figures, and to ratios that say when they are only noise."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from graphwright_protos.v1.report_pb2 import Aim, Cost, Gain, Gains, Latency, Spread, Timing
from graphwright_rewriters.tune.timing.stopwatch import Start, Turn

# Two processes of one model differ by some percent, however many calls each makes. So a pair of
# processes is one observation, and a few that happen to agree are tempered by this much scatter.
_USUAL_SCATTER = 0.05
_USUAL_SCATTER_WEIGHT = 2
# Student's t for a 98% interval, by degrees of freedom.
_STUDENT = {2: 6.965, 3: 4.541, 4: 3.747, 5: 3.365, 6: 3.143, 7: 2.998, 8: 2.896, 9: 2.821}
# Less memory than this is the allocator's own doing.
_LEAST_BYTES = 1 << 20


@dataclass
class Record:
    """What one process measured. Those that are compared took their turns together."""

    loader: str
    start: Start
    turns: list[Turn] = field(default_factory=list)
    ops: Sequence[Cost] = ()
    nodes: Sequence[Cost] = ()


def timing(name: str, records: Sequence[Record]) -> Timing:
    latencies = []
    for index in range(len(records[0].start.first_calls)):
        calls = [t for record in records for turn in record.turns for t in turn.calls[index]]
        latencies.append(
            Latency(
                seconds=_spread(calls),
                p99_seconds=np.quantile(calls, 0.99, method="inverted_cdf"),
                calls=len(calls),
                first_call_seconds=statistics.median(r.start.first_calls[index] for r in records),
            )
        )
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


def gains(first: Sequence[Record], second: Sequence[Record]) -> Gains:
    pairs = list(zip(first, second, strict=True))
    by_workload = [_latency_ratios(*pair) for pair in pairs]
    return Gains(
        start=_gain([old.start.seconds / new.start.seconds for old, new in pairs]),
        memory=_gain([_memory(old) / _memory(new) for old, new in pairs]),
        latency=_gain(list(map(statistics.geometric_mean, by_workload))),
        latencies=[_gain(ratios) for ratios in zip(*by_workload, strict=True)],
    )


def gain_at(aim: Aim.ValueType, found: Gains) -> Gain:
    return {Aim.AIM_START: found.start, Aim.AIM_MEMORY: found.memory}.get(aim, found.latency)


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


def _gain(ratios: Sequence[float]) -> Gain:
    logs = np.log(ratios)
    mean, freedom = logs.mean(), len(logs) - 1 + _USUAL_SCATTER_WEIGHT
    squares = ((logs - mean) ** 2).sum() + _USUAL_SCATTER_WEIGHT * _USUAL_SCATTER**2
    reach = _STUDENT[min(freedom, max(_STUDENT))] * math.sqrt(squares / freedom / len(logs))
    times, low, high = np.exp([mean, mean - reach, mean + reach])
    return Gain(times=times, low=low, high=high, is_noise=bool(low <= 1 <= high))


def _spread(values: Sequence[float]) -> Spread:
    low, median, high = np.quantile(values, [0.25, 0.5, 0.75])
    return Spread(median=median, low=low, high=high)
