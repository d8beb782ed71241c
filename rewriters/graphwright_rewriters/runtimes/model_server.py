"""A SavedModel as TensorFlow Serving runs it: through `TF_LoadSessionFromSavedModel`.

The server switches XLA off unless it is given a flag. Python has no wrapper of that loader.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import errors_impl

from graphwright_rewriters.formats.saved_model import SavedModelFolder
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.isolation.session import RunError, c_library, xla_switch
from graphwright_rewriters.runtimes.base import Binding, Request, Runner, Values, Wanted
from graphwright_rewriters.runtimes.executable import Executable
from graphwright_rewriters.runtimes.session import DefaultSession, bind_tensors
from graphwright_rewriters.runtimes.tf_common import TAG, SavedModelRuntime, TensorFlowRunner
from graphwright_rewriters.targets import Feature

_STRING_BYTES = 24
"""The size of a `TF_TString`."""


class ModelServer(SavedModelRuntime):
    title = "the model server's loader"
    precedence = 20
    is_model_server = True

    @property
    def stand_in(self) -> ServerSession:
        return ServerSession(self.target)

    def onednn_settings(self, *, is_small: bool) -> Sequence[bool]:
        return [False, True] if is_small else [False]

    def bind(
        self, model: SavedModelFolder, signature: str, inputs: Wanted, outputs: Wanted
    ) -> Binding:
        return bind_tensors(model, signature, inputs, outputs)

    def load(self, program: Path) -> Runner:
        with contextlib.chdir(program):
            return _Servable(has_xla=self.target.has(Feature.XLA))


class ServerSession(DefaultSession):
    title = "a session with the model server's settings"
    is_model_server = True

    def prepared(self, executable: Executable) -> Executable:
        return replace(executable, has_xla=self.target.has(Feature.XLA))


class _Output(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


class _Servable(TensorFlowRunner):
    """The model in the working directory."""

    def __init__(self, *, has_xla: bool) -> None:
        self._has_xla = has_xla
        with contextlib.ExitStack() as held, xla_switch(has_xla):
            self._graph = held.enter_context(_owned("Graph", _call("NewGraph")))
            options = held.enter_context(_owned("SessionOptions", _call("NewSessionOptions")))
            where = options, None, b".", (c_char_p * 1)(TAG.encode()), 1, self._graph, None
            self._session = _checked("LoadSessionFromSavedModel", *where)
            held.callback(_checked, "DeleteSession", self._session)
            held.callback(_checked, "CloseSession", self._session)
            self._held = held.pop_all()

    def run(self, request: Request, seconds: float) -> Values:
        fed = {_place(name): value for name, value in request.inputs.items()}
        # TensorFlow refuses to fetch a tensor that is fed.
        fetches = [at for at in dict.fromkeys(map(_place, request.outputs)) if at not in fed]
        options = tf.compat.v1.RunOptions(timeout_in_ms=round(seconds * 1000))
        with contextlib.ExitStack() as held, xla_switch(self._has_xla):
            tensors = [held.enter_context(_tensor(value)) for value in fed.values()]
            results = (c_void_p * len(fetches))()
            if fetches:
                _checked(
                    *("SessionRun", self._session, held.enter_context(_buffer(options))),
                    *(self._outputs(list(fed)), (c_void_p * len(fed))(*tensors), len(fed)),
                    *(self._outputs(fetches), results, len(fetches), None, 0, None),
                )
            owned = [held.enter_context(_owned("Tensor", c_void_p(result))) for result in results]
            values = fed | dict(zip(fetches, map(_array, owned), strict=True))
        return {name: values[_place(name)] for name in request.outputs}

    def restart(self) -> None:
        self._held.close()

    def _outputs(self, places: Sequence[tuple[str, int]]) -> Any:
        """Each is there, since `bind` has found its node in the same graph."""
        found = (
            _Output(_call("GraphOperationByName", self._graph, name.encode()), port)
            for name, port in places
        )
        return (_Output * len(places))(*found)


def _place(name: str) -> tuple[str, int]:
    node, _, port = name.partition(":")
    return node, int(port or 0)


def _call(name: str, *arguments: object, gives: Any = c_void_p) -> Any:
    function = getattr(c_library(), f"TF_{name}")
    function.restype = gives
    result = function(*arguments)
    return c_void_p(result) if gives is c_void_p else result


def _checked(name: str, *arguments: object) -> Any:
    """Call a function whose last argument is a status."""
    with _owned("Status", _call("NewStatus")) as status:
        result = _call(name, *arguments, status)
        if code := _call("GetCode", status, gives=c_int):
            message = _call("Message", status, gives=c_char_p).decode(errors="replace")
            raise RunError(errors_impl.exception_type_from_error_code(code)(None, None, message))
    return result


@contextlib.contextmanager
def _owned(kind: str, pointer: c_void_p) -> Iterator[c_void_p]:
    try:
        yield pointer
    finally:
        _call(f"Delete{kind}", pointer)


def _buffer(message: Any) -> contextlib.AbstractContextManager[c_void_p]:
    content = message.SerializeToString()
    return _owned("Buffer", _call("NewBufferFromString", content, c_size_t(len(content))))


@contextlib.contextmanager
def _tensor(value: Array) -> Iterator[c_void_p]:
    """From a `TensorProto`, as the server makes one of a request."""
    empty = _call("AllocateTensor", tf.float32.as_datatype_enum, (c_int64 * 1)(0), 1, c_size_t(0))
    with _owned("Tensor", empty) as tensor:
        with _buffer(tf.make_tensor_proto(value)) as content:
            _checked("TensorFromProto", content, tensor)
        yield tensor


def _array(tensor: c_void_p) -> Array:
    rank = _call("NumDims", tensor, gives=c_int)
    shape = [_call("Dim", tensor, axis, gives=c_int64) for axis in range(rank)]
    dtype = tf.as_dtype(_call("TensorType", tensor, gives=c_int))
    array, data = np.empty(shape, dtype.as_numpy_dtype), _call("TensorData", tensor)
    if dtype != tf.string:
        ctypes.memmove(array.ctypes.data, data, array.nbytes)
        return array
    for index in range(array.size):
        string = c_void_p(data.value + index * _STRING_BYTES)
        size = _call("StringGetSize", string, gives=c_size_t)
        array.flat[index] = ctypes.string_at(_call("StringGetDataPointer", string), size)
    return array
