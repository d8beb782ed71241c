"""A verdict in the terminal."""

from __future__ import annotations

from collections.abc import Iterator

from rich.text import Text

from graphwright._display.text import plain
from graphwright_protos.v1.report_pb2 import Verification

VERDICTS = {
    Verification.VERDICT_EQUIVALENT: ("equivalent", "bold green"),
    Verification.VERDICT_DIFFERENT: ("different", "bold red"),
    Verification.VERDICT_NOT_VERIFIED: ("not verified", "bold yellow"),
}


def show_verification(verification: Verification) -> Iterator[Text]:
    verdict, style = VERDICTS[verification.verdict]
    yield Text.assemble("Verdict: ", (verdict, style), ". ", plain(verification.reason))
    difference = verification.difference
    for label, value in (
        ("Input", difference.input),
        ("First node that differs", difference.first_node),
        ("Pass at fault", difference.pass_name),
    ):
        if value:
            yield plain(f"  {label}: {value}")
    yield from (plain(f"  Note: {note}") for note in verification.notes)
