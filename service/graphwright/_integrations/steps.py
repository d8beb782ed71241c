"""A step that runs rewritten, whether the job calls it or a strategy's replicas do."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record

from graphwright._integrations.job import JobRewriter
from graphwright._integrations.traces import Traces


class Step:
    def __init__(self, original: Any, rewriter: JobRewriter, replicas_meet: bool = False) -> None:
        """If replicas are not known to meet in it, as to sum their gradients, a trace tells."""
        self._original, self._rewriter, self._replicas_meet = original, rewriter, replicas_meet
        self._own: dict[bool, Traces] = {}
        """By whether XLA compiles them."""
        self._of_all_replicas: dict[Any, Traces] = {}
        """By their strategy."""

    @property
    def function(self) -> Any:
        is_compiled = self._is_compiled()
        if is_compiled not in self._own:
            self._own[is_compiled] = Traces(self._original, self._rewriter, is_compiled=is_compiled)
        return self._own[is_compiled].function

    def catch_up(self) -> bool:
        """Take up the rewrites that have ended in the background, and say if there were any."""
        changed = [t.catch_up() for t in (*self._own.values(), *self._of_all_replicas.values())]
        return any(changed)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def call(self, args: Any, kwargs: Any) -> Any:
        if tf.executing_eagerly():
            self.catch_up()
        if not (self._may_join_replicas() and self._do_replicas_meet(args, kwargs)):
            return self.function(*args, **kwargs)
        try:
            result = tf.distribute.get_replica_context().merge_call(self._on_all, (args, kwargs))
        except RuntimeError:  # Replicas cannot meet inside a branch or a loop.
            return self.function(*args, **kwargs)
        if isinstance(result, Exception):
            raise result
        return result

    def _is_compiled(self) -> bool:
        is_within = tf.inside_function() and tf.__internal__.get_enclosing_xla_context() is not None
        return bool(self._original.function_spec.jit_compile or is_within)

    def _may_join_replicas(self) -> bool:
        """They are joined in another thread, where a replica's own tape would record nothing."""
        return (
            tf.distribute.has_strategy()
            and not tf.distribute.in_cross_replica_context()
            and not (self._is_compiled() or self._original.input_signature)
            and not record.could_possibly_record()
        )

    def _do_replicas_meet(self, args: Any, kwargs: Any) -> bool:
        if not self._replicas_meet:
            try:
                graph = self._original.get_concrete_function(*args, **kwargs).graph
            except RuntimeError as error:
                if "merge_call" not in str(error):
                    raise
                self._replicas_meet = True
            else:
                self._replicas_meet = any(
                    op.type.startswith("Collective") for op in graph.get_operations()
                )
        return self._replicas_meet

    def _on_all(self, strategy: Any, args: Any, kwargs: Any) -> Any:
        """In a function of its own, a replica cannot meet the others, or be checked without them.

        So they meet here first, and all their steps are traced and rewritten as one graph.
        """
        if strategy not in self._of_all_replicas:
            original = self._original
            traced = tf.function(
                functools.partial(strategy.run, original.python_function),
                autograph=original._autograph,
                reduce_retracing=original._reduce_retracing,
            )
            self._of_all_replicas[strategy] = Traces(traced, self._rewriter, is_compiled=False)
        try:
            return self._of_all_replicas[strategy].function(args, kwargs)
        except Exception as error:
            return error  # Raised here, it would end the replicas before they could handle it.
