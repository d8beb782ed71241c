"""Rewriting the steps of a Keras model's `fit`, `evaluate` and `predict`."""

from __future__ import annotations

from typing import Any, Literal, Unpack

from graphwright._client.keywords import JobKeywords
from graphwright._client.options import JOB
from graphwright._client.signatures import takes
from graphwright._integrations.job import Hook, JobRewriter, step_options
from graphwright_protos.errors import invalid_option

_LOOPS = ("train", "test", "predict")


class KerasHook(Hook):
    """What `rewrite_keras` returns. It stays in force until it is closed."""

    def __init__(self, model: Any, rewriter: JobRewriter) -> None:
        # This imports TensorFlow, which `import graphwright` must not.
        from graphwright._integrations.keras_loop import KerasLoop

        super().__init__(rewriter)
        self._loops = [KerasLoop(model, name, rewriter) for name in _LOOPS]

    def close(self) -> None:
        """Let the model run as Keras made it again, from its present weights."""
        for loop in self._loops:
            loop.close()
        super().close()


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
        raise invalid_option(
            f"rewrite_keras takes a Keras model on the TensorFlow backend, not this "
            f"{type(model).__name__}. For a step of your own, use rewrite_function."
        )
    rewriter = JobRewriter(
        server, step_options(pipeline, keywords), on_error, background=background
    )
    return KerasHook(model, rewriter)
