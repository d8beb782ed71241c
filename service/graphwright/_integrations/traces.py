"""A `tf.function` whose traces are rewritten."""

from __future__ import annotations

import inspect
import threading
from concurrent.futures import Future
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.op_selector import UnliftableError

from graphwright._integrations import graph_defs
from graphwright._integrations.job import JobRewriter


class Traces:
    """Each is rewritten once. Until then, or if that fails, the original runs in its place."""

    def __init__(self, original: Any, rewriter: JobRewriter, *, is_compiled: bool) -> None:
        self._original, self._rewriter, self._is_compiled = original, rewriter, is_compiled
        self._signature = inspect.signature(original.python_function)
        self._rewritten: dict[Any, Any] = {}
        self._pending: dict[Any, tuple[graph_defs.Exported, Future[bytes]]] = {}
        self.function = self._new_function()

    def catch_up(self) -> bool:
        """Take up the rewrites that have ended in the background. True if `function` is new."""
        ended = [concrete for concrete, (_, answer) in self._pending.items() if answer.done()]
        for concrete in ended:
            self._take_up(concrete)
        if has_changed := any(self._rewritten[concrete] for concrete in ended):
            self.function = self._new_function()
        return has_changed

    def _new_function(self) -> Any:
        def step(*args: Any, **kwargs: Any) -> Any:
            return self._trace(args, kwargs)

        step.__signature__ = self._signature  # type: ignore[attr-defined]
        return tf.function(
            step,
            autograph=False,
            input_signature=self._original.input_signature,
            jit_compile=self._original.function_spec.jit_compile,
            reduce_retracing=self._original._reduce_retracing,
        )

    def _trace(self, args: Any, kwargs: Any) -> Any:
        if tf.executing_eagerly():  # The job has asked for `run_functions_eagerly`.
            return self._original(*args, **kwargs)
        try:
            concrete = self._original.get_concrete_function(*args, **kwargs)
        except UnliftableError:
            return self._initialising(args, kwargs)
        if concrete not in self._rewritten:
            self._start(concrete)
        if rewritten := self._rewritten[concrete]:
            with self._rewriter.tolerating(_title(concrete)):
                return self._call(rewritten, concrete, args, kwargs)
        return self._original(*args, **kwargs)

    def _initialising(self, args: Any, kwargs: Any) -> Any:
        """The trace made variables whose values only a run can give. So it runs, the first time."""
        first = self._original._concrete_variable_creation_fn
        made = [reference() for reference in self._original._created_variables]
        is_set = tf.reduce_all([v.is_initialized() for v in made if v is not None])
        return tf.cond(is_set, lambda: self._trace(args, kwargs), lambda: first(*args, **kwargs))

    def _start(self, concrete: Any) -> None:
        if concrete.graph.outputs or concrete.graph.control_outputs:
            with self._rewriter.tolerating(_title(concrete)):
                request = graph_defs.exported(concrete, is_compiled=self._is_compiled)
                answer = Future[bytes]()
                self._pending[concrete] = request, answer
                work = _title(concrete), request, answer
                if self._rewriter.background:
                    # A daemon, so that a job which ends first does not wait for it either.
                    threading.Thread(target=self._ask, args=work, daemon=True).start()
                else:
                    self._ask(*work)
        if concrete in self._pending and not self._rewriter.background:
            self._take_up(concrete)
        self._rewritten.setdefault(concrete, None)

    def _ask(self, title: str, request: graph_defs.Exported, answer: Future[bytes]) -> None:
        try:
            content = self._rewriter.rewrite(
                title, request.content, request.inputs, request.outputs
            )
        except Exception as error:
            answer.set_exception(error)
        else:
            answer.set_result(content)

    def _take_up(self, concrete: Any) -> None:
        request, answer = self._pending.pop(concrete)
        with self._rewriter.tolerating(_title(concrete)):
            self._rewritten[concrete] = graph_defs.imported(answer.result(), request, concrete)

    def _call(self, rewritten: Any, concrete: Any, args: Any, kwargs: Any) -> Any:
        given = self._signature.bind(*args, **kwargs)
        given.apply_defaults()
        kind = concrete.function_type
        arguments = kind.unpack_inputs(kind.bind(*given.args, **given.kwargs))
        graph = tf.compat.v1.get_default_graph()
        for variable in concrete.variables:
            graph.watch_variable(variable)
        values = [graph.capture(value) for value in (*arguments, *concrete.captured_inputs)]
        return kind.pack_output(rewritten(*values))


def _title(concrete: Any) -> str:
    return f"the function {concrete.graph.name}"
