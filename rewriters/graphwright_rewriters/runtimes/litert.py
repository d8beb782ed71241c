"""A TFLite file of built-in ops under LiteRT, with its default settings."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Form
from graphwright_rewriters.formats import Files, Model
from graphwright_rewriters.formats.interface.keys import match_names
from graphwright_rewriters.formats.tflite.model import FILE_NAME, LiteModel
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.isolation.session import RunError, as_array
from graphwright_rewriters.runtimes.base import (
    Binding,
    BindingError,
    FileRuntime,
    Repeat,
    Request,
    Runner,
    Values,
    Wanted,
)
from graphwright_rewriters.runtimes.lite_traces import op_by_op
from graphwright_rewriters.runtimes.traces import Event
from graphwright_rewriters.support.phrases import quoted

_PACKAGE = "ai_edge_litert"


class LiteRT(FileRuntime):
    name = "LiteRT"
    title = "LiteRT's Interpreter"
    precedence = 50

    def serves(self, model: Model) -> bool:
        return isinstance(model, LiteModel)

    @classmethod
    def check_installed(cls) -> None:
        if not importlib.util.find_spec(_PACKAGE):
            raise InvalidInputError(
                ErrorReason.CANNOT_RUN,
                "Timing a TFLite file needs the litert extra. Install it by running "
                "`pip install '.[litert]'` in Graphwright's folder.",
            )

    def package(self, model: LiteModel) -> Files:
        if obstacle := model.outline.obstacle:
            raise InvalidInputError(
                ErrorReason.FORBIDDEN_OP,
                f"{model.name} is never run, since {obstacle}. Convert it to built-in ops alone.",
            )
        return model.save(Form.FORM_TFLITE)

    def bind(self, model: LiteModel, signature: str, inputs: Wanted, outputs: Wanted) -> Binding:
        if (key := model.signature_for(signature)) is None:
            raise BindingError(f"has no signature {signature!r}")
        taken, given = (
            {name: port.tensor for name, port in ports.items()}
            for ports in model.outline.signatures[key]
        )
        fed = match_names(taken, inputs)
        if unfed := [name for name in taken if name not in fed.values()]:
            raise BindingError(f"alone has the input {quoted(unfed)}")
        return Binding(key, fed, match_names(given, outputs))

    def start(self) -> str:
        importlib.import_module(f"{_PACKAGE}.interpreter")
        return f"LiteRT {importlib.metadata.version('ai-edge-litert')} on one thread"

    def load(self, program: Path) -> Runner:
        return _Interpreter(program / FILE_NAME)


class _Interpreter(Runner):
    def __init__(self, file: Path, *, keeps_tensors: bool = False) -> None:
        """The file stays mapped."""
        # Without the extra, TensorFlow's own copy still finds a conversion that has gone wrong.
        module = _PACKAGE if importlib.util.find_spec(_PACKAGE) else "tensorflow.lite.python"
        interpreter = importlib.import_module(f"{module}.interpreter")
        self._file, self._runners = file, dict[str, Any]()
        try:
            self._interpreter = interpreter.Interpreter(
                model_path=str(file), experimental_preserve_all_tensors=keeps_tensors
            )
        except (RuntimeError, ValueError) as error:
            raise RunError(error) from None

    def run(self, request: Request, seconds: float) -> Values:
        fed = {name: np.array(value) for name, value in request.inputs.items()}
        results = self._call(request.signature, fed)
        return {name: as_array(results[name]) for name in request.outputs}

    def repeat(self, request: Request) -> Repeat:
        return functools.partial(self._call, request.signature, request.inputs)

    def trace(self, request: Request, calls: Repeat) -> list[Event]:
        def run_whole() -> Any:
            whole = _Interpreter(self._file, keeps_tensors=True)
            whole.repeat(request)()
            return whole._interpreter.get_tensor

        return op_by_op(self._file.read_bytes(), request.signature, run_whole)

    def _call(self, key: str, inputs: Mapping[str, Array]) -> Values:
        try:
            if not key:
                return self._invoke(inputs)
            if key not in self._runners:
                self._runners[key] = self._interpreter.get_signature_runner(key)
            results: Values = self._runners[key](**inputs)
        except (RuntimeError, ValueError) as error:
            raise RunError(error) from None
        return results

    def _invoke(self, inputs: Mapping[str, Array]) -> Values:
        interpreter = self._interpreter
        if "" not in self._runners:
            ports = interpreter.get_input_details(), interpreter.get_output_details()
            self._runners[""] = [{port["name"]: port["index"] for port in found} for found in ports]
        fed, fetched = self._runners[""]
        for name, value in inputs.items():
            interpreter.resize_tensor_input(fed[name], np.array(value.shape, np.int32))
        interpreter.allocate_tensors()
        for name, value in inputs.items():
            interpreter.set_tensor(fed[name], value)
        interpreter.invoke()
        return {name: interpreter.get_tensor(index) for name, index in fetched.items()}
