"""Imports a sanitized graph through TensorFlow's C API, and runs it.

`tf.import_graph_def` takes ten times as long, since it wraps every node in Python objects.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.config_pb2 import ConfigProto, RunOptions
from tensorflow.python.client import pywrap_tf_session as c_api
from tensorflow.python.framework import c_api_util

from graphwright_rewriters.graph.tensors import Shape
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.graph.weights import MIN_WEIGHT_BYTES, Weight, Weights
from graphwright_rewriters.isolation.sanitize import Place

_MAX_MESSAGE_CHARACTERS = 300
# TensorFlow uses an array's own memory only if that is aligned so.
_ALIGNMENT = 64
_NODE_IN_MESSAGE = re.compile(r"\{\{node ([^}]+)\}\}|[Nn]ode '([^']+)'")
# Python puts this before the error of a function.
_CALL_STACK = re.compile(r"Graph execution error:\s+Detected at node .*\n(\s*\n|[ <].*\n)*")
_OUT_OF_MEMORY = re.compile(
    r"RESOURCE_EXHAUSTED|bad_alloc|out of memory|(cannot|could not|failed to|unable to) allocate"
    r"|allocation failed",
    re.IGNORECASE,
)


class RunError(Exception):
    """TensorFlow refused a graph, or failed while running it."""

    def __init__(self, error: Exception) -> None:
        message = getattr(error, "message", str(error))
        match = _NODE_IN_MESSAGE.search(message)
        self.node_name = match and (match[1] or match[2])
        self.timed_out = isinstance(error, tf.errors.DeadlineExceededError)
        self.is_exhausted = (
            self.timed_out
            or isinstance(error, tf.errors.ResourceExhaustedError)
            or is_out_of_memory(message)
        )
        """Whether a budget of time or memory ran out."""
        self.is_crash = False
        self.waited = 0.0
        """The seconds after which it timed out, where its caller does not know them."""
        self.needs_xla = "XLA compilation disabled" in message
        self.lacks_kernel = (
            isinstance(error, tf.errors.UnimplementedError)
            or "No OpKernel" in message
            or "No registered '" in message
        )
        cause = _CALL_STACK.sub("", message)
        summary = re.sub(r"\{\{function_node [^}]*\}\} ?", "", cause).strip().partition("\n")[0]
        place = f" (at {self.node_name!r})" if self.node_name else ""
        super().__init__(f"{summary[:_MAX_MESSAGE_CHARACTERS].rstrip('. ')}{place}")

    @classmethod
    def crash(cls) -> RunError:
        error = cls(Exception("it crashes TensorFlow"))
        error.is_crash = True
        return error

    @classmethod
    def hang(cls) -> RunError:
        return cls(tf.errors.DeadlineExceededError(None, None, "it gives no answer"))

    def __reduce__(self) -> tuple[Any, ...]:
        """It crosses between processes as it is, without being made from an error again."""
        return RunError.__new__, (RunError, *self.args), vars(self)


def is_out_of_memory(message: str) -> bool:
    """TensorFlow, oneDNN, XLA and LLVM each have their own words for it."""
    return _OUT_OF_MEMORY.search(message) is not None


class Imported:
    """A graph inside TensorFlow, whose shapes TensorFlow has inferred.

    Importing runs ops, so the graph must come from `SanitizedGraph`.
    """

    def __init__(self, graph_def: GraphDef, weights: Weights | None = None) -> None:
        self._graph = tf.Graph()
        self._shapes: dict[str, list[Shape | None]] = {}
        self._outputs: dict[Place, Any] = {}
        options = c_api_util.ScopedTFImportGraphDefOptions()
        content = weights.serialized(graph_def) if weights else graph_def.SerializeToString()
        with c_api_util.tf_buffer(content) as buffer:
            del content
            try:
                results = c_api.TF_GraphImportGraphDefWithResults(
                    self._graph, buffer, options.options
                )
            except (tf.errors.OpError, ValueError) as error:
                raise RunError(error) from None
        c_api.TF_DeleteImportGraphDefResults(results)
        self._operations = {c_api.TF_OperationName(op): op for op in self._graph.new_operations()}

    def shape(self, place: Place) -> Shape | None:
        name, port = place
        if name not in self._shapes:
            outputs = tf.Operation._from_c_op(self._operations[name], self._graph).outputs
            self._shapes[name] = [_as_shape(*output._shape) for output in outputs]
        shapes = self._shapes[name]
        return shapes[port] if 0 <= port < len(shapes) else None

    def _output(self, place: Place) -> Any:
        if place not in self._outputs:
            self._outputs[place] = c_api_util.tf_output(self._operations[place[0]], place[1])
        return self._outputs[place]


def _as_shape(sizes: list[int | None], is_unknown: bool) -> Shape | None:
    return None if is_unknown else tuple([None if size == -1 else size for size in sizes])


class Session:
    """Runs an imported graph on the CPU. It holds the variables' values."""

    def __init__(self, imported: Imported, settings: ConfigProto) -> None:
        self._imported = imported
        config = ConfigProto(device_count={"GPU": 0})
        config.MergeFrom(settings)
        # With one op at a time, the same graph does the same things in the same order.
        config.session_inter_op_thread_pool.add(num_threads=1, global_name="graphwright")
        options = c_api.TF_NewSessionOptions(config=config)
        try:
            self._session = c_api.TF_NewSession(imported._graph, options)
        finally:
            c_api.TF_DeleteSessionOptions(options)

    def close(self) -> None:
        c_api.TF_CloseSession(self._session)
        c_api.TF_DeleteSession(self._session)

    def run(
        self,
        feeds: Mapping[Place, Array],
        fetches: Sequence[Place] = (),
        targets: Sequence[str] = (),
        seconds: float = 0,
        *,
        keeps_feeds: bool = False,
    ) -> list[Array]:
        """Fetch tensors and run ops. After `seconds`, if given, no further op starts.

        With `keeps_feeds`, each feed is a `private_copy` already, and now belongs to the session.
        """
        output = self._imported._output
        options = RunOptions(timeout_in_ms=round(seconds * 1000))
        # Arrays are copied both ways, since TensorFlow shares buffers and some ops write to them.
        inputs = {
            output(at): value if keeps_feeds else private_copy(value) for at, value in feeds.items()
        }
        operations = [output((name, 0)).oper for name in targets]
        with c_api_util.tf_buffer(options.SerializeToString()) as buffer:
            try:
                values = c_api.TF_SessionRun_wrapper(
                    self._session, buffer, inputs, list(map(output, fetches)), operations, None
                )
            except (tf.errors.OpError, ValueError, TypeError) as error:
                raise RunError(error) from None
        return [as_array(value).copy() for value in values]


