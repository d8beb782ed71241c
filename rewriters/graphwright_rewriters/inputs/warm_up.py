"""The requests of a model's own warm-up file, as samples that nobody has to give."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import Sample
from graphwright_rewriters.formats.serving.warm_up import SessionRun
from graphwright_rewriters.inputs.supplied import Feed, Inputs, read_sample


def carried_feeds(calls: Iterable[SessionRun], inputs: Inputs) -> list[Feed]:
    """One for each distinct request that has all of these inputs. Its rows fit any batch size.

    A request that is for other inputs is passed over, since the user has not asked for it.
    """
    needed = {name for name, spec in inputs.items() if not spec.has_default}
    own, alike = dict[bytes, Sample](), dict[bytes, Sample]()
    for call in calls:
        by_tensor = {name.removesuffix(":0"): value for name, value in call.feeds.items()}
        by_key = {n: call.inputs[i.alias] for n, i in inputs.items() if i.alias in call.inputs}
        for found, given in ((own, by_tensor), (alike, by_key)):
            tensors = {name: given[name].SerializeToString() for name in inputs if name in given}
            if tensors and needed <= tensors.keys():
                sample = Sample(tensors=tensors, is_batch=True, is_spare=bool(found))
                sample.name = f"warm-up request {call.number}"
                found.setdefault(b"".join(tensors.values()), sample)
    feeds = []
    # A signature with no request of its own, such as the twin in a Keras export, borrows them.
    for sample in (own or alike).values():
        with contextlib.suppress(InvalidInputError):
            feeds += read_sample(inputs, sample)
    return feeds
