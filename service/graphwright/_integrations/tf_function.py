"""Rewriting a training job's step as it is traced."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Literal, Unpack

from graphwright._client.keywords import JobKeywords
from graphwright._client.options import JOB
from graphwright._client.signatures import takes
from graphwright._integrations.job import JobRewriter, step_options
from graphwright_protos.v1.report_pb2 import Report


class RewrittenFunction:
    """What `rewrite_function` returns. Call it as you would the function."""

    def __init__(self, function: Callable[..., Any], rewriter: JobRewriter) -> None:
        # These import TensorFlow, which `import graphwright` must not.
        import tensorflow as tf

        from graphwright._integrations.steps import Step

        is_traced = isinstance(function, tf.types.experimental.PolymorphicFunction)
        self._original: Any = function if is_traced else tf.function(function)
        self._rewriter = rewriter.with_own_reports()
        self._step = Step(self._original, self._rewriter)
        functools.update_wrapper(self, function, updated=())

    @property
    def reports(self) -> list[Report]:
        """The report for each trace that was rewritten, the oldest first."""
        return list(self._rewriter.reports)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._step.call(args, kwargs)

    def get_concrete_function(self, *args: Any, **kwargs: Any) -> Any:
        """The rewritten trace for these arguments, as `tf.function` gives it, to export."""
        self._step.catch_up()
        return self._step.function.get_concrete_function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> RewrittenFunction:
        """As a method, it is traced and rewritten for each instance."""
        if instance is None:
            return self
        key = f"_graphwright_{id(self)}"
        if key not in vars(instance):
            bound = self._original.__get__(instance, owner)
            # In a tuple, an export does not find it again under this key.
            vars(instance)[key] = (RewrittenFunction(bound, self._rewriter),)
        method: RewrittenFunction = vars(instance)[key][0]
        return method

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """An export keeps only `tf.function`s, so meanwhile it stands for its original.

        At other times `strategy.run` would then go past it, to the Python function.
        """
        return type(self._original if _is_exporting() else self)

    def __getattr__(self, name: str) -> Any:
        """An export writes its checkpoint afterwards, and then asks only what any object has."""
        import tensorflow as tf

        if _is_exporting() or hasattr(tf.__internal__.tracking.Trackable, name):
            return getattr(self._original, name)
        return object.__getattribute__(self, name)


def _is_exporting() -> bool:
    from tensorflow.python.saved_model import save_context

    return bool(save_context.in_save_context())


@takes(JOB)
def rewrite_function(
    server: str | Callable[..., Any] | None = None,
    pipeline: str | None = None,
    *,
    on_error: Literal["warn", "raise"] = "warn",
    background: bool = False,
    **keywords: Unpack[JobKeywords],
) -> Any:
    """A decorator for a `tf.function` or a plain step function, which then runs rewritten.

    Each trace is rewritten once, and runs against the job's own variables. Only their shapes and
    dtypes are sent, never their values. With no arguments, the parentheses may be left out.

    Args:
        server: The `HOST:PORT` of a server. By default, graphs are rewritten locally.
        pipeline: By default, the `train_step` preset.
        on_error: What to do if a trace cannot be rewritten, as when the server is down:
            `"warn"` and run the original, or `"raise"`.
        background: Whether to run the original until the rewritten trace is ready, and not wait.
    """
    address = None if callable(server) else server
    rewriter = JobRewriter(
        address, step_options(pipeline, keywords), on_error, background=background
    )
    decorate = functools.partial(RewrittenFunction, rewriter=rewriter)
    return decorate(server) if callable(server) else decorate