def as_array(value: Any) -> Array:
    """A scalar string comes as bytes, and NumPy's own string type would drop its trailing zeros."""
    array = np.asarray(value, object if isinstance(value, bytes) else None)
    return array.astype(object) if array.dtype.kind == "S" else array


@functools.cache
def c_library() -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(tf.__file__).with_name("libtensorflow_cc.so.2")))


@contextlib.contextmanager
def xla_switch(is_on: bool) -> Iterator[None]:
    """It is switched off for this whole process, by the call that TensorFlow Serving makes."""
    if not is_on:
        c_library()._ZN10tensorflow21DisableXlaCompilationEv()
    try:
        yield
    finally:
        if not is_on:
            c_library()._ZN10tensorflow20EnableXlaCompilationEv()


def private_copy(value: Array) -> Array:
    """A copy for TensorFlow. It need not copy a large one again, and no file stays in memory."""
    if (
        not isinstance(value, np.ndarray)
        or value.nbytes < MIN_WEIGHT_BYTES
        or value.dtype.hasobject
    ):
        return np.array(value, order="C")
    room = np.empty(value.nbytes + _ALIGNMENT, np.uint8)
    start = end = -room.ctypes.data % _ALIGNMENT
    for chunk in Weight.of_array(value).chunks():
        room[end : (end := end + len(chunk))] = np.frombuffer(chunk, np.uint8)
    return room[start:end].view(value.dtype).reshape(value.shape)


def run_empty_session() -> None:
    """This starts TensorFlow's threads, and frees the feeds that closed sessions have let go of."""
    session = Session(Imported(GraphDef(node=[{"name": "start", "op": "NoOp"}])), ConfigProto())
    session.run({}, targets=["start"], seconds=60)
    session.close()
