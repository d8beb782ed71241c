"""A verdict in words, and in the terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.text import Text

from graphwright._display.text import plain
from graphwright_protos.v1.report_pb2 import OutputError, RuntimeResult, Verification
from graphwright_rewriters.support.phrases import counted, percent

_OUTPUTS_SHOWN = 20
VERDICTS = {
    Verification.VERDICT_EQUIVALENT: ("equivalent", "bold green"),
    Verification.VERDICT_DIFFERENT: ("different", "bold red"),
    Verification.VERDICT_NOT_VERIFIED: ("not verified", "bold yellow"),
    Verification.VERDICT_APPROXIMATE: ("approximate", "bold cyan"),
}
_OUTCOMES = {
    RuntimeResult.OUTCOME_AGREED: "agreed",
    RuntimeResult.OUTCOME_BOTH_WRONG: "the first model goes wrong too",
    RuntimeResult.OUTCOME_DIFFERED: "differed",
    RuntimeResult.OUTCOME_MEASURED: "measured",
    RuntimeResult.OUTCOME_UNKNOWN: "nothing was shown",
}


def _runtimes(verification: Verification) -> Iterator[str]:
    for runtime in verification.runtimes:
        outcome = _OUTCOMES[runtime.outcome]
        if runtime.outcome in (RuntimeResult.OUTCOME_AGREED, RuntimeResult.OUTCOME_MEASURED):
            outcome += f" in {counted(runtime.trials, 'trial')}"
        if runtime.loaders:
            outcome += f" ({'; '.join(runtime.loaders)})"
        yield f"With {runtime.name}: {outcome}"


def _errors(errors: Sequence[OutputError]) -> Iterator[str]:
    for error in errors[:_OUTPUTS_SHOWN]:
        parts = ["its shape changed in some runs"] * error.changed_shape
        if error.max_error or not error.choices:
            largest, usual = percent(error.max_relative_error), percent(error.rms_relative_error)
            share = f"{largest} of its scale or of a small slice's"
            parts.append(f"off by {error.max_error:.3g} at most, by {share}, and by {usual} RMS")
        if error.HasField("agreement"):
            rows = counted(error.choices, "row")
            parts.append(f"the top choice agrees in {percent(error.agreement)} of {rows}")
        place = f" of {error.signature}" if error.signature else ""
        yield f"{error.name}{place}: {'; '.join(parts)}"
    if len(errors) > _OUTPUTS_SHOWN:
        yield f"... and {counted(len(errors) - _OUTPUTS_SHOWN, 'more output')}"


def _accuracy(verification: Verification) -> Iterator[str]:
    accuracy = verification.accuracy
    yield from _errors(accuracy.outputs)
    if accuracy.held_back:
        yield f"On the {counted(accuracy.held_back_rows, 'row')} held back from calibration:"
        yield from (f"  {line}" for line in _errors(accuracy.held_back))
    if kept := accuracy.kept_weights:
        yield f"Kept in float to meet the budget, the most sensitive first ({len(kept):,}):"
        yield from (f"  {name}" for name in kept)


def details(verification: Verification) -> Iterator[str]:
    """The lines under a verdict."""
    yield from _accuracy(verification)
    yield from _runtimes(verification)
    difference = verification.difference
    for label, value in (
        ("Input", difference.input),
        ("First node that differs", difference.first_node),
        ("Pass at fault", difference.pass_name),
    ):
        if value:
            yield f"{label}: {value}"
    yield from (f"Note: {note}" for note in verification.notes)


def show_verification(verification: Verification) -> Iterator[Text]:
    verdict = VERDICTS[verification.verdict]
    yield Text.assemble("Verdict: ", verdict, ". ", plain(verification.reason))
    yield from (plain(f"  {line}") for line in details(verification))
