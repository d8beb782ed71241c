"""Intermediate tensors: the values that they have in the reference, on one input."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import Sample
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.inputs.supplied import read_samples
from graphwright_rewriters.isolation.session import RunError
from graphwright_rewriters.options import Check, Options
from graphwright_rewriters.runtimes.base import Request
from graphwright_rewriters.support.sample_messages import (
    write_npz,
)
from graphwright_rewriters.verify.checks.first_difference import fetch, fetchable
from graphwright_rewriters.verify.pair import Pair
from graphwright_rewriters.verify.verdicts import DifferentError, UnverifiableError
from graphwright_rewriters.verify.workloads import paired_with_itself

_SECONDS = 60


class InnerValues:
    def __init__(self, pair: Pair | None = None, inputs: Mapping[str, Array] = {}) -> None:
        self._pair, self._inputs, self._known = pair, dict(inputs), dict(inputs)
        self._tensors = fetchable(pair.sides[0], pair.runners[0], pair.plan.outputs) if pair else {}

    def as_sample(self, tensors: Mapping[str, str]) -> bytes:
        """With a tensor's value under each key. It lacks those inside a loop or a branch."""
        missing = [n for n in tensors.values() if n not in self._known and n in self._tensors]
        if self._pair and missing:
            with contextlib.suppress(RunError):
                wanted, request = [self._tensors[n] for n in missing], Request(self._inputs, [])
                found = fetch(self._pair.runners[0], request, wanted, _SECONDS)
                self._known.update(zip(missing, found, strict=True))
        return write_npz({k: self._known[n] for k, n in tensors.items() if n in self._known})


@contextlib.contextmanager
def inner_values(model: GraphModel, sample: bytes) -> Iterator[InnerValues]:
    """Without a sample, or if the graph does not run, no value is known."""
    check, values = Check(samples=[Sample(npz=sample)]), InnerValues()
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(UnverifiableError, DifferentError, InvalidInputError):
            if sample:
                pairs = stack.enter_context(paired_with_itself(model, Options(), _SECONDS))
                pair = pairs.pair_for(0)
                stack.callback(pair.restart)
                values = InnerValues(pair, read_samples(pair.plan.inputs, check)[0].values)
        yield values
