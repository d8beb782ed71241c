"""A verdict in the terminal."""

from __future__ import annotations

from collections.abc import Iterator

from rich.text import Text

from graphwright._display.text import plain
from graphwright_protos.v1.report_pb2 import RuntimeResult, Verification

VERDICTS = {
    Verification.VERDICT_EQUIVALENT: ("equivalent", "bold green"),
    Verification.VERDICT_DIFFERENT: ("different", "bold red"),
    Verification.VERDICT_NOT_VERIFIED: ("not verified", "bold yellow"),
}
_OUTCOMES = {
    RuntimeResult.OUTCOME_AGREED: "agreed",
    RuntimeResult.OUTCOME_BOTH_WRONG: "the first model goes wrong too",
    RuntimeResult.OUTCOME_DIFFERED: "differed",
}


def describe_runtimes(verification: Verification) -> Iterator[str]:
    for runtime in verification.runtimes:
        # A newer server may give an outcome that this client does not know.
        outcome = _OUTCOMES.get(runtime.outcome, "nothing was shown")
        if runtime.outcome == RuntimeResult.OUTCOME_AGREED:
            outcome += f" in {runtime.trials} trial{'s' * (runtime.trials != 1)}"
        yield f"With {runtime.name}: {outcome}"


def show_verification(verification: Verification) -> Iterator[Text]:
    verdict, style = VERDICTS[verification.verdict]
    yield Text.assemble("Verdict: ", (verdict, style), ". ", plain(verification.reason))
    yield from (plain(f"  {line}") for line in describe_runtimes(verification))
    difference = verification.difference
    for label, value in (
        ("Input", difference.input),
        ("First node that differs", difference.first_node),
        ("Pass at fault", difference.pass_name),
    ):
        if value:
            yield plain(f"  {label}: {value}")
    yield from (plain(f"  Note: {note}") for note in verification.notes)
