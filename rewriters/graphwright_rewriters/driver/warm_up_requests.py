"""Making TensorFlow Serving's warm-up requests from a request's samples.

One request that fails keeps the server from loading the model. So each is run on the result before
it is written, whether or not that is verified.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, MutableSequence
from dataclasses import replace

import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef

from graphwright_protos.errors import InvalidInputError, LimitError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Sample
from graphwright_rewriters.formats import Artifact, Model
from graphwright_rewriters.formats.interface.keys import DEFAULT_SIGNATURE
from graphwright_rewriters.formats.saved_model import SavedModelFolder
from graphwright_rewriters.formats.serving import warm_up
from graphwright_rewriters.formats.serving.warm_up import MisfitError
from graphwright_rewriters.graph.tensors import numpy_dtype
from graphwright_rewriters.inputs import samples, supplied
from graphwright_rewriters.inputs.trials import Trial
from graphwright_rewriters.inputs.values import InputSpec
from graphwright_rewriters.isolation.supervisor import Process, Role, StoppedError
from graphwright_rewriters.options import Check, Options
from graphwright_rewriters.support.phrases import quoted
from graphwright_rewriters.verify.pair import Pair
from graphwright_rewriters.verify.verdicts import DifferentError, UnverifiableError
from graphwright_rewriters.verify.workloads import paired_with_itself

_SECONDS = 120
_MAX_RUNS = 20
"""Of one file or data set."""

_Request = tuple[str, warm_up.Inputs]


def check_request(model: Model, options: Options, *, is_saved: bool) -> None:
    if not (isinstance(model, SavedModelFolder) and is_saved):
        problem = "Only a SavedModel takes warm-up requests. Give one, and write it to a folder."
    elif not options.check.samples:
        problem = "Warm-up requests are made from real inputs. Give some with `check.samples`."
    else:
        return
    raise InvalidInputError(ErrorReason.INVALID_OPTION, problem)


def with_requests(
    before: Model, after: Artifact, options: Options, warnings: MutableSequence[str]
) -> Artifact:
    """The result, with a request for each sample and each signature that answers it."""
    assert isinstance(before, SavedModelFolder) and isinstance(after, SavedModelFolder)
    # A sample is of the original, and so may have inputs that have been pinned since.
    gone = _input_names(before) - _input_names(after)
    given = list(samples.named(options.check))
    spares = [sample for sample in given if sample.is_batch and sample.is_spare]
    # Each request delays the server's start, and more of one shape warm nothing further.
    left_over = {sample.name for sample in spares[_MAX_RUNS:]}
    check = Check(samples=[_without(s, gone) for s in given if s.name not in left_over])
    seconds = options.check.max_seconds or _SECONDS
    try:
        with Process(Role("gw-warm-up")) as process:
            content, left_out = process.call(_file_for, after, check, seconds, seconds=seconds)
    except StoppedError as error:
        message = f"Trying the warm-up requests {error}. Raise `check.max_seconds`, or give fewer."
        raise InvalidInputError(ErrorReason.CANNOT_RUN, message) from None
    _check_other_meta_graphs(after, content)
    warnings.extend(left_out)
    return replace(after, other_files={**after.other_files, warm_up.FILE_NAME: content})


def _input_names(model: SavedModelFolder) -> set[str]:
    aliases = model.input_aliases
    return {*aliases, *(name for names in aliases.values() for name in names)}


def _without(sample: Sample, gone: set[str]) -> Sample:
    names = samples.input_names(sample)
    kept = [name for name in names if name.removesuffix(":0") not in gone]
    return samples.part_of(sample, kept or names)


def _check_other_meta_graphs(model: SavedModelFolder, content: bytes) -> None:
    """They share the file, and by default the server loads the one that is tagged `serve`."""
    for meta in model.saved_model.meta_graphs if model.saved_model else ():
        is_served = list(meta.meta_info_def.tags) == ["serve"]
        if is_served and (misfit := warm_up.misfit(content, meta.signature_def)):
            raise InvalidInputError(
                ErrorReason.INVALID_OPTION,
                f"The warm-up file would keep the MetaGraph tagged 'serve' from loading: {misfit}. "
                "Freeze the model with `inference`, which keeps one MetaGraph.",
            )


def _file_for(model: SavedModelFolder, check: Check, seconds: float) -> tuple[bytes, list[str]]:
    """The file, and a warning for each signature that takes a sample and has no request for it."""
    requests: defaultdict[str, list[_Request]] = defaultdict(list)
    problems: defaultdict[str, dict[str, str]] = defaultdict(dict)
    with paired_with_itself(model, Options(), seconds) as pairs:
        for number, own in enumerate(pairs.router.checks(check)):
            key = pairs.entries[number].key
            routed = [sample for sample in own.samples if sample.signature in ("", key)]
            others = [s for s in check.samples if s not in routed and _may_take(model, key, s)]
            for sample in (*routed, *others):
                try:
                    found = list(_requests(model, key, pairs.pair_for(number), sample))
                    requests[sample.name] += found
                except (MisfitError, InvalidInputError, UnverifiableError, DifferentError) as error:
                    if sample in routed:
                        untried = "It cannot be tried. " * isinstance(error, UnverifiableError)
                        problems[sample.name][key] = f"{untried}{error}".rstrip(". ")
    for name in (name for name in problems if name not in requests):
        reasons = "".join(f" For {key!r}: {why}." for key, why in [*problems[name].items()][:3])
        message = f"The sample {name} cannot be a warm-up request for any signature.{reasons}"
        raise InvalidInputError(ErrorReason.INVALID_SAMPLE, message)
    if (count := sum(map(len, requests.values()))) > warm_up.MAX_REQUESTS:
        raise LimitError(
            ErrorReason.LIMIT_EXCEEDED,
            f"The samples make {count:,} warm-up requests, and TensorFlow Serving takes "
            f"{warm_up.MAX_REQUESTS:,}. Give fewer.",
        )
    left_out = {
        key: f"The signature {key!r} has no warm-up request for the sample {name}. {why}."
        for name, reasons in problems.items()
        for key, why in reasons.items()
    }
    content = warm_up.write(request for found in requests.values() for request in found)
    return content, list(left_out.values())


def _may_take(model: SavedModelFolder, key: str, sample: Sample) -> bool:
    """A signature that declares the inputs in other shapes may fit the sample too."""
    is_open = not sample.signature and "" not in sample.strings
    return is_open and {"", *model.meta.signature_def[key].inputs} >= {*samples.input_names(sample)}


def _requests(model: SavedModelFolder, key: str, pair: Pair, sample: Sample) -> Iterator[_Request]:
    signature = model.meta.signature_def[key]
    written = sorted(pair.sides[0].written(pair.plan.outputs))
    if written and key not in (DEFAULT_SIGNATURE, sample.signature):
        raise MisfitError(
            f"It writes {quoted(written)}, so a request would change the model. For one anyway, "
            "give a REST request with this signature_name"
        )
    inputs = _inputs_of(signature, pair)
    for feed in supplied.read_sample(inputs, sample)[:_MAX_RUNS]:
        # Older servers know no defaults, so those are spelled out.
        given = dict(signature.defaults) | {
            spec.alias: tf.make_tensor_proto(value, signature.inputs[spec.alias].dtype)
            for spec, value in ((inputs[name], value) for name, value in feed.values.items())
        }
        if missing := sorted(signature.inputs.keys() - given.keys()):
            raise MisfitError(f"It lacks {quoted(missing)}. Give a value for each input")
        try:
            call = warm_up.call_for(signature, given)
        except MisfitError as error:
            raise MisfitError(f"The request {error}") from None
        _run(call, pair)
        yield key, given


def _inputs_of(signature: SignatureDef, pair: Pair) -> dict[str, InputSpec]:
    """As the signature declares them. The server wants even those that no output needs."""
    inputs = {}
    for alias, info in sorted(signature.inputs.items()):
        name, dtype = info.name.removesuffix(":0"), numpy_dtype(info.dtype)
        if not name or dtype is None:
            raise MisfitError(f"Its input {alias!r} is not one dense tensor, as a request needs")
        inputs[name] = replace(
            pair.plan.inputs.get(name, InputSpec(name, dtype, None)),
            shape=warm_up.declared_shape(info),
            alias=alias,
            has_default=alias in signature.defaults,
        )
    return inputs


def _run(call: warm_up.SessionRun, pair: Pair) -> None:
    fed = {name.removesuffix(":0"): value for name, value in call.feeds.items()}
    trial = Trial("", {name: tf.make_ndarray(fed[name]) for name in fed.keys() & pair.plan.inputs})
    if len(pair.plan.outputs) < len(call.fetches):
        raise UnverifiableError(" ".join(pair.plan.gaps))
    if any(pair.probe(group, trial) is None for group in pair.plan.groups):
        raise MisfitError(f"The result fails on it: {pair.reference.last_error}")
