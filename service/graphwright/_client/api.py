"""The public functions and classes."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from google.protobuf.message import Message

from graphwright._client.backend import Backend, local_backend
from graphwright._client.channel import Connection
from graphwright._client.options import (
    Check,
    Names,
    check_options,
    choice_of,
    rewrite_options,
    verify_options,
)
from graphwright._client.remote import RemoteBackend
from graphwright._client.samples import difference_file
from graphwright._disk import check_outputs, form_for, lay_out, read_model, write_all
from graphwright._wire import Files
from graphwright_protos._serializing import serialize
from graphwright_protos.errors import InvalidInputError, VerificationError
from graphwright_protos.v1.report_pb2 import Diff, Inspection, Report, Verification
from graphwright_protos.v1.rewriter_pb2 import (
    ErrorReason,
    Limits,
    ListPassesResponse,
    RewriteOptions,
    VerifyOptions,
)

_Path = str | os.PathLike[str]
_Model = Message | bytes | Files | _Path
_Verify = Literal["auto", "require", "off"]


@dataclass(frozen=True)
class Result:
    """What a rewrite returns."""

    model: Any = field(repr=False)
    """The rewritten model: a message for a message, a dict for a folder of files, or else bytes."""
    report: Report
    """What changed, what each pass did, and the verdict."""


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
    output: _Path | None = None,
    save_difference: _Path | None = None,
) -> Result:
    """Rewrite a model in this process. The model that is passed in is not changed.

    Args:
        model: A `GraphDef` or an HLO message, the bytes of a model file, or the path of a
            file or a SavedModel. A model of several files may also be a dict of them, by name.
        pipeline: Passes and presets, such as `"prune clone_constants(max_elements=3)"`.
            None is the default preset, and `""` runs no pass.
        inputs: Tensors that callers feed, besides the placeholders.
        outputs: Tensors that callers fetch, and ops that they run. By default, those of the
            signatures, or else the nodes that nothing consumes.
        verify: `"auto"` checks the result where it can, `"require"` refuses a result that cannot
            be checked, and `"off"` skips the check.
        check: Samples, shapes, tolerances and a budget for the check.
        tags: Which MetaGraph of a SavedModel to take.
        signatures: Which signatures to take. By default, all.
        output: Also write the result here. Its suffix picks the form, as at the command line.
        save_difference: If the models differ on some input, write it here, as an `.npz` file that
            serves as a sample.

    Raises:
        ModelsDifferError: The result computes something else, so there is none.
        GraphwrightError: Any other failure, as one of its subclasses.
    """
    choice = choice_of(tags, signatures)
    options = rewrite_options(pipeline, inputs, outputs, verify, check_options(check), choice)
    return _rewrite(
        local_backend(will_verify=verify != "off"), model, options, output, save_difference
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
    save_difference: _Path | None = None,
) -> Verification:
    """Run two models on the same inputs, and give the verdict. Arguments are as for `rewrite`."""
    choice = choice_of(tags, signatures)
    options = verify_options(inputs, outputs, check_options(check), choice)
    return _verify(local_backend(will_verify=True), before, after, options, save_difference)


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
        output: _Path | None = None,
        save_difference: _Path | None = None,
    ) -> Result:
        """Rewrite a model on the server. Arguments and errors are as for `graphwright.rewrite`."""
        choice = choice_of(tags, signatures)
        options = rewrite_options(pipeline, inputs, outputs, verify, check_options(check), choice)
        return _rewrite(self._backend, model, options, output, save_difference)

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
        save_difference: _Path | None = None,
    ) -> Verification:
        """Compare two models on the server, as `graphwright.verify` does here."""
        choice = choice_of(tags, signatures)
        options = verify_options(inputs, outputs, check_options(check), choice)
        return _verify(self._backend, before, after, options, save_difference)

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
    options: VerifyOptions,
    save_difference: _Path | None,
) -> Verification:
    difference = None if save_difference is None else Path(save_difference)
    if difference:
        options.check.keep_difference = True
        check_outputs([difference], _paths(before, after))
    verification = backend.verify(_to_files(before), _to_files(after), options)
    write_all(difference_file(verification, difference))
    return verification


def _rewrite(
    backend: Backend,
    model: _Model,
    options: RewriteOptions,
    output: _Path | None,
    save_difference: _Path | None,
) -> Result:
    sources = _paths(model)
    difference = None if save_difference is None else Path(save_difference)
    if difference:
        options.check.keep_difference = True
    if output is not None:
        options.form = form_for(Path(output))
    if targets := _paths(output, difference):
        check_outputs(targets, sources)
    try:
        files, report = backend.rewrite(_to_files(model), options)
    except VerificationError as error:
        write_all(difference_file(error.verification, difference))
        raise
    if output is not None:
        contents = lay_out(files, Path(output))
        check_outputs(contents, sources)
        write_all(contents)
    if len(files) > 1 or next(iter(files)).startswith("saved_model."):
        return Result(dict(files), report)
    [(name, content)] = files.items()
    if isinstance(model, Message) and not options.form and not name.endswith(".mlir"):
        return Result(type(model).FromString(content), report)
    return Result(content, report)


def _paths(*arguments: object) -> list[Path]:
    return [Path(argument) for argument in arguments if isinstance(argument, str | os.PathLike)]


def _to_files(model: _Model) -> Files:
    if isinstance(model, Message):
        return {f"the {model.DESCRIPTOR.name}": serialize(model)}
    if isinstance(model, Mapping):
        return model
    if isinstance(model, bytes):
        return {"the model": model}
    if isinstance(model, str | os.PathLike):
        return read_model(Path(model))
    raise InvalidInputError(
        ErrorReason.UNSUPPORTED_FORMAT,
        f"The model is a {type(model).__name__}. Pass a GraphDef, a file's bytes or a path; "
        "a tf.Graph gives its GraphDef through `as_graph_def()`.",
    )
