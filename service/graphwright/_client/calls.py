"""The Python calls on any backend: from paths and messages to files, and back."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from google.protobuf.message import Message

from graphwright._client.backend import Backend
from graphwright._client.interrupts import finishing_on_interrupt
from graphwright._client.options import Check, samples_of
from graphwright._client.result import Result, result_of
from graphwright._client.samples import difference_file, sample_paths
from graphwright._files import keras
from graphwright._files.forms import form_for
from graphwright._files.model_files import gather, refuse_checkpoint, unread_beside
from graphwright._files.outputs import Outputs
from graphwright._files.urls import Place, Url, place_of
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
from graphwright_rewriters.support.plugins import Plugin

AnyPath = str | os.PathLike[str]
AnyModel = Message | bytes | Mapping[str, bytes] | AnyPath | keras.KerasModel

_PLACES = (str, os.PathLike, Url)


def verify_on(
    backend: Backend,
    before: AnyModel,
    after: AnyModel,
    checkpoint: Place | None,
    options: VerifyOptions,
    save_difference: AnyPath | None,
    also_read: Sequence[Place],
) -> Verification:
    difference = as_path(save_difference)
    options.check.keep_difference = difference is not None
    outputs = Outputs([difference], paths_among(before, after), checkpoint, also_read)
    files = to_files(before, checkpoint, backend.plugins), to_files(after, None, backend.plugins)
    verification = backend.verify(*files, options)
    outputs.write(difference_file(verification, difference))
    return verification


def rewrite_on(
    backend: Backend,
    model: AnyModel,
    checkpoint: Place | None,
    options: RewriteOptions,
    output: AnyPath | None,
    save_difference: AnyPath | None,
    also_read: Sequence[Place] = (),
) -> Result:
    place, difference = as_path(output), as_path(save_difference)
    options.check.keep_difference = difference is not None
    if place:
        options.form = form_for(place)
    outputs = Outputs([place, difference], paths_among(model), checkpoint, also_read)
    try:
        files, report = backend.rewrite(to_files(model, checkpoint, backend.plugins), options)
    except VerificationError as error:
        outputs.write(difference_file(error.verification, difference))
        raise
    for path in paths_among(model):
        report.warnings.extend(unread_beside(path, checkpoint, report))
    return _delivered(files, report, model, options.form, place, outputs)


def tune_on(
    backend: Backend,
    model: AnyModel,
    checkpoint: Place | None,
    options: TuneOptions,
    output: AnyPath | None,
    also_read: Sequence[Place],
) -> Result:
    place = as_path(output)
    outputs = Outputs([place], paths_among(model), checkpoint, also_read)
    given = to_files(model, checkpoint, backend.plugins)
    if place:
        options.form = form_for(place)
        outputs.foresee(place, given)
    with finishing_on_interrupt() as finishing:
        files, report = backend.tune(given, options, finishing=finishing)
    for path in paths_among(model):
        report.warnings.extend(unread_beside(path, checkpoint, report))
    return _delivered(files, report, model, options.form, place, outputs)


def profile_on(
    backend: Backend,
    model: AnyModel,
    other: AnyModel | None,
    checkpoint: Place | None,
    options: ProfileOptions,
) -> Profile:
    second = {} if other is None else to_files(other, None, backend.plugins)
    return backend.profile(to_files(model, checkpoint, backend.plugins), second, options)


def _delivered(
    files: Files,
    report: Report,
    model: AnyModel,
    form: Form.ValueType,
    output: Place | None,
    outputs: Outputs,
) -> Result:
    if output:
        outputs.write_model(output, files, {})
    message_type = type(model) if isinstance(model, Message) and not form else None
    return result_of(files, report, message_type, is_written=output is not None)


def as_path(argument: AnyPath | None) -> Place | None:
    return None if argument is None else place_of(argument)


def paths_among(*arguments: object) -> list[Place]:
    return [place_of(argument) for argument in arguments if isinstance(argument, _PLACES)]


def files_read(check: Check | None, plugins: Sequence[AnyPath] = ()) -> list[Place]:
    """Those that a call reads besides its models."""
    listed = [plugins] if isinstance(plugins, _PLACES) else plugins
    return [*sample_paths(samples_of(check)), *paths_among(*listed)]


def to_files(
    model: AnyModel | Url, checkpoint: Place | None = None, plugins: Sequence[Plugin] = ()
) -> Files:
    if isinstance(model, Message):
        with buffers.Spool() as spool:
            content = spool.add(serialize_in_pieces(model))
        return gather({f"the {model.DESCRIPTOR.name}": content}, checkpoint)
    if isinstance(model, Mapping):
        return gather(model, checkpoint, plugins)
    if isinstance(model, bytes):
        return gather({"the model": model}, checkpoint, plugins)
    if isinstance(model, _PLACES):
        return gather(place_of(model), checkpoint, plugins)
    if keras.package_of(model):
        refuse_checkpoint(checkpoint)
        return keras.export_model(model)
    raise InvalidInputError(
        ErrorReason.UNSUPPORTED_FORMAT,
        f"The model is a {type(model).__name__}. Pass a GraphDef, a Keras model, a file's bytes "
        "or a path; a tf.Graph gives its GraphDef through `as_graph_def()`.",
    )
