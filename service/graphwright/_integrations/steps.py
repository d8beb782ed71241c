"""A step that runs rewritten, whether the job calls it or a strategy's replicas do."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

from graphwright._integrations.job import JobRewriter
from graphwright._integrations.traces import Traces
from graphwright_protos.v1.report_pb2 import Report


class Step:
    def __init__(
        self, original: Any, rewriter: JobRewriter, reports: list[Report], *, background: bool
    ) -> None:
        self._original = original
        self._new_traces = functools.partial(
            Traces, rewriter=rewriter, reports=reports, background=background
        )
        self._traces = {None: self._new_traces(original)}
        """By the strategy whose replicas they cover."""

    @property
    def function(self) -> Any:
        return self._traces[None].function

    def catch_up(self) -> bool:
        """Take up the rewrites that have ended in the background, and say if there were any."""
        changed = [traces.catch_up() for traces in self._traces.values()]
        return any(changed)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def call(self, args: Any, kwargs: Any) -> Any:
        if tf.executing_eagerly():
            self.catch_up()
        if not self._is_one_of_replicas():
            return self.function(*args, **kwargs)
        try:
            result = tf.distribute.get_replica_context().merge_call(self._on_all, (args, kwargs))
        except RuntimeError:  # Replicas cannot meet inside a branch or a loop.
            return self.function(*args, **kwargs)
        if isinstance(result, Exception):
            raise result
        return result

    def _is_one_of_replicas(self) -> bool:
        original = self._original
        return (
            tf.distribute.has_strategy()
            and not tf.distribute.in_cross_replica_context()
            and not (original.function_spec.jit_compile or original.input_signature)
            and tf.__internal__.get_enclosing_xla_context() is None
        )

    def _on_all(self, strategy: Any, args: Any, kwargs: Any) -> Any:
        """Replicas meet to sum their gradients, which they cannot do in functions of their own.

        So they meet here first, and all their steps are traced and rewritten as one graph.
        """
        if strategy not in self._traces:
            original = self._original
            traced = tf.function(
                functools.partial(strategy.run, original.python_function),
                autograph=original._autograph,
                reduce_retracing=original._reduce_retracing,
            )
            self._traces[strategy] = self._new_traces(traced)
        try:
            return self._traces[strategy].function(args, kwargs)
        except Exception as error:
            return error  # Raised here, it would end the replicas before they could handle it.
