"""The comparison on empty inputs, on which many of TensorFlow's kernels fail, hang or crash."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from graphwright_rewriters.execution.runtime import RunError
from graphwright_rewriters.support import sandbox
from graphwright_rewriters.verify.comparing.pair import Pair
from graphwright_rewriters.verify.inputs.trials import Trial
from graphwright_rewriters.verify.interface.plan import Group
from graphwright_rewriters.verify.judging.judge import Case, Judge
from graphwright_rewriters.verify.judging.plain import TrialCheck
from graphwright_rewriters.verify.verdicts import UnverifiableError

_MAX_GROUPS = 4
# Given an empty input, some of these hand back memory that they never wrote.
_GRADIENTS_OF_WINDOWS = r"BackpropFilter|(Pool|Resize|LRN)\w*Grad"


def compare_on_empties(
    pair: Pair, judge: Judge, plain: TrialCheck, trials: Iterable[Trial]
) -> Iterator[Case]:
    """Gives the cases in which the first model has an answer, and raises if the second differs."""
    if pair.runners[0].executable.has_op(_GRADIENTS_OF_WINDOWS):
        return
    groups = [group for group in pair.plan.groups if group.required][:_MAX_GROUPS]
    for number, trial in enumerate(trials):
        for place, group in enumerate(groups):
            try:
                with sandbox.survivable((pair.title, "first")):
                    case = _case(pair, group, trial)
            except sandbox.CrashedError:
                pair.plan.notes.append("The first model crashes TensorFlow on an empty input.")
                return
            if case is None:
                continue
            try:
                with sandbox.survivable((pair.title, "second", number, place)):
                    plain.compare(case)
            except sandbox.CrashedError:
                raise judge.failure(case, RunError.crash(), plain.runtime) from None
            except UnverifiableError:
                pair.restart()  # The first model has no one answer to it.
            else:
                yield case


def _case(pair: Pair, group: Group, trial: Trial) -> Case | None:
    request = pair.request(group, trial)
    expected = pair.expect(group, request, is_doubtful=True)
    return None if expected is None else Case(trial, request, expected, pair.reference.short_wait)
