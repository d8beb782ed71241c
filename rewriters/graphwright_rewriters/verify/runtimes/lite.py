"""A TFLite file under LiteRT, asked the questions that its original is."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from tensorflow.core.framework.graph_pb2 import GraphDef

from graphwright_rewriters.formats.tflite.model import LiteModel
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.graph.weights import Weights
from graphwright_rewriters.isolation.litert import Interpreter
from graphwright_rewriters.verify.runtimes.executable import Executable
from graphwright_rewriters.verify.runtimes.runner import Request, Runner, plain_settings
from graphwright_rewriters.verify.state.side import Values


class LiteRunner(Runner):
    """One interpreter takes every request, as its user's would, so state that it keeps shows.

    If the original writes variables, each request starts from the state in which both were loaded.
    """

    def __init__(
        self, model: LiteModel, key: str, inputs: Mapping[str, str], outputs: Mapping[str, str]
    ) -> None:
        """The mappings give the port of the signature that has each label."""
        super().__init__(Executable(GraphDef(), Weights(), is_random=False), plain_settings())
        self.model, self._key, self._inputs, self._outputs = model, key, inputs, outputs
        self._interpreter: Interpreter | None = None
        self.earlier_calls = 0
        """How often a request that writes variables is made before the call that counts."""

    def with_model(self, model: LiteModel) -> LiteRunner:
        """For another file with the same signatures."""
        return LiteRunner(model, self._key, self._inputs, self._outputs)

    def restart(self) -> None:
        self._interpreter = None

    def run(self, request: Request, seconds: float) -> Values:
        if request.written:
            self.restart()
        self._interpreter = self._interpreter or self._open()
        fed = {port: np.array(request.inputs[label]) for label, port in self._inputs.items()}
        for _ in range(self.earlier_calls):
            self._interpreter.run(self._key, fed)
        results = self._interpreter.run(self._key, fed)
        return {label: _as_fetched(results[self._outputs[label]]) for label in request.outputs}

    def _open(self) -> Interpreter:
        with tempfile.NamedTemporaryFile() as file:  # It stays mapped.
            file.writelines(self.model.file.chunks())
            file.flush()
            return Interpreter(Path(file.name), self.model.outline)


def _as_fetched(value: Array) -> Array:
    array = np.asarray(value, object if isinstance(value, bytes) else None)
    return array.astype(object) if array.dtype.kind == "S" else array
