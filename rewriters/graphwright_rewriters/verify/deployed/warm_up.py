"""Replaying a SavedModel's warm-up requests. If one fails, the model server does not load it."""

from __future__ import annotations

from collections.abc import Iterator

import tensorflow as tf

from graphwright_rewriters.runtimes.base import Request
from graphwright_rewriters.verify.deployed.models import MODEL_SERVER, SECOND, DeployedPair, Setting
from graphwright_rewriters.verify.interface.plan import CheckPlan
from graphwright_rewriters.verify.interface.signatures import TensorNames
from graphwright_rewriters.verify.state.side import Side
from graphwright_rewriters.verify.verdicts import DifferentError, UnverifiableError

_PURPOSE = "warm-up"


def replay_warm_up(models: DeployedPair, setting: Setting) -> None:
    """Make each model's own requests for one signature. Raise if only the second would not load."""
    pair = models.pair
    if not (requests := list(_requests(pair.sides[1], pair.entry.second, pair.plan))):
        return
    result = models.run(SECOND, _PURPOSE, setting, requests)
    setting, result = models.with_xla_if_due(_PURPOSE, setting, requests, result)
    if not (error := next(iter(result.errors), None)):
        return
    if error.is_exhausted:
        reason = f"The warm-up requests cannot be run within the budget: {error}."
        raise UnverifiableError(reason, interrupted=True)
    own = list(_requests(pair.sides[0], pair.entry.first, pair.plan))
    problem = f"a warm-up request fails, so TensorFlow Serving would not load it: {error}"
    if not (own and models.run_first(_PURPOSE, setting, own).errors):
        raise DifferentError(detail=f"in the second, {problem}", runtime=MODEL_SERVER)
    models.notes[f"In the second model as in the first, {problem}."] = None


def _requests(side: Side, names: TensorNames, plan: CheckPlan) -> Iterator[Request]:
    """Those of the model's requests that come in by these names, for the outputs that can run."""
    inputs, outputs = (
        {name.removesuffix(":0"): label for label, name in tensors.items()}
        for tensors in (names.inputs, names.outputs)
    )
    needed = {label for label, tensor in side.fed.items() if tensor.node.op == "Placeholder"}
    for call in side.loaded.warm_up_calls:
        fed = {inputs.get(name.removesuffix(":0"), ""): value for name, value in call.feeds.items()}
        labels = (outputs.get(name.removesuffix(":0")) for name in call.fetches)
        fetched = [label for label in labels if label and label in plan.outputs]
        if fetched and "" not in fed and needed <= fed.keys():
            values = {label: tf.make_ndarray(value) for label, value in fed.items()}
            yield Request(values, fetched, side.written(fetched))
