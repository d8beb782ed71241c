"""Making TensorFlow Serving's warm-up requests from a request's samples."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto

from graphwright_protos.errors import InvalidInputError, LimitError
from graphwright_protos.v1.report_pb2 import Verification
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, RewriteOptions, Sample
from graphwright_rewriters.models import Model, Result
from graphwright_rewriters.models.kinds.saved_model import SavedModelFolder
from graphwright_rewriters.models.serving import warm_up
from graphwright_rewriters.support.wording import quoted
from graphwright_rewriters.verify.inputs.supplied import read_sample, sample_labels
from graphwright_rewriters.verify.inputs.values import Input
from graphwright_rewriters.verify.verdicts import UNUSED_SAMPLE

_Request = tuple[str, dict[str, TensorProto]]


def check_request(model: Model, options: RewriteOptions, *, lowers: bool) -> None:
    if not isinstance(model, SavedModelFolder) or options.form or lowers:
        problem = "Only a SavedModel takes warm-up requests. Give one, and write it to a folder."
    elif not options.check.samples:
        problem = "Warm-up requests are made from real inputs. Give some with --sample."
    else:
        return
    raise InvalidInputError(ErrorReason.INVALID_OPTION, problem)


def with_requests(before: Model, after: Result, options: RewriteOptions) -> Result:
    """The result, with a request for each sample and each signature that takes it."""
    assert isinstance(before, SavedModelFolder) and isinstance(after, SavedModelFolder)
    samples = zip(options.check.samples, sample_labels(options.check), strict=True)
    requests = [found for pair in samples for found in _requests(before, after, *pair)]
    if len(requests) > warm_up.MAX_REQUESTS:
        raise LimitError(
            ErrorReason.LIMIT_EXCEEDED,
            f"The samples make {len(requests):,} warm-up requests, and TensorFlow Serving takes "
            f"{warm_up.MAX_REQUESTS:,}. Give fewer.",
        )
    files = {**after.other_files, warm_up.FILE_NAME: warm_up.write(requests)}
    return replace(after, other_files=files)


def check_verdict(verdict: Verification) -> None:
    """A request that fails would keep the server from loading the model."""
    for note in (note for note in verdict.notes if UNUSED_SAMPLE in note):
        raise InvalidInputError(
            ErrorReason.INVALID_SAMPLE, f"{note} It cannot be a warm-up request, so leave it out."
        )


def _requests(
    before: SavedModelFolder, after: SavedModelFolder, sample: Sample, label: str
) -> list[_Request]:
    requests, problems = [], []
    for key, _, _ in after.signatures:
        try:
            requests.append((key, dict(_inputs(before, after, key, sample, label))))
        except InvalidInputError as error:
            problems.append(f" For {key!r}: {error}")
    if not requests:
        raise InvalidInputError(
            ErrorReason.INVALID_SAMPLE,
            f"{label} makes no warm-up request for any signature.{''.join(problems[:3])}",
        )
    return requests


def _inputs(
    before: SavedModelFolder, after: SavedModelFolder, key: str, sample: Sample, label: str
) -> Iterator[tuple[str, TensorProto]]:
    signature, earlier = after.meta.signature_def[key], before.meta.signature_def.get(key)
    # A sample is of the original, and so may have inputs that have been pinned since.
    infos = {**(earlier.inputs if earlier else {}), **signature.inputs}
    inputs = {
        alias: Input(
            info.name.removesuffix(":0"),
            np.dtype(tf.as_dtype(info.dtype).as_numpy_dtype),
            warm_up.declared_shape(info),
            alias,
            has_default=alias in signature.defaults,
        )
        for alias, info in sorted(infos.items())
        if info.name and info.dtype and tf.as_dtype(info.dtype).is_numpy_compatible
    }
    values = read_sample({target.name: target for target in inputs.values()}, sample, label)
    given = {
        alias: values[target.name] for alias, target in inputs.items() if target.name in values
    }
    if missing := sorted(signature.inputs.keys() - given.keys() - signature.defaults.keys()):
        message = f"It lacks {quoted(missing)}. Save every input in one .npz file."
        raise InvalidInputError(ErrorReason.INVALID_SAMPLE, message)
    for alias in signature.inputs.keys() & given.keys():
        yield alias, tf.make_tensor_proto(given[alias], signature.inputs[alias].dtype)
