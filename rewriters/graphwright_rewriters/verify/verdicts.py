"""The ways in which a check ends, and the words for them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

from graphwright_protos.v1.report_pb2 import Difference, RuntimeResult, Verification
from graphwright_rewriters.inputs.trials import Trial
from graphwright_rewriters.support.phrases import counted
from graphwright_rewriters.support.sample_messages import write_npz
from graphwright_rewriters.targets import Target
from graphwright_rewriters.verify.accuracy import approximation, set_errors

MAX_UNMOVED = 20
_MAX_OTHERS = 10


class UnverifiableError(Exception):
    """The check can give no answer. The message says why, and what to supply."""

    def __init__(self, reason: str, *, interrupted: bool = False) -> None:
        super().__init__(reason)
        self.interrupted = interrupted


class DifferentError(Exception):
    """The models are shown to differ, on a trial if it took one."""

    def __init__(self, trial: Trial | None = None, **fields: str) -> None:
        super().__init__()
        self.trial = trial
        self.loader = ""
        """What had loaded the second model, in a runtime that has several."""
        self.difference = Difference(input=trial.describe() if trial else "", sample=b"", **fields)


def not_verified(reason: str, *, interrupted: bool = False) -> Verification:
    return Verification(
        verdict=Verification.VERDICT_NOT_VERIFIED, reason=reason, interrupted=interrupted
    )


def on_target(verdict: Verification, target: Target) -> Verification:
    """In place. Agreement here shows nothing of a target that this machine cannot stand in for."""
    agrees = verdict.verdict in (Verification.VERDICT_EQUIVALENT, Verification.VERDICT_APPROXIMATE)
    if agrees and (obstacle := target.obstacle_here()):
        found = verdict.reason if verdict.accuracy.outputs else "The models agreed."
        verdict.verdict = Verification.VERDICT_NOT_VERIFIED
        verdict.reason = f"{obstacle} It was tried on the CPU here. {found}"
    return verdict


def verdict_of(
    error: UnverifiableError | DifferentError,
    runtimes: Iterable[RuntimeResult] = (),
    *,
    keep_difference: bool = False,
) -> Verification:
    """The verdict of a check that ended early, with what its runtimes had shown by then."""
    if isinstance(error, UnverifiableError):
        verdict = not_verified(str(error), interrupted=error.interrupted)
        verdict.runtimes.extend(entry for entry in runtimes if entry.trials)
        return verdict
    difference = _with_sample(error, keep_difference)
    subject = f"{difference.output!r} differs" if difference.output else "The models differ"
    verdict = Verification(
        verdict=Verification.VERDICT_DIFFERENT,
        reason=f"{subject}: {difference.detail}.",
        difference=difference,
        runtimes=(e for e in runtimes if e.trials and e.name != difference.runtime),
    )
    if difference.runtime:
        if verdict.runtimes:
            verdict.reason = f"With {difference.runtime}, {verdict.reason}"
        entry = verdict.runtimes.add(
            name=difference.runtime, outcome=RuntimeResult.OUTCOME_DIFFERED
        )
        entry.loaders.extend(filter(None, [error.loader]))
    return verdict


def second_fails(symptom: str, trial: Trial | None = None, **fields: str) -> DifferentError:
    return DifferentError(trial, detail=f"only the second model fails: {symptom}", **fields)


class FatalFailure(NamedTuple):
    """The verdict if the second model ends the checker's process. Every run prepares one."""

    difference: Difference
    """Its detail is to be followed by the symptom."""
    title: str
    symptom: str = ""

    @classmethod
    def of(cls, error: DifferentError, title: str = "", *, keep_difference: bool = False) -> Self:
        return cls(_with_sample(error, keep_difference), title)

    def verdict(self) -> Verification:
        error = DifferentError()
        error.difference.CopyFrom(self.difference)
        error.difference.detail += self.symptom
        return titled(verdict_of(error), self.title)


def _with_sample(error: DifferentError, is_wanted: bool) -> Difference:
    if is_wanted and error.trial and error.trial.inputs:
        error.difference.sample = write_npz(error.trial.inputs)
    return error.difference


def titled(verdict: Verification, title: str) -> Verification:
    """The verdict on one of a model's signatures or saved functions, as one on the model."""
    if title:
        verdict.reason = f"In {title}: {verdict.reason}"
    return verdict


def combined(verdicts: Mapping[str, Verification], signatures: int) -> Verification:
    """One verdict for a model, from those on its signatures and saved functions, by title."""
    parts = verdicts.values()
    for wanted in (Verification.VERDICT_DIFFERENT, Verification.VERDICT_NOT_VERIFIED):
        for title, verdict in verdicts.items():
            if verdict.verdict == wanted:
                others = [(t, v) for t, v in verdicts.items() if v is not verdict]
                if wanted == Verification.VERDICT_NOT_VERIFIED:
                    verdict.notes.extend(f"In {t}: {v.reason}" for t, v in others[:_MAX_OTHERS])
                return titled(verdict, title)
    whole = Verification(
        verdict=Verification.VERDICT_EQUIVALENT,
        trials=sum(part.trials for part in parts),
        sample_trials=sum(part.sample_trials for part in parts),
        near_ties=sum(part.near_ties for part in parts),
        max_error=max(part.max_error for part in parts),
        max_relative_error=max(part.max_relative_error for part in parts),
        unmoved_outputs=[name for part in parts for name in part.unmoved_outputs][:MAX_UNMOVED],
        notes=dict.fromkeys(note for part in parts for note in part.notes),
        runtimes=_joined(entry for part in parts for entry in part.runtimes),
    )
    if any(part.verdict == Verification.VERDICT_APPROXIMATE for part in parts):
        whole.verdict = Verification.VERDICT_APPROXIMATE
        whole.accuracy.on_real_inputs = all(part.accuracy.on_real_inputs for part in parts)
        if whole.accuracy.on_real_inputs:  # Signatures share their samples.
            whole.trials = whole.sample_trials = max(part.trials for part in parts)
        whole.accuracy.held_back_rows = max(part.accuracy.held_back_rows for part in parts)
        set_errors(
            whole,
            (error for part in parts for error in part.accuracy.outputs),
            (error for part in parts for error in part.accuracy.held_back),
        )
        whole.reason = approximation(whole)
        return whole
    counts = (("signature", signatures), ("saved function", len(verdicts) - signatures))
    scope = " and ".join(counted(count, noun) for noun, count in counts if count)
    whole.reason = agreement(whole, f" over {scope}")
    return whole


def _joined(entries: Iterable[RuntimeResult]) -> list[RuntimeResult]:
    joined: dict[str, RuntimeResult] = {}
    for entry in entries:
        total = joined.setdefault(entry.name, RuntimeResult(name=entry.name))
        total.outcome = max(total.outcome, entry.outcome)
        total.trials += entry.trials
        total.loaders[:] = dict.fromkeys([*total.loaders, *entry.loaders])
        total.lost_nans.extend(entry.lost_nans)
        total.max_error = max(total.max_error, entry.max_error)
    return list(joined.values())


def agreement(result: Verification, scope: str = "") -> str:
    real = f", {result.sample_trials} on real samples" if result.sample_trials else ""
    error = result.max_relative_error
    size = f"{error:.2g} of an output's scale" if error else "0"
    return (
        f"They agreed in {counted(result.trials, 'trial')}{scope}{real}; at ordinary inputs the "
        f"largest error was {size}."
    )
