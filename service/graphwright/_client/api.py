"""The public functions and classes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self, Unpack

from graphwright._client import options
from graphwright._client.calls import AnyModel, Invocation
from graphwright._client.channel import Connection
from graphwright._client.keywords import (
    DiffKeywords,
    InspectKeywords,
    ProfileKeywords,
    RewriteKeywords,
    TuneKeywords,
    VerifyKeywords,
)
from graphwright._client.options import AnyPath, read_values, resolve
from graphwright._client.remote import RemoteBackend
from graphwright._client.result import Result
from graphwright._client.signatures import takes
from graphwright_protos.v1.report_pb2 import Diff, Inspection, Profile, Verification
from graphwright_protos.v1.rewriter_pb2 import Limits, ListPassesResponse


@takes(options.REWRITE)
def rewrite(
    model: AnyModel,
    pipeline: str | None = None,
    *,
    plugins: Sequence[AnyPath] = (),
    **keywords: Unpack[RewriteKeywords],
) -> Result:
    """Rewrite a model on this machine. The model that is passed in is not changed.

    Args:
        model: A `GraphDef` or an HLO message, the bytes of a model file, or the path of a
            file or a SavedModel. A model of several files may also be a dict of them, by name.
            A Keras file or a `keras.Model` comes back as a SavedModel.
        pipeline: Passes and presets, such as `"prune clone_constants(max_elements=3)"`.
            None is the default preset, and `""` runs no pass.
        plugins: Python files with passes that the pipeline may name, or a Keras file's own layers.

    Raises:
        ModelsDifferError: The result computes something else, so there is none.
        GraphwrightError: Any other failure, as one of its subclasses.
    """
    call = _call(None, {**keywords, "pipeline": pipeline, "plugins": plugins}, model)
    return call.result(*call.rewrite())


@takes(options.VERIFY)
def verify(
    before: AnyModel,
    after: AnyModel,
    *,
    plugins: Sequence[AnyPath] = (),
    **keywords: Unpack[VerifyKeywords],
) -> Verification:
    """Run two models on the same inputs, and give the verdict. Arguments are as for `rewrite`."""
    return _call(None, {**keywords, "plugins": plugins}, before, after).verify()


@takes(options.PROFILE)
def profile(
    model: AnyModel,
    other: AnyModel | None = None,
    *,
    plugins: Sequence[AnyPath] = (),
    **keywords: Unpack[ProfileKeywords],
) -> Profile:
    """Time a model, or two in turns, each in new processes through its usual loader.

    The samples and shapes of `check` are timed, and its held values apply.

    Args:
        model: As for `rewrite`, or a TFLite file.
        other: A second model that takes the same inputs.
        plugins: As for `rewrite`.
    """
    return _call(None, {**keywords, "plugins": plugins}, model, other).profile()


@takes(options.TUNE)
def tune(
    model: AnyModel, *, plugins: Sequence[AnyPath] = (), **keywords: Unpack[TuneKeywords]
) -> Result:
    """Build, time and verify candidates on this machine, and give the best, or else the original.

    The samples and shapes of `check` are timed, and all of it is for verifying. No shape narrows
    the result. An `output` that ends in `.tflite` tunes for LiteRT. Ctrl-C ends the search with the
    best so far, and `report.tuning.interrupted` says so.

    With a budget in `check`, lossy candidates are tried too. They are calibrated and measured on
    the samples, and any shapes are timed in their place.
    """
    call = _call(None, {**keywords, "plugins": plugins}, model)
    return call.result(*call.tune())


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

    @takes(options.REWRITE)
    def rewrite(
        self, model: AnyModel, pipeline: str | None = None, **keywords: Unpack[RewriteKeywords]
    ) -> Result:
        """Rewrite a model on the server. Arguments and errors are as for `graphwright.rewrite`."""
        call = _call(self._backend, {**keywords, "pipeline": pipeline}, model)
        return call.result(*call.rewrite())

    @takes(options.VERIFY)
    def verify(
        self, before: AnyModel, after: AnyModel, **keywords: Unpack[VerifyKeywords]
    ) -> Verification:
        """Compare two models on the server, as `graphwright.verify` does here."""
        return _call(self._backend, keywords, before, after).verify()

    @takes(options.PROFILE)
    def profile(
        self, model: AnyModel, other: AnyModel | None = None, **keywords: Unpack[ProfileKeywords]
    ) -> Profile:
        """Time models on the server's machine, as `graphwright.profile` does here."""
        return _call(self._backend, keywords, model, other).profile()

    @takes(options.TUNE)
    def tune(self, model: AnyModel, **keywords: Unpack[TuneKeywords]) -> Result:
        """Tune a model for the server's machine, as `graphwright.tune` does here."""
        call = _call(self._backend, keywords, model)
        return call.result(*call.tune())

    @takes(options.INSPECT)
    def inspect(self, model: AnyModel, **keywords: Unpack[InspectKeywords]) -> Inspection:
        """Describe a model: its inputs, likely outputs, ops, weights, functions and devices."""
        return _call(self._backend, keywords, model).inspect()

    @takes(options.DIFF)
    def diff(self, before: AnyModel, after: AnyModel, **keywords: Unpack[DiffKeywords]) -> Diff:
        """Compare the structure of two models."""
        return _call(self._backend, keywords, before, after).diff()

    def passes(self) -> ListPassesResponse:
        """The passes and presets that the server offers."""
        return self._backend.list_passes()

    def limits(self) -> Limits:
        """The limits that the server holds a request to."""
        return self._backend.limits()


def _call(backend: RemoteBackend | None, keywords: Mapping[str, Any], *models: Any) -> Invocation:
    return Invocation(resolve(read_values(keywords)), *models, backend=backend)
