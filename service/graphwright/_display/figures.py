"""Timings in words and rows, which the terminal and the page share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from graphwright._display.verification import VERDICTS
from graphwright_protos.v1.report_pb2 import Candidate, Gain, Latency, Machine, Profile, Spread
from graphwright_rewriters.support.phrases import counted

ON_GAINS = (
    "Each gain is from turns beside the original, so it holds while the machine's pace drifts."
)

_STATUSES = {
    Candidate.STATUS_WON: "won",
    Candidate.STATUS_LOST: "lost",
    Candidate.STATUS_DROPPED: "dropped",
    Candidate.STATUS_REJECTED: "rejected",
    Candidate.STATUS_FAILED: "failed",
    Candidate.STATUS_SKIPPED: "skipped",
}


class Measure(NamedTuple):
    """One figure of each model."""

    title: str
    spreads: list[Spread]
    texts: list[str]
    difference: str = ""


class CandidateRow(NamedTuple):
    name: str
    status: str
    verdict: str
    gain: str
    latency: str
    start: str
    memory: str


def duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size:
            return f"{seconds / size:,.{max(3 - len(str(int(seconds / size))), 0)}f} {unit}"
    return "0 s"


def mebibytes(size: float) -> str:
    return f"{size / 2**20:,.{int(size < 10 * 2**20)}f} MiB"


def describe_machine(machine: Machine) -> str:
    whose = f"the server at {machine.server}" if machine.server else "this machine"
    facts = [machine.host, f"{machine.cores} cores of {machine.processor}", *machine.runtimes]
    return f"Measured on {whose}: {', '.join(facts)}."


def measures(profile: Profile) -> Iterator[Measure]:
    models, gains = profile.models, profile.gains

    def measure(
        title: str, spreads: list[Spread], spell: Callable[[float], str], difference: str
    ) -> Measure:
        texts = [spell(spread.median) + _scatter(spread) for spread in spreads]
        return Measure(title, spreads, texts, difference if len(models) == 2 else "")

    starts, sizes = [m.start_seconds for m in models], [m.memory_bytes for m in models]
    yield measure("First result", starts, duration, _difference(gains.start, "sooner", "later"))
    yield measure("Memory", sizes, mebibytes, _difference(gains.memory, "less", "more"))
    for index in range(len(profile.inputs)):
        which = f" on inputs {index + 1}" if len(profile.inputs) > 1 else ""
        # Where time ran out, a model may have had one call on these inputs, or none.
        latencies = [[*model.latencies[index:], Latency()][0] for model in models]
        if not all(latency.calls for latency in latencies):
            firsts = [latency.first_call_seconds for latency in latencies]
            texts = [duration(seconds) if seconds else "not timed" for seconds in firsts]
            yield Measure(f"The first call{which}", list(map(_point, firsts)), texts)
            continue
        difference = describe_speed(gains.latencies[index]) if gains.latencies else ""
        yield measure(f"Latency{which}", [t.seconds for t in latencies], duration, difference)
        yield Measure(
            "  99th percentile",
            [_point(t.p99_seconds) for t in latencies],
            [f"{duration(t.p99_seconds)} of {counted(t.calls, 'call')}" for t in latencies],
        )


def describe_speed(gain: Gain) -> str:
    return _difference(gain, "quicker", "slower")


def candidate_row(candidate: Candidate) -> CandidateRow:
    status = _STATUSES[candidate.status]
    verdict = VERDICTS.get(candidate.verification.verdict, ("",))[0]
    if not candidate.HasField("timing"):
        return CandidateRow(candidate.name, status, verdict, "", "", "", "")
    timing = candidate.timing
    return CandidateRow(
        *(candidate.name, status, verdict, f"{candidate.gain:.2f}"),
        ", ".join(duration(latency.seconds.median) for latency in timing.latencies),
        duration(timing.start_seconds.median),
        mebibytes(timing.memory_bytes.median),
    )


def candidate_remarks(candidate: Candidate) -> list[str]:
    recompiles = "XLA compiles it again for each new shape." * candidate.compiles_for_each_shape
    return list(filter(None, [candidate.detail, recompiles]))


def _point(value: float) -> Spread:
    return Spread(median=value, low=value, high=value)


def _scatter(spread: Spread) -> str:
    """Half the distance between the quartiles."""
    if spread.high == spread.low or not spread.median:
        return ""
    return f" ±{(spread.high - spread.low) / 2 / spread.median:.0%}"


def _difference(gain: Gain, better: str, worse: str) -> str:
    if gain.is_noise or not gain.times:
        return f"only noise ({gain.low:.2f} to {gain.high:.2f})"
    if gain.times > 1:
        return f"{gain.times:.2f} times {better} ({gain.low:.2f} to {gain.high:.2f})"
    return f"{1 / gain.times:.2f} times {worse} ({1 / gain.high:.2f} to {1 / gain.low:.2f})"
