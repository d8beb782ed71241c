"""The public functions and classes."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, Self

from google.protobuf.message import Message

from graphwright._client.backend import Backend
from graphwright._client.channel import Connection
from graphwright._client.local import LocalBackend
from graphwright._client.options import (
    Check,
    Names,
    check_options,
    choice_of,
    rewrite_options,
    verify_options,
)
from graphwright._client.remote import RemoteBackend
from graphwright._client.result import Result, result_of
from graphwright._client.samples import difference_file
from graphwright._files.checkpoints import checkpoint_paths, unused_checkpoint
from graphwright._files.gathering import gather
from graphwright._files.writing import check_outputs, form_for, lay_out, write_all
from graphwright._transport.wire import Files
from graphwright_protos._messages.serializing import serialize_in_pieces
from graphwright_protos.errors import InvalidInputError, VerificationError
from graphwright_protos.v1.report_pb2 import Diff, Inspection, Verification
from graphwright_protos.v1.rewriter_pb2 import (
    ErrorReason,
    Limits,
    ListPassesResponse,
    RewriteOptions,
    VerifyOptions,
)
from graphwright_rewriters.support import buffers

_Path = str | os.PathLike[str]
_Model = Message | bytes | Mapping[str, bytes] | _Path
_Verify = Literal["auto", "require", "off"]


def rewrite(
    model: _Model,
    pipeline: str | None = None,
    *,
    inputs: Names = (),
    outputs: Names = (),
    verify: _Verify = "auto",
    check: Check | None = None,
    tags: Names = (),
    signatures: Names = (),
    checkpoint: _Path | None = None,
    output: _Path | None = None,
    save_difference: _Path | None = None,
    warm_up: bool = False,
) -> Result:
    """Rewrite a model on this machine. The model that is passed in is not changed.

    Args:
        model: A `GraphDef` or an HLO message, the bytes of a model file, or the path of a
            file or a SavedModel. A model of several files may also be a dict of them, by name.
            A Keras file comes back as a SavedModel.
        pipeline: Passes and presets, such as `"prune clone_constants(max_elements=3)"`.
            None is the default preset, and `""` runs no pass.
        inputs: Tensors that callers feed, besides the placeholders, by name or signature key.
        outputs: Tensors that callers fetch, in the same way, and ops that they run. By default,
            those of the signatures, or else the nodes that nothing consumes.
        verify: `"auto"` checks the result where it can, `"require"` refuses a result that cannot
            be checked, and `"off"` skips the check.
        check: Samples, shapes, tolerances and a budget for the check.
        tags: Which MetaGraph of a SavedModel to take.
        signatures: Which signatures to take. By default, all.
        checkpoint: The prefix or folder of a checkpoint with the values of the variables of a
            GraphDef or a `.meta` file. A GraphDef then comes back frozen.
        output: Also write the result here. Its suffix picks the form, as at the command line.
        save_difference: If the models differ on some input, write it here, as an `.npz` file that
            serves as a sample.
        warm_up: Give a SavedModel TensorFlow Serving's warm-up file, made from `check.samples`.

    Raises:
        ModelsDifferError: The result computes something else, so there is none.
        GraphwrightError: Any other failure, as one of its subclasses.
    """
    choice = choice_of(tags, signatures)
    options = rewrite_options(
        pipeline, inputs, outputs, verify, check_options(check), choice, warm_up=warm_up
    )
    return _rewrite(
        LocalBackend(will_verify=verify != "off"),
        model,
        _path(checkpoint),
        options,
        output,
        save_difference,
    )


def verify(
    before: _Model,
    after: _Model,
    *,
    inputs: Names = (),
    outputs: Names = (),
    check: Check | None = None,
    tags: Names = (),
    signatures: Names = (),
    checkpoint: _Path | None = None,
    save_difference: _Path | None = None,
) -> Verification:
    """Run two models on the same inputs, and give the verdict.

    Arguments are as for `rewrite`. The checkpoint is the first model's.
    """
    choice = choice_of(tags, signatures)
    options = verify_options(inputs, outputs, check_options(check), choice)
    return _verify(
        LocalBackend(will_verify=True), before, after, _path(checkpoint), options, save_difference
    )


class Client:
    """A connection to a Graphwright server at `HOST:PORT`. Threads may share one.

    Calls take turns among the addresses of a host, or of a list with commas. They are retried when
    a server is unavailable, and wait when its queue is full.
    """

    def __init__(self, address: str, connection: Connection | None = None) -> None:
        self._backend = RemoteBackend(address, connection)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection."""
        self._backend.close()

    def rewrite(
        self,
        model: _Model,
        pipeline: str | None = None,
        *,
        inputs: Names = (),
        outputs: Names = (),
        verify: _Verify = "auto",
        check: Check | None = None,
        tags: Names = (),
        signatures: Names = (),
        checkpoint: _Path | None = None,
        output: _Path | None = None,
        save_difference: _Path | None = None,
        warm_up: bool = False,
    ) -> Result:
        """Rewrite a model on the server. Arguments and errors are as for `graphwright.rewrite`."""
        choice = choice_of(tags, signatures)
        options = rewrite_options(
            pipeline, inputs, outputs, verify, check_options(check), choice, warm_up=warm_up
        )
        return _rewrite(self._backend, model, _path(checkpoint), options, output, save_difference)

    def verify(
        self,
        before: _Model,
        after: _Model,
        *,
        inputs: Names = (),
        outputs: Names = (),
        check: Check | None = None,
        tags: Names = (),
        signatures: Names = (),
        checkpoint: _Path | None = None,
        save_difference: _Path | None = None,
    ) -> Verification:
        """Compare two models on the server, as `graphwright.verify` does here."""
        choice = choice_of(tags, signatures)
        options = verify_options(inputs, outputs, check_options(check), choice)
        return _verify(self._backend, before, after, _path(checkpoint), options, save_difference)

    def inspect(self, model: _Model, *, tags: Names = (), signatures: Names = ()) -> Inspection:
        """Describe a model: its inputs, likely outputs, ops, weights, functions and devices."""
        return self._backend.inspect(_to_files(model), choice_of(tags, signatures))

    def diff(self, before: _Model, after: _Model, *, tags: Names = ()) -> Diff:
        """Compare the structure of two models."""
        return self._backend.diff(_to_files(before), _to_files(after), choice_of(tags, ()))

    def passes(self) -> ListPassesResponse:
        """The passes and presets that the server offers."""
        return self._backend.list_passes()

    def limits(self) -> Limits:
        """The limits that the server holds a request to."""
        return self._backend.limits()


