"""Replaying a SavedModel's warm-up requests. If one fails, the model server does not load it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import tensorflow as tf

from graphwright_rewriters.isolation.session import RunError
from graphwright_rewriters.runtimes.base import Request
from graphwright_rewriters.verify.deployed.jobs import MODEL_SERVER, Loader, Runtime
from graphwright_rewriters.verify.deployed.models import Deployment
from graphwright_rewriters.verify.interface.plan import Plan
from graphwright_rewriters.verify.interface.signatures import Entry, Names
from graphwright_rewriters.verify.state.side import Side
from graphwright_rewriters.verify.verdicts import DifferentError, UnverifiableError

_PURPOSE = "warm-up"


class WarmUp(NamedTuple):
    """Each model's own requests for one signature."""

    first: list[Request]
    second: list[Request]

    @classmethod
    def of(cls, sides: tuple[Side, Side], entry: Entry, plan: Plan) -> WarmUp | None:
        second = list(_requests(sides[1], entry.second, plan))
        return cls(list(_requests(sides[0], entry.first, plan)), second) if second else None

    def replay(self, deployment: Deployment, runtime: Runtime) -> None:
        """Raise if only the second model would fail to load."""
        played = deployment.start_second(_PURPOSE, runtime, [Loader.SERVER], self.second).result()
        ((loader, answers),) = deployment.with_xla_if_due(
            _PURPOSE, runtime, self.second, played
        ).items()
        error = next((answer for answer in answers if isinstance(answer, RunError)), None)
        if error is None:
            return
        if error.is_exhausted:
            reason = f"The warm-up requests cannot be run within the budget: {error}."
            raise UnverifiableError(reason, interrupted=True)
        own = deployment.run_first(_PURPOSE, runtime, loader, self.first)[0] if self.first else []
        problem = f"a warm-up request fails, so TensorFlow Serving would not load it: {error}"
        if not any(isinstance(answer, RunError) for answer in own):
            raise DifferentError(detail=f"in the second, {problem}", runtime=MODEL_SERVER)
        deployment.notes[f"In the second model as in the first, {problem}."] = None


def _requests(side: Side, names: Names, plan: Plan) -> Iterator[Request]:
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
