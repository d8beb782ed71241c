"""Timings in words and rows, which the terminal and the page share."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterator
from typing import NamedTuple

from graphwright._display.verification import VERDICTS
from graphwright_protos.v1.report_pb2 import (
    Candidate,
    Gain,
    Latency,
    Profile,
    Report,
    Spread,
    Verification,
)
from graphwright_rewriters.support.phrases import counted

ON_GAINS = (
    "Gain is how many times better than the original a candidate was, as the two took turns. "
    "The other figures are from one process each, at different times."
)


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


def conditions(profile: Profile) -> Iterator[str]:
    """What was timed and where, and how to read the figures."""
    machine = profile.machine
    for number, inputs in enumerate(profile.inputs, start=1):
        yield f"{number}. {inputs}" if len(profile.inputs) > 1 else inputs
    whose = f"the server at {machine.server}" if machine.server else "this machine"
    facts = [
        machine.host,
        f"{counted(machine.cores, 'core')} of {machine.processor}",
        *machine.runtimes,
    ]
    yield f"Measured on {whose}: {', '.join(facts)}."
    if profile.models:
        ranges = ", and a range is a 98% confidence interval" * profile.HasField("gains")
        yield f"First result is loading and one call. ± is half the interquartile range{ranges}."
    yield from (f"Note: {note}" for note in profile.notes)


def how_to_repeat(report: Report) -> str:
    samples = " the same samples and" * _is_lossy(report)
    return f"To repeat it without tuning, rewrite with{samples}"


def flags_to_repeat(report: Report) -> str:
    """Those with which `rewrite` gives the winner again. There are none for the original."""
    if report.tuning.winner == report.tuning.candidates[0].name:
        return ""
    target = report.profile.target
    chosen = ["--target", target] if target not in ("", "portable") else []
    for field, value in report.tuning.ListFields() if _is_lossy(report) else ():
        if field.name in ("max_error", "min_agreement"):
            chosen += [f"--{field.name.replace('_', '-')}", str(value)]
    return shlex.join(["-p", report.tuning.pipeline, *chosen])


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
    status = Candidate.Status.Name(candidate.status).removeprefix("STATUS_").lower()
    verdict = VERDICTS.get(candidate.verification.verdict, ("",))[0]
    if verdict == "not verified" and status in ("lost", "dropped"):
        verdict = "not needed"
    if not candidate.HasField("timing"):
        return CandidateRow(candidate.name, status, verdict, "", "", "", "")
    timing = candidate.timing
    return CandidateRow(
        *(candidate.name, status, verdict, f"{candidate.gain:.2f}" if candidate.gain else ""),
        ", ".join(
            duration(latency.seconds.median) for latency in timing.latencies if latency.calls
        ),
        duration(timing.start_seconds.median),
        mebibytes(timing.memory_bytes.median),
    )


def candidate_remarks(candidate: Candidate) -> list[str]:
    recompiles = "XLA compiles it again for each new shape." * candidate.compiles_for_each_shape
    return list(filter(None, [candidate.detail, recompiles]))


def _is_lossy(report: Report) -> bool:
    return report.verification.verdict == Verification.VERDICT_APPROXIMATE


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