def _verify(
    backend: Backend,
    before: _Model,
    after: _Model,
    checkpoint: Path | None,
    options: VerifyOptions,
    save_difference: _Path | None,
) -> Verification:
    difference = _path(save_difference)
    if difference:
        options.check.keep_difference = True
        check_outputs([difference], _paths(before, after, *checkpoint_paths(checkpoint)))
    verification = backend.verify(_to_files(before, checkpoint), _to_files(after), options)
    write_all(difference_file(verification, difference))
    return verification


def _rewrite(
    backend: Backend,
    model: _Model,
    checkpoint: Path | None,
    options: RewriteOptions,
    output: _Path | None,
    save_difference: _Path | None,
) -> Result:
    sources = _paths(model, *checkpoint_paths(checkpoint))
    difference = _path(save_difference)
    if difference:
        options.check.keep_difference = True
    if output is not None:
        options.form = form_for(Path(output))
    if targets := _paths(output, difference):
        check_outputs(targets, sources)
    try:
        files, report = backend.rewrite(_to_files(model, checkpoint), options)
    except VerificationError as error:
        write_all(difference_file(error.verification, difference))
        raise
    if checkpoint is None and isinstance(model, str | os.PathLike):
        report.warnings.extend(unused_checkpoint(Path(model), report.diff.before))
    if output is not None:
        contents = lay_out(files, Path(output))
        check_outputs(contents, sources)
        write_all(contents)
    message_type = type(model) if isinstance(model, Message) and not options.form else None
    return result_of(files, report, message_type, is_written=output is not None)


def _path(argument: _Path | None) -> Path | None:
    return None if argument is None else Path(argument)


def _paths(*arguments: object) -> list[Path]:
    return [Path(argument) for argument in arguments if isinstance(argument, str | os.PathLike)]


def _to_files(model: _Model, checkpoint: Path | None = None) -> Files:
    if isinstance(model, Message):
        with buffers.Spool() as spool:
            content = spool.add(serialize_in_pieces(model))
        return gather({f"the {model.DESCRIPTOR.name}": content}, checkpoint)
    if isinstance(model, Mapping):
        return gather(model, checkpoint)
    if isinstance(model, bytes):
        return gather({"the model": model}, checkpoint)
    if isinstance(model, str | os.PathLike):
        return gather(Path(model), checkpoint)
    raise InvalidInputError(
        ErrorReason.UNSUPPORTED_FORMAT,
        f"The model is a {type(model).__name__}. Pass a GraphDef, a file's bytes or a path; "
        "a tf.Graph gives its GraphDef through `as_graph_def()`.",
    )
