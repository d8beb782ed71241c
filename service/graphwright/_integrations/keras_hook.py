"""Rewriting the steps of a Keras model's `fit`, `evaluate` and `predict`."""

from __future__ import annotations

from typing import Any, Literal, Self, Unpack

from graphwright._client.keywords import JobKeywords
from graphwright._client.options import JOB
from graphwright._client.signatures import takes
from graphwright._integrations.job import JobRewriter, step_options
from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.report_pb2 import Report
from graphwright_protos.v1.rewriter_pb2 import ErrorReason

_LOOPS = ("train", "test", "predict")


class KerasHook:
    """What `rewrite_keras` returns. It stays in force until it is closed."""

    def __init__(self, model: Any, rewriter: JobRewriter, *, background: bool) -> None:
        # This imports TensorFlow, which `import graphwright` must not.
        from graphwright._integrations.keras_loop import KerasLoop

        self._rewriter = rewriter
        self._reports: list[Report] = []
        self._loops = [
            KerasLoop(model, name, rewriter, self._reports, background=background)
            for name in _LOOPS
        ]

    @property
    def reports(self) -> list[Report]:
        """The report for each trace that was rewritten, the oldest first."""
        return list(self._reports)

    def close(self) -> None:
        """Let the model run as Keras made it again, from its present weights."""
        for loop in self._loops:
            loop.close()
        self._rewriter.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@takes(JOB)
def rewrite_keras(
    model: Any,
    server: str | None = None,
    pipeline: str | None = None,
    *,
    on_error: Literal["warn", "raise"] = "warn",
    background: bool = False,
    **keywords: Unpack[JobKeywords],
) -> KerasHook:
    """From now on, run the steps of a model's `fit`, `evaluate` and `predict` rewritten.

    Args:
        model: A model of Keras 2, or of Keras 3 on TensorFlow. It may be compiled before or after.
        server: The `HOST:PORT` of a server. By default, steps are rewritten locally.
        pipeline: By default, the `train_step` preset.
        on_error: As for `rewrite_function`.
        background: As for `rewrite_function`.
    """
    # Keras's other backends have no strategies.
    if not all(hasattr(model, name) for name in ("make_train_function", "distribute_strategy")):
        raise InvalidInputError(
            ErrorReason.INVALID_OPTION,
            f"rewrite_keras takes a Keras model on the TensorFlow backend, not this "
            f"{type(model).__name__}. For a step of your own, use rewrite_function.",
        )
    rewriter = JobRewriter(server, step_options(pipeline, keywords), on_error)
    return KerasHook(model, rewriter, background=background)
