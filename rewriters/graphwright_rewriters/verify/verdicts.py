"""The ways in which a check ends early."""

from __future__ import annotations

from collections.abc import Sequence

from graphwright_protos.v1.report_pb2 import Difference, Verification

_NAMES_SHOWN = 3


class UnverifiableError(Exception):
    """The check can give no answer. The message says why, and what to supply."""


class DifferentError(Exception):
    """The models are shown to differ."""

    def __init__(self, **fields: str) -> None:
        super().__init__()
        self.difference = Difference(**fields)


def not_verified(reason: str) -> Verification:
    return Verification(verdict=Verification.VERDICT_NOT_VERIFIED, reason=reason)


def different(difference: Difference) -> Verification:
    subject = f"{difference.output!r} differs" if difference.output else "The models differ"
    return Verification(
        verdict=Verification.VERDICT_DIFFERENT,
        reason=f"{subject}: {difference.detail}.",
        difference=difference,
    )


def quoted(names: Sequence[str]) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(map(repr, names[:_NAMES_SHOWN]))
    hidden = len(names) - _NAMES_SHOWN
    return f"{shown} and {hidden:,} more" if hidden > 0 else shown
