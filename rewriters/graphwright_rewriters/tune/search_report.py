"""What the report of a tuned model says about the search."""

from __future__ import annotations

import time
from collections.abc import Iterator

from graphwright_protos.v1.report_pb2 import Aim, Candidate, Gains, Report, Verification
from graphwright_rewriters.options import Options
from graphwright_rewriters.tune import measurements
from graphwright_rewriters.tune.heats import ORIGINAL, Race
from graphwright_rewriters.tune.playoff import Decision
from graphwright_rewriters.tune.timing import figures
from graphwright_rewriters.tune.timing.bench import Bench

_BETTER = {
    Aim.AIM_LATENCY: "is {} times as quick as the original",
    Aim.AIM_START: "gives its first result {} times as soon as the original",
    Aim.AIM_MEMORY: "takes {} times less memory than the original",
}
_UNCHANGED = Verification(
    verdict=Verification.VERDICT_EQUIVALENT, reason="It is the original, with nothing changed."
)


def account_for(
    report: Report,
    options: Options,
    race: Race | None,
    decision: Decision,
    bench: Bench,
    *,
    interrupted: bool,
) -> None:
    """The report is that of the rewrite which gave the result."""
    rows = race.rows if race else [Candidate(name=ORIGINAL)]
    won = decision.winner.row if decision.winner else rows[0]
    rows[0].verification.CopyFrom(_UNCHANGED)
    won.status, won.detail = Candidate.STATUS_WON, ""
    report.verification.CopyFrom(won.verification)
    report.profile.machine.CopyFrom(bench.machine())
    if race and race.original_record:
        records = {ORIGINAL: decision.records[0] or [race.original_record]}
        records |= {won.name: decision.records[1]} if decision.records[1] else {}
        report.profile.CopyFrom(measurements.profile_of(race.task, bench, records))
    report.profile.notes.extend(decision.notes)
    tuning = report.tuning
    tuning.aim, tuning.interrupted = Aim.Value(f"AIM_{options.aim.upper()}"), interrupted
    tuning.candidates.extend(rows)
    tuning.winner, tuning.pipeline = won.name, won.pipeline
    tuning.reason = _reason(report, won, had_time=bool(race and race.had_time))
    tuning.seconds = time.monotonic() - bench.end + bench.seconds
    if report.profile.HasField("gains"):
        report.warnings.extend(_prices(report.profile.gains))


def _reason(report: Report, won: Candidate, *, had_time: bool) -> str:
    tuning = report.tuning
    if won.name == ORIGINAL:
        if tuning.interrupted:
            return "The search was ended before any candidate beat the original."
        if not had_time:
            return "Time ran out before any candidate was shown to be better. Raise `max_seconds`."
        return "No candidate was both verified and clearly better than the original."
    if not report.profile.HasField("gains"):
        why = "The search was ended" if tuning.interrupted else "Time ran out"
        claim = _BETTER[tuning.aim].format(f"about {won.gain:.1f}")
        return f"It {claim}. {why} before a fresh round could confirm that."
    gain = figures.gain_at(tuning.aim, report.profile.gains)
    claim = _BETTER[tuning.aim].format(f"{gain.times:.2f}")
    return f"In a fresh round it {claim} ({gain.low:.2f} to {gain.high:.2f})."


def _prices(gains: Gains) -> Iterator[str]:
    for gain, price, aim in (
        (gains.latency, "as long for a call", "latency"),
        (gains.start, "as long to give its first result", "start"),
        (gains.memory, "as much memory", "memory"),
    ):
        if gain.high < 1:
            yield f"It takes {1 / gain.times:.1f} times {price} as the original. See `aim={aim!r}`."
