"""The comparison on empty inputs, on which many of TensorFlow's kernels fail, hang or crash."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from graphwright_rewriters.inputs.trials import Trial
from graphwright_rewriters.verify.checks.judge import Case
from graphwright_rewriters.verify.checks.plain import TrialCheck
from graphwright_rewriters.verify.pair import Pair
from graphwright_rewriters.verify.verdicts import UnverifiableError

_MAX_GROUPS = 4
# Given an empty input, some of these hand back memory that they never wrote.
_GRADIENTS_OF_WINDOWS = r"BackpropFilter|(Pool|Resize|LRN)\w*Grad"


def compare_on_empties(pair: Pair, plain: TrialCheck, trials: Iterable[Trial]) -> Iterator[Case]:
    """Gives the cases in which the first model has an answer, and raises if the second differs."""
    if pair.runners[0].executable.has_op(_GRADIENTS_OF_WINDOWS):
        return
    groups = [group for group in pair.plan.groups if group.required][:_MAX_GROUPS]
    reference = pair.reference
    reference.has_crashed = False
    for trial in trials:
        for group in groups:
            request = pair.request(group, trial)
            expected = pair.expect(group, request, is_doubtful=True)
            if reference.has_crashed:
                pair.plan.notes.append("The first model crashes TensorFlow on an empty input.")
                return
            if expected is None:
                continue
            case = Case(trial, request, expected, reference.patience, reference.cost())
            try:
                plain.compare(case)
            except UnverifiableError:
                pair.restart()  # The first model has no one answer to it.
            else:
                yield case
