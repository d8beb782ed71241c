"""The public functions and classes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, Self

from graphwright._client.calls import (
    AnyModel,
    AnyPath,
    as_path,
    files_read,
    profile_on,
    rewrite_on,
    to_files,
    tune_on,
    verify_on,
)
from graphwright._client.channel import Connection
from graphwright._client.local import LocalBackend
from graphwright._client.options import (
    Check,
    Names,
    Shapes,
    aim_of,
    check_options,
    choice_of,
    input_shapes,
    profile_options,
    rewrite_options,
    timing_options,
    verify_options,
)
from graphwright._client.remote import RemoteBackend
from graphwright._client.result import Result
from graphwright._files.disk import read_plugins
from graphwright_protos.v1.report_pb2 import Diff, Inspection, Profile, Verification
from graphwright_protos.v1.rewriter_pb2 import (
    Limits,
    ListPassesResponse,
    ProfileOptions,
    TuneOptions,
)

_Aim = Literal["latency", "start", "memory"]
_Verify = Literal["auto", "require", "off"]


def rewrite(
    model: AnyModel,
    pipeline: str | None = None,
    *,
    inputs: Names = (),
    outputs: Names = (),
    verify: _Verify = "auto",
    check: Check | None = None,
    tags: Names = (),
    signatures: Names = (),
    checkpoint: AnyPath | None = None,
    output: AnyPath | None = None,
    save_difference: AnyPath | None = None,
    warm_up: bool = False,
    explain: Names = (),
    plugins: Sequence[AnyPath] = (),
) -> Result:
    """Rewrite a model on this machine. The model that is passed in is not changed.

    Args:
        model: A `GraphDef` or an HLO message, the bytes of a model file, or the path of a
            file or a SavedModel. A model of several files may also be a dict of them, by name.
            A Keras file or a `keras.Model` comes back as a SavedModel.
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
        explain: Nodes, or patterns with `*` and `?`, whose history `report.explanations` gives.
        plugins: Python files with passes that the pipeline may name, or a Keras file's own layers.

    Raises:
        ModelsDifferError: The result computes something else, so there is none.
        GraphwrightError: Any other failure, as one of its subclasses.
    """
    choice = choice_of(tags, signatures)
    options = rewrite_options(
        pipeline,
        inputs,
        outputs,
        verify,
        check_options(check),
        choice,
        warm_up=warm_up,
        explain=explain,
    )
    return rewrite_on(
        LocalBackend(will_verify=verify != "off", plugins=read_plugins(plugins)),
        model,
        as_path(checkpoint),
        options,
        output,
        save_difference,
        files_read(check, plugins),
    )


def verify(
    before: AnyModel,
    after: AnyModel,
    *,
    inputs: Names = (),
    outputs: Names = (),
    check: Check | None = None,
    tags: Names = (),
    signatures: Names = (),
    checkpoint: AnyPath | None = None,
    save_difference: AnyPath | None = None,
    plugins: Sequence[AnyPath] = (),
) -> Verification:
    """Run two models on the same inputs, and give the verdict.

    Arguments are as for `rewrite`. The checkpoint is the first model's.
    """
    choice = choice_of(tags, signatures)
    options = verify_options(inputs, outputs, check_options(check), choice)
    return verify_on(
        LocalBackend(will_verify=True, plugins=read_plugins(plugins)),
        before,
        after,
        as_path(checkpoint),
        options,
        save_difference,
        files_read(check, plugins),
    )


def profile(
    model: AnyModel,
    other: AnyModel | None = None,
    *,
    check: Check | None = None,
    shapes: Shapes | Sequence[Shapes] = (),
    seconds: float | None = None,
    inputs: Names = (),
    outputs: Names = (),
    tags: Names = (),
    signatures: Names = (),
    checkpoint: AnyPath | None = None,
    plugins: Sequence[AnyPath] = (),
) -> Profile:
    """Time a model, or two in turns, each in new processes through its usual loader.

    Args:
        model: As for `rewrite`, or a TFLite file.
        other: A second model that takes the same inputs.
        check: Its samples and shapes are timed, and its held values apply.
        shapes: Further shapes to time on made-up values: a dict by input, or a list of those.
        seconds: The budget of time. By default, 60.

    The other arguments are as for `rewrite`. The checkpoint is the first model's.
    """
    options = _measure(check, shapes, seconds, inputs, outputs, tags, signatures)
    backend = LocalBackend(plugins=read_plugins(plugins))
    return profile_on(backend, model, other, as_path(checkpoint), options)


def tune(
    model: AnyModel,
    *,
    check: Check | None = None,
    shapes: Shapes | Sequence[Shapes] = (),
    seconds: float | None = None,
    aim: _Aim = "latency",
    inputs: Names = (),
    outputs: Names = (),
    tags: Names = (),
    signatures: Names = (),
    checkpoint: AnyPath | None = None,
    output: AnyPath | None = None,
    plugins: Sequence[AnyPath] = (),
) -> Result:
    """Build, time and verify candidates on this machine, and give the best, or else the original.

    Ctrl-C ends the search with the best so far, and `report.tuning.interrupted` says so.

    Args:
        check: Its samples and shapes are timed, and all of it is for verifying. No shape narrows
            the result.
        shapes: As for `profile`.
        seconds: The budget of time. By default, 300.
        aim: What to make small: `"latency"`, `"start"` or `"memory"`.

    The other arguments are as for `rewrite`. An `output` that ends in `.tflite` tunes for LiteRT.
    """
    measure = _measure(check, shapes, seconds, inputs, outputs, tags, signatures)
    options = TuneOptions(measure=measure, aim=aim_of(aim))
    return tune_on(
        LocalBackend(will_verify=True, plugins=read_plugins(plugins)),
        model,
        as_path(checkpoint),
        options,
        output,
        files_read(check, plugins),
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
        model: AnyModel,
        pipeline: str | None = None,
        *,
        inputs: Names = (),
        outputs: Names = (),
        verify: _Verify = "auto",
        check: Check | None = None,
        tags: Names = (),
        signatures: Names = (),
        checkpoint: AnyPath | None = None,
        output: AnyPath | None = None,
        save_difference: AnyPath | None = None,
        warm_up: bool = False,
        explain: Names = (),
    ) -> Result:
        """Rewrite a model on the server. Arguments and errors are as for `graphwright.rewrite`."""
        choice = choice_of(tags, signatures)
        options = rewrite_options(
            pipeline,
            inputs,
            outputs,
            verify,
            check_options(check),
            choice,
            warm_up=warm_up,
            explain=explain,
        )
        return rewrite_on(
            self._backend,
            model,
            as_path(checkpoint),
            options,
            output,
            save_difference,
            files_read(check),
        )

    def verify(
        self,
        before: AnyModel,
        after: AnyModel,
        *,
        inputs: Names = (),
        outputs: Names = (),
        check: Check | None = None,
        tags: Names = (),
        signatures: Names = (),
        checkpoint: AnyPath | None = None,
        save_difference: AnyPath | None = None,
    ) -> Verification:
        """Compare two models on the server, as `graphwright.verify` does here."""
        choice = choice_of(tags, signatures)
        options = verify_options(inputs, outputs, check_options(check), choice)
        return verify_on(
            self._backend,
            before,
            after,
            as_path(checkpoint),
            options,
            save_difference,
            files_read(check),
        )

    def profile(
        self,
        model: AnyModel,
        other: AnyModel | None = None,
        *,
        check: Check | None = None,
        shapes: Shapes | Sequence[Shapes] = (),
        seconds: float | None = None,
        inputs: Names = (),
        outputs: Names = (),
        tags: Names = (),
        signatures: Names = (),
        checkpoint: AnyPath | None = None,
    ) -> Profile:
        """Time models on the server's machine, as `graphwright.profile` does here."""
        options = _measure(check, shapes, seconds, inputs, outputs, tags, signatures)
        return profile_on(self._backend, model, other, as_path(checkpoint), options)

    def tune(
        self,
        model: AnyModel,
        *,
        check: Check | None = None,
        shapes: Shapes | Sequence[Shapes] = (),
        seconds: float | None = None,
        aim: _Aim = "latency",
        inputs: Names = (),
        outputs: Names = (),
        tags: Names = (),
        signatures: Names = (),
        checkpoint: AnyPath | None = None,
        output: AnyPath | None = None,
    ) -> Result:
        """Tune a model for the server's machine, as `graphwright.tune` does here."""
        measure = _measure(check, shapes, seconds, inputs, outputs, tags, signatures)
        options = TuneOptions(measure=measure, aim=aim_of(aim))
        return tune_on(
            self._backend, model, as_path(checkpoint), options, output, files_read(check)
        )

    def inspect(self, model: AnyModel, *, tags: Names = (), signatures: Names = ()) -> Inspection:
        """Describe a model: its inputs, likely outputs, ops, weights, functions and devices."""
        return self._backend.inspect(to_files(model), choice_of(tags, signatures))

    def diff(self, before: AnyModel, after: AnyModel, *, tags: Names = ()) -> Diff:
        """Compare the structure of two models."""
        return self._backend.diff(to_files(before), to_files(after), choice_of(tags, ()))

    def passes(self) -> ListPassesResponse:
        """The passes and presets that the server offers."""
        return self._backend.list_passes()

    def limits(self) -> Limits:
        """The limits that the server holds a request to."""
        return self._backend.limits()


def _measure(
    check: Check | None,
    shapes: Shapes | Sequence[Shapes],
    seconds: float | None,
    inputs: Names,
    outputs: Names,
    tags: Names,
    signatures: Names,
) -> ProfileOptions:
    timing = timing_options(input_shapes(shapes), seconds)
    return profile_options(
        inputs, outputs, check_options(check), choice_of(tags, signatures), timing
    )
