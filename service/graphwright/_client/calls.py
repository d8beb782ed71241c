"""A call's way from its caller's models to a backend, and from the answer to its outputs.

The Python functions and the commands all take this way.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from google.protobuf.message import Message

from graphwright._client.backend import Backend
from graphwright._client.interrupts import finishing_on_interrupt
from graphwright._client.local import LocalBackend
from graphwright._client.options import AnyPath, Arguments
from graphwright._client.remote import RemoteBackend
from graphwright._client.result import Result, result_of
from graphwright._client.samples import difference_file
from graphwright._client.spelling import Spelling, as_keyword, errors_respelled, respell_all
from graphwright._files import keras
from graphwright._files.disk import read_plugins
from graphwright._files.forms import form_for
from graphwright._files.model_files import gather, refuse_checkpoint, unread_beside
from graphwright._files.outputs import Outputs
from graphwright._files.urls import Place, Url, place_of
from graphwright._transport.wire import Files
from graphwright._workers.worker import Progress
from graphwright_protos._messages.serializing import serialize_in_pieces
from graphwright_protos.errors import InvalidInputError, VerificationError, invalid_option
from graphwright_protos.v1.report_pb2 import Diff, Inspection, Profile, Report, Verification
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.support import buffers
from graphwright_rewriters.support.plugins import Plugin

AnyModel = Message | bytes | Mapping[str, bytes] | AnyPath | keras.KerasModel

_PLACES = (str, os.PathLike, Url)


class Invocation:
    """One call. Making it refuses its outputs, before any work, if they cannot be written."""

    def __init__(
        self,
        given: Arguments,
        *models: AnyModel | Url | None,
        backend: Backend | None = None,
        spelling: Spelling = as_keyword,
    ) -> None:
        """A `backend` that is open already takes the place of `given.server`."""
        self.given, self._models, self._spelling = given, models, spelling
        self._server = backend or given.server
        self.outputs = outputs_for(given, models, [given.report, given.save_difference])
        self.has_saved_difference = False
        self._options = given.options
        if given.output and not given.options.form:
            self._options = replace(given.options, form=form_for(given.output))

    def rewrite(self, progress: Progress | None = None) -> tuple[Files, Report]:
        with self._backend(will_verify=self._options.verify != "off") as backend:
            try:
                files, report = backend.rewrite(self._files(backend), self._options, progress)
            except VerificationError as error:
                self._save_difference(error.verification)
                raise
        return files, self._completed(report)

    def tune(self, progress: Progress | None = None) -> tuple[Files, Report]:
        with self._backend(will_verify=True) as backend:
            model = self._files(backend)
            if self.given.output:
                self.outputs.foresee(self.given.output, model)
            with finishing_on_interrupt() as finishing:
                files, report = backend.tune(model, self._options, progress, finishing)
        return files, self._completed(report)

    def verify(self) -> Verification:
        with self._backend(will_verify=True) as backend:
            verdict = backend.verify(self._files(backend), self._files(backend, 1), self._options)
        self._save_difference(verdict)
        respell_all(verdict, self._spelling)
        return verdict

    def profile(self, progress: Progress | None = None) -> Profile:
        with self._backend() as backend:
            first = self._files(backend)
            second = {} if self._models[1] is None else self._files(backend, 1)
            profile = backend.profile(first, second, self._options, progress)
        respell_all(profile, self._spelling)
        return profile

    def inspect(self) -> Inspection:
        with self._backend() as backend:
            return backend.inspect(self._files(backend), self._options)

    def diff(self) -> Diff:
        with self._backend() as backend:
            return backend.diff(self._files(backend), self._files(backend, 1), self._options)

    def result(self, files: Files, report: Report) -> Result:
        """What a Python caller gets. It is also written, if the call has an output."""
        model, output = self._models[0], self.given.output
        if output:
            self.outputs.write_model(output, files, {})
        message_type = (
            type(model) if isinstance(model, Message) and not self._options.form else None
        )
        return result_of(files, report, message_type, is_written=output is not None)

    @contextlib.contextmanager
    def _backend(self, *, will_verify: bool = False) -> Iterator[Backend]:
        opened = backend_for(self._server, self.given.plugins, will_verify=will_verify)
        with errors_respelled(self._spelling), opened as backend:
            yield backend

    def _files(self, backend: Backend, number: int = 0) -> Files:
        """A checkpoint is the first model's."""
        checkpoint = None if number else self.given.checkpoint
        return to_files(
            self._models[number], checkpoint, backend.plugins, is_sent=bool(backend.address)
        )

    def _completed(self, report: Report) -> Report:
        for path in _paths_among(self._models):
            report.warnings.extend(unread_beside(path, self.given.checkpoint, report))
        respell_all(report, self._spelling)
        return report

    def _save_difference(self, verdict: Verification) -> None:
        saved = difference_file(verdict, self.given.save_difference)
        self.outputs.write(saved)
        self.has_saved_difference = bool(saved)


def outputs_for(
    given: Arguments, models: Sequence[object], places: Sequence[Place | None]
) -> Outputs:
    """`places` are those besides its `output`."""
    also_read = [*given.sample_files, *given.plugins]
    return Outputs(places, _paths_among(models), given.checkpoint, also_read, result=given.output)


@contextlib.contextmanager
def backend_for(
    server: Backend | str | None, plugins: Sequence[Path] = (), *, will_verify: bool = False
) -> Iterator[Backend]:
    loaded = plugins_for(server, plugins)
    if isinstance(server, str):
        with contextlib.closing(RemoteBackend(server)) as backend:
            yield backend
    else:
        yield server or LocalBackend(will_verify=will_verify, plugins=loaded)


def plugins_for(server: object, paths: Sequence[Path]) -> list[Plugin]:
    if server is not None and paths:
        raise invalid_option(
            "A request cannot load a plug-in. Leave out `plugins` here, and start the server with "
            "`graphwright serve --plugin FILE.py`. For Keras layers, leave out `server`."
        )
    return read_plugins(paths)


def _paths_among(models: Sequence[object]) -> list[Place]:
    return [place_of(model) for model in models if isinstance(model, _PLACES)]


def to_files(
    model: AnyModel | Url | None,
    checkpoint: Place | None = None,
    plugins: Sequence[Plugin] = (),
    *,
    is_sent: bool = False,
) -> Files:
    """With `is_sent` they are for a server, and need not be where a worker can read them."""
    if isinstance(model, Message):
        with buffers.Spool() as spool:
            keep = buffers.in_private_pages if is_sent else spool.add
            content = keep(serialize_in_pieces(model))
        return gather({f"the {model.DESCRIPTOR.name}": content}, checkpoint)
    if isinstance(model, Mapping):
        return gather(model, checkpoint, plugins)
    if isinstance(model, bytes):
        return gather({"the model": model}, checkpoint, plugins)
    if isinstance(model, _PLACES):
        return gather(place_of(model), checkpoint, plugins)
    if model is not None and keras.package_of(model):
        refuse_checkpoint(checkpoint)
        return keras.export_model(model)
    raise InvalidInputError(
        ErrorReason.UNSUPPORTED_FORMAT,
        f"The model is a {type(model).__name__}. Pass a GraphDef, a Keras model, a file's bytes "
        "or a path; a tf.Graph gives its GraphDef through `as_graph_def()`.",
    )
