"""One of a Keras model's three loops, with a rewritten step in it.

Only the step is replaced. Keras still reads the data, repeats the step and calls the callbacks, in
whatever way its version does.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.impl.api import autograph_artifact

from graphwright._integrations.job import JobRewriter, warn_of
from graphwright._integrations.steps import Step


class KerasLoop:
    def __init__(self, model: Any, name: str, rewriter: JobRewriter) -> None:
        self._model, self._rewriter, self._function_name = model, rewriter, f"{name}_function"
        step, make = f"{name}_step", f"make_{name}_function"
        if isinstance(earlier := getattr(getattr(model, make), "__self__", None), KerasLoop):
            earlier.close()
        self._title = f"the model's {step}"
        self._own_step, self._own_make = getattr(model, step), getattr(model, make)
        self._step: Step | None = None
        self._hidden = {key: vars(model).get(key) for key in (step, make)}
        # Keras would track whatever is set on a model in the usual way.
        vars(model).update({step: self._hooked_step(), make: self._make_function})
        self._set_function(None)

    def close(self) -> None:
        for key, own in self._hidden.items():
            vars(self._model).pop(key, None)
            vars(self._model).update({} if own is None else {key: own})
            self._set_function(None)
        self._hidden = {}

    def _make_function(self, force: bool = False) -> Any:
        """Keras makes a new function when the old traces are stale, as after `compile`."""
        if force or self._function() is None:
            self._step = None
            self._remake()
        return self._function()

    def _remake(self) -> Any:
        self._set_function(None)
        self._own_make()
        function = self._function()
        if not self._rewriter.background:
            return function
        steps, is_stale = self._steps_at_a_time(), False

        def switching(*args: Any, **kwargs: Any) -> Any:
            """Keras's own trace has the original step in it, until it is made again."""
            nonlocal is_stale
            is_stale |= self._step is not None and self._step.catch_up()
            # Keras 2 lowers the count for an epoch's last call, and may build it into a function.
            is_due = is_stale and (steps == 1 or self._steps_at_a_time() > 1)
            return (self._remake() if is_due else function)(*args, **kwargs)

        self._set_function(switching)
        return function

    def _steps_at_a_time(self) -> int:
        steps: Any = getattr(self._model, "steps_per_execution", None)
        return int(steps.numpy() if hasattr(steps, "numpy") else steps or 1)

    def _function(self) -> Any:
        return getattr(self._model, self._function_name)

    def _set_function(self, function: Any) -> None:
        setattr(self._model, self._function_name, function)

    def _hooked_step(self) -> Any:
        def step(*args: Any, **kwargs: Any) -> Any:
            return self._run_step(args, kwargs)

        # AutoGraph leaves it alone, and still does to the model's own step what Keras has it do.
        return autograph_artifact(step)

    def _run_step(self, args: Any, kwargs: Any) -> Any:
        autograph = tf.__internal__.autograph
        own_step = autograph.tf_convert(self._own_step, autograph.control_status_ctx(), False)
        if tf.executing_eagerly() or not self._hidden:
            return own_step(*args, **kwargs)
        try:
            return self._rewritten_step().call(args, kwargs)
        except Exception as error:
            if self._rewriter.raises:
                raise
            # A step may do what a nested function cannot. If it fails here too, it is at fault.
            result = own_step(*args, **kwargs)
            warn_of(error, self._title)
            return result

    def _rewritten_step(self) -> Step:
        """Where Keras has made no function, nothing would tell that old traces are stale."""
        if self._step is None or self._function() is None:
            self._step = Step(tf.function(self._own_step), self._rewriter, replicas_meet=True)
        return self._step
