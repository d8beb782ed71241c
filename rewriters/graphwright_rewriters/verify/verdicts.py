"""The ways in which a check ends early."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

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


def combined(verdicts: Mapping[str, Verification]) -> Verification:
    """One verdict for a model, from those on its signatures."""
    if len(verdicts) == 1:
        return next(iter(verdicts.values()))
    for wanted in (Verification.VERDICT_DIFFERENT, Verification.VERDICT_NOT_VERIFIED):
        for key, verdict in verdicts.items():
            if verdict.verdict == wanted:
                verdict.reason = f"In the signature {key!r}: {verdict.reason}"
                return verdict
    parts = verdicts.values()
    whole = Verification(
        verdict=Verification.VERDICT_EQUIVALENT,
        trials=sum(part.trials for part in parts),
        sample_trials=sum(part.sample_trials for part in parts),
        near_ties=sum(part.near_ties for part in parts),
        max_error=max(part.max_error for part in parts),
        max_relative_error=max(part.max_relative_error for part in parts),
        unmoved_outputs=[name for part in parts for name in part.unmoved_outputs][:20],
        notes=dict.fromkeys(note for part in parts for note in part.notes),
    )
    trials = f"{whole.trials} trials over {len(verdicts)} signatures"
    whole.reason = f"They agreed in {trials}; {largest_error(whole)}."
    return whole


def largest_error(verification: Verification) -> str:
    """Some trials have huge inputs, so only the error beside an output's scale tells anything."""
    error = verification.max_relative_error
    return (
        f"the largest error was {error:.2g} of an output's scale"
        if error
        else "the largest error was 0"
    )


def quoted(names: Sequence[str]) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(map(repr, names[:_NAMES_SHOWN]))
    hidden = len(names) - _NAMES_SHOWN
    return f"{shown} and {hidden:,} more" if hidden > 0 else shown
