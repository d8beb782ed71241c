"""How much a comparison tries, and the runs under default settings that this comes to."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from graphwright_rewriters.isolation import sandbox
from graphwright_rewriters.verify.checks.judge import Case, Judge
from graphwright_rewriters.verify.checks.nans import NanRule
from graphwright_rewriters.verify.deployed.check import DeployedCheck, Measure
from graphwright_rewriters.verify.deployed.jobs import DEPLOYED_RUNTIMES, Loader, loaders_for
from graphwright_rewriters.verify.deployed.models import Deployment
from graphwright_rewriters.verify.deployed.warm_up import WarmUp
from graphwright_rewriters.verify.pair import Pair
from graphwright_rewriters.verify.terms import Terms

_ASSIGNED_CONSTANTS = (
    "To save memory, TensorFlow was given the largest tables and matrices as variables. Loading "
    "them as the constants that they are takes over ten times their size."
)


@dataclass(frozen=True)
class Effort:
    trials: int
    loaders: Sequence[Loader]
    is_small: bool
    """Whether the model is quick enough to load that each runtime tries every loader."""
    budget: sandbox.Budget
    terms: Terms


def start_deployed(
    pair: Pair,
    judge: Judge,
    cases: list[Case],
    effort: Effort,
    time_left: Callable[[], float],
    *,
    nan_rule: NanRule | None,
    measure: Measure | None,
) -> DeployedCheck:
    cases = list(map(pair.from_first_draws, cases)) if pair.is_random else cases
    second = pair.as_deployed(1)
    if second.assigned_constants:
        pair.plan.notes.append(_ASSIGNED_CONSTANTS)
    deployment = Deployment(
        pair.title,
        functools.partial(pair.as_deployed, 0),
        second,
        lambda: effort.budget._replace(seconds=max(time_left(), 0.1)),
        may_need_xla=effort.terms.may_need_xla,
    )
    loaders = {
        runtime: loaders_for(second, effort.loaders, runtime, is_small=effort.is_small)
        for runtime in DEPLOYED_RUNTIMES
    }
    warm_up = WarmUp.of(pair.sides, pair.entry, pair.plan)
    return DeployedCheck(
        judge,
        deployment,
        cases,
        loaders,
        nan_rule=nan_rule,
        warm_up=warm_up,
        measure=measure,
    )
