"""The Python calls on any backend: from paths and messages to files, and back."""

from __future__ import annotations

import os
from collections.abc import Mapping

from google.protobuf.message import Message

from graphwright._client.backend import Backend
from graphwright._client.interrupting import finishing_on_interrupt
from graphwright._client.result import Result, result_of
from graphwright._client.samples import difference_file
from graphwright._files.checkpoints import checkpoint_paths, unused_checkpoint
from graphwright._files.gathering import gather
from graphwright._files.publishing import write_all
from graphwright._files.urls import Place, Url, place_of
from graphwright._files.writing import check_outputs, form_for, lay_out, refuse_keras_name
from graphwright._transport.wire import Files
from graphwright_protos._messages.serializing import serialize_in_pieces
from graphwright_protos.errors import InvalidInputError, VerificationError
from graphwright_protos.v1.report_pb2 import Profile, Report, Verification
from graphwright_protos.v1.rewriter_pb2 import (
    ErrorReason,
    Form,
    ProfileOptions,
    RewriteOptions,
    TuneOptions,
    VerifyOptions,
)
from graphwright_rewriters.support import buffers

AnyPath = str | os.PathLike[str]
AnyModel = Message | bytes | Mapping[str, bytes] | AnyPath

_PLACES = (str, os.PathLike, Url)


def verify_on(
    backend: Backend,
    before: AnyModel,
    after: AnyModel,
    checkpoint: Place | None,
    options: VerifyOptions,
    save_difference: AnyPath | None,
) -> Verification:
    difference = as_path(save_difference)
    if difference:
        options.check.keep_difference = True
        check_outputs([difference], paths_among(before, after, *checkpoint_paths(checkpoint)))
    verification = backend.verify(to_files(before, checkpoint), to_files(after), options)
    write_all(difference_file(verification, difference))
    return verification


def rewrite_on(
    backend: Backend,
    model: AnyModel,
    checkpoint: Place | None,
    options: RewriteOptions,
    output: AnyPath | None,
    save_difference: AnyPath | None,
) -> Result:
    sources = paths_among(model, *checkpoint_paths(checkpoint))
    difference = as_path(save_difference)
    if difference:
        options.check.keep_difference = True
    if output is not None:
        options.form = form_for(place_of(output))
    if targets := paths_among(output, difference):
        check_outputs(targets, sources)
    try:
        files, report = backend.rewrite(to_files(model, checkpoint), options)
    except VerificationError as error:
        write_all(difference_file(error.verification, difference))
        raise
    if checkpoint is None and isinstance(model, str | os.PathLike):
        report.warnings.extend(unused_checkpoint(place_of(model), report.diff.before))
    return _delivered(files, report, model, options.form, output, sources)


def tune_on(
    backend: Backend,
    model: AnyModel,
    checkpoint: Place | None,
    options: TuneOptions,
    output: AnyPath | None,
) -> Result:
    sources = paths_among(model, *checkpoint_paths(checkpoint))
    given = to_files(model, checkpoint)
    if output is not None:
        options.form = form_for(place_of(output))
        check_outputs([place_of(output)], sources)
        refuse_keras_name(given, place_of(output))
    with finishing_on_interrupt() as finishing:
        files, report = backend.tune(given, options, finishing=finishing)
    return _delivered(files, report, model, options.form, output, sources)


def profile_on(
    backend: Backend,
    model: AnyModel,
    other: AnyModel | None,
    checkpoint: Place | None,
    options: ProfileOptions,
) -> Profile:
    second = {} if other is None else to_files(other)
    return backend.profile(to_files(model, checkpoint), second, options)


def _delivered(
    files: Files,
    report: Report,
    model: AnyModel,
    form: Form.ValueType,
    output: AnyPath | None,
    sources: list[Place],
) -> Result:
    if output is not None:
        contents = lay_out(files, place_of(output))
        check_outputs(contents, sources)
        write_all(contents)
    message_type = type(model) if isinstance(model, Message) and not form else None
    return result_of(files, report, message_type, is_written=output is not None)


def as_path(argument: AnyPath | None) -> Place | None:
    return None if argument is None else place_of(argument)


def paths_among(*arguments: object) -> list[Place]:
    return [place_of(argument) for argument in arguments if isinstance(argument, _PLACES)]


def to_files(model: AnyModel | Url, checkpoint: Place | None = None) -> Files:
    if isinstance(model, Message):
        with buffers.Spool() as spool:
            content = spool.add(serialize_in_pieces(model))
        return gather({f"the {model.DESCRIPTOR.name}": content}, checkpoint)
    if isinstance(model, Mapping):
        return gather(model, checkpoint)
    if isinstance(model, bytes):
        return gather({"the model": model}, checkpoint)
    if isinstance(model, _PLACES):
        return gather(place_of(model), checkpoint)
    raise InvalidInputError(
        ErrorReason.UNSUPPORTED_FORMAT,
        f"The model is a {type(model).__name__}. Pass a GraphDef, a file's bytes or a path; "
        "a tf.Graph gives its GraphDef through `as_graph_def()`.",
    )
