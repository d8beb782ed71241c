"""Rewriting a training job's step as it is traced."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Literal

from graphwright._client.options import Check, check_options, rewrite_options
from graphwright._integrations.job import JobRewriter
from graphwright_protos.v1.report_pb2 import Report


class RewrittenFunction:
    """What `rewrite_function` returns. Call it as you would the function."""

    def __init__(self, function: Callable[..., Any], rewriter: JobRewriter) -> None:
        # These import TensorFlow, which `import graphwright` must not.
        import tensorflow as tf

        from graphwright._integrations.traces import Traces

        is_traced = isinstance(function, tf.types.experimental.PolymorphicFunction)
        self._original: Any = function if is_traced else tf.function(function)
        self._rewriter = rewriter
        self._traces = Traces(self._original, rewriter)
        functools.update_wrapper(self, function, updated=())

    @property
    def reports(self) -> list[Report]:
        """The report for each trace that was rewritten, the oldest first."""
        return list(self._traces.reports)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._traces.function(*args, **kwargs)

    def get_concrete_function(self, *args: Any, **kwargs: Any) -> Any:
        """The rewritten trace for these arguments, as `tf.function` gives it, to export."""
        return self._traces.function.get_concrete_function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> RewrittenFunction:
        """As a method, it is traced and rewritten for each instance."""
        if instance is None:
            return self
        key = f"_graphwright_{id(self)}"
        if key not in vars(instance):
            bound = self._original.__get__(instance, owner)
            vars(instance)[key] = RewrittenFunction(bound, self._rewriter)
        method: RewrittenFunction = vars(instance)[key]
        return method


def rewrite_function(
    server: str | Callable[..., Any] | None = None,
    pipeline: str | None = None,
    *,
    verify: Literal["auto", "require", "off"] = "auto",
    check: Check | None = None,
    on_error: Literal["warn", "raise"] = "warn",
) -> Any:
    """A decorator for a `tf.function` or a plain step function, which then runs rewritten.

    Each trace is rewritten once, and runs against the job's own variables. Only their shapes and
    dtypes are sent, never their values. With no arguments, the parentheses may be left out.

    Args:
        server: The `HOST:PORT` of a server. By default, graphs are rewritten locally.
        pipeline: By default, the `training` preset.
        verify: As for `rewrite`.
        check: As for `rewrite`.
        on_error: What to do if a trace cannot be rewritten, as when the server is down:
            `"warn"` and run the original, or `"raise"`.
    """
    if callable(server):
        return rewrite_function(None, pipeline, verify=verify, check=check, on_error=on_error)(
            server
        )
    options = rewrite_options(pipeline, (), (), verify, check_options(check))
    return functools.partial(RewrittenFunction, rewriter=JobRewriter(server, options, on_error))
