"""A TFLite file under LiteRT, asked the questions that its original is."""

from __future__ import annotations

import functools

from graphwright_rewriters.formats.tflite.model import LiteModel
from graphwright_rewriters.runtimes.base import Binding, BoundRunner, Request, Values
from graphwright_rewriters.runtimes.litert import LiteRT


class LiteRunner(BoundRunner):
    """One interpreter takes every request, as its user's would, so state that it keeps shows.

    If the original writes variables, each request starts from the state in which both were loaded.
    """

    def __init__(self, model: LiteModel, binding: Binding) -> None:
        super().__init__(functools.partial(LiteRT().open, model), binding)
        self.model = model
        self.earlier_calls = 0
        """How often a request that writes variables is made before the call that counts."""

    def run(self, request: Request, seconds: float) -> Values:
        if request.written:
            self.restart()
        for _ in range(self.earlier_calls):
            super().run(request, seconds)
        return super().run(request, seconds)
