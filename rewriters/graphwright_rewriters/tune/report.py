"""What the report of a tuned model says about the search."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from graphwright_protos.v1.report_pb2 import Aim, Candidate, Gains, Report, Tuning, Verification
from graphwright_protos.v1.rewriter_pb2 import Form
from graphwright_rewriters.formats import IRKind
from graphwright_rewriters.options import Options
from graphwright_rewriters.targets import PLATFORMS, Feature, Target
from graphwright_rewriters.tune.search import GreedySearch
from graphwright_rewriters.tune.search_space import lossy_steps
from graphwright_rewriters.tune.selection import Selection
from graphwright_rewriters.tune.standings import ORIGINAL
from graphwright_rewriters.tune.task import profile_of
from graphwright_rewriters.tune.timing.harness import Harness

_BETTER = {
    "latency": "is {} times as quick as the original",
    "start": "gives its first result {} times as soon as the original",
    "memory": "takes {} times less memory than the original",
}
_WORSE = {
    "latency": "as long for a call",
    "start": "as long to give its first result",
    "memory": "as much memory",
}
_UNCHANGED = Verification(
    verdict=Verification.VERDICT_EQUIVALENT, reason="It is the original, with nothing changed."
)


def add_tuning(
    report: Report,
    options: Options,
    search: GreedySearch | None,
    selection: Selection,
    harness: Harness,
    *,
    interrupted: bool,
) -> None:
    """The report is that of the rewrite which gave the result."""
    rows = search.rows if search else [Candidate(name=ORIGINAL)]
    won = selection.winner.row if selection.winner else rows[0]
    rows[0].verification.CopyFrom(_UNCHANGED)
    won.status, won.detail = Candidate.STATUS_WON, ""
    report.verification.CopyFrom(won.verification)
    report.profile.machine.CopyFrom(harness.machine())
    if search and search.standings.original.start.first_calls:
        records = {ORIGINAL: [search.standings.original]}
        if pairs := selection.pairs:
            records = {ORIGINAL: [old for old, _ in pairs], won.name: [new for _, new in pairs]}
        report.profile.CopyFrom(profile_of(search.task, harness, records))
    report.profile.target = str(options.target)
    report.profile.notes.extend(selection.notes)
    tuning = report.tuning
    tuning.aim, tuning.interrupted = Aim.Value(f"AIM_{options.aim.upper()}"), interrupted
    tuning.candidates.extend(rows)
    tuning.winner, tuning.pipeline = won.name, won.pipeline
    tuning.reason = _reason(report, won, options.aim, had_time=bool(search and search.had_time))
    tuning.seconds = harness.seconds - harness.until_end
    check = options.check
    tuning.MergeFrom(Tuning(max_error=check.max_error, min_agreement=check.min_agreement))
    if search and (note := untried(options, search.task.ir_kind)):
        tuning.notes.append(note)
    if report.profile.HasField("gains"):
        report.warnings.extend(_prices(report.profile.gains))


def untried(options: Options, ir_kind: IRKind) -> str:
    """One line on what a target or a budget would add here, or on why the budget added nothing."""
    target, has_budget = options.target, options.check.has_budget
    if ir_kind is IRKind.HLO:
        return "An HLO module has no lossy candidates, so the budget adds nothing." * has_budget
    here = [each for each in map(Target.named, PLATFORMS) if not each.obstacle_here()][-1]
    with_target = f"`target={str(here.with_xla() if target.has(Feature.XLA) else here)!r}`"
    is_lite = options.form == Form.FORM_TFLITE
    if has_budget:
        if is_lite or target.has(Feature.ONEDNN):
            return ""
        lack = f"The target {target} has no kernels for bfloat16 or int8, so neither was tried."
        return lack + f" On this machine, give {with_target}." * here.has(Feature.ONEDNN)
    has_more = target.is_default and here.has(Feature.ONEDNN) and not is_lite
    steps = lossy_steps(replace(options, target=here) if has_more else options)
    lossy = f"budget such as `check.max_error=0.02` would add {' and '.join(s.name for s in steps)}"
    if has_more:
        kernels = f"On this machine, {with_target} would add oneDNN's kernels"
        return f"{kernels}, and with it a {lossy}." if steps else f"{kernels}."
    return f"A {lossy}." if steps else ""


def _reason(report: Report, won: Candidate, aim: str, *, had_time: bool) -> str:
    interrupted = report.tuning.interrupted
    if won.name == ORIGINAL:
        if interrupted:
            return "The search was ended before any candidate beat the original."
        if not had_time:
            return "Time ran out before any candidate was shown to be better. Raise `max_seconds`."
        return "No candidate was both verified and clearly better than the original."
    if not report.profile.HasField("gains"):
        why = "The search was ended" if interrupted else "Time ran out"
        claim = _BETTER[aim].format(f"about {won.gain:.1f}")
        return f"It {claim}. {why} before a fresh round could confirm that."
    gain = getattr(report.profile.gains, aim)
    claim = _BETTER[aim].format(f"{gain.times:.2f}")
    reason = f"In a fresh round it {claim} (between {gain.low:.2f} and {gain.high:.2f})."
    others = {other: getattr(report.profile.gains, other) for other in _BETTER if gain.is_noise}
    wins = [_BETTER[other].format(f"{g.times:.2f}") for other, g in others.items() if g.low > 1]
    return reason + f" That is within the noise, but it {', and '.join(wins)}." * bool(wins)


def _prices(gains: Gains) -> Iterator[str]:
    for aim, price in _WORSE.items():
        if (gain := getattr(gains, aim)).high < 1:
            yield (
                f"It takes {1 / gain.times:.1f} times {price} as the original. To tune for that "
                f"instead, give `aim={aim!r}`."
            )
