"""How users load and call each kind of model. This runs in a timer's own working directory."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

import tensorflow as tf
from tensorflow.compiler.xla.service.hlo_pb2 import HloModuleProto
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.python.util import _pywrap_util_port

from graphwright_rewriters.formats.sanitize import META_GRAPH, SETUP_COLLECTION
from graphwright_rewriters.formats.tflite.model import FILE_NAME
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.hlo import Module
from graphwright_rewriters.isolation import litert
from graphwright_rewriters.tune.timing import traces
from graphwright_rewriters.tune.timing.lite_traces import op_by_op

MODULE_FILE = "module.pb"

Run = Callable[[], object]


class Call(NamedTuple):
    """A workload, by the names that one model has for its parts."""

    signature: str
    inputs: Mapping[str, Array]
    outputs: Sequence[str] = ()


class Loader(ABC):
    title: ClassVar[str]
    may_use_onednn: ClassVar[bool] = False

    @abstractmethod
    def start_runtime(self) -> str:
        """Do what a process does whatever its model, and name the runtime."""

    @abstractmethod
    def load(self) -> Callable[[Call], Run]:
        """What it gives makes a call ready to be repeated."""

    @abstractmethod
    def trace(self, call: Call, run: Run) -> list[traces.Event]:
        """The events of `run`, which repeats the call, or else those of one call."""


class _TensorFlowLoader(Loader):
    may_use_onednn = True

    def start_runtime(self) -> str:
        tf.add(1, 1)
        return f"TensorFlow {tf.__version__} with oneDNN {'on' if has_onednn() else 'off'}"

    def trace(self, call: Call, run: Run) -> list[traces.Event]:
        return traces.under_tensorflow(run)


@dataclass(frozen=True)
class SavedModelLoader(_TensorFlowLoader):
    title = "tf.saved_model.load"

    tags: Sequence[str]

    def load(self) -> Callable[[Call], Run]:
        model = tf.saved_model.load(".", list(self.tags))

        def ready(call: Call) -> Run:
            inputs = {key: tf.constant(value) for key, value in call.inputs.items()}
            # A signature works only for as long as its model is held.
            return lambda: model.signatures[call.signature](**inputs)

        return ready


class SessionLoader(_TensorFlowLoader):
    title = "a session"

    def load(self) -> Callable[[Call], Run]:
        meta = MetaGraphDef.FromString(Path(META_GRAPH).read_bytes())
        with tf.Graph().as_default():
            tf.import_graph_def(meta.graph_def, name="")
            session = tf.compat.v1.Session()
        setup = meta.collection_def[SETUP_COLLECTION].node_list.value
        for name in filter(None, [meta.saver_def.restore_op_name, *setup]):
            session.run(name)

        def element(name: str) -> object:
            found = session.graph.as_graph_element(name)
            return found.outputs[0] if isinstance(found, tf.Operation) and found.outputs else found

        def ready(call: Call) -> Run:
            feeds = {element(name): value for name, value in call.inputs.items()}
            return functools.partial(session.run, list(map(element, call.outputs)), feeds)

        return ready


@dataclass(frozen=True)
class LiteLoader(Loader):
    title = "LiteRT's Interpreter"

    outline: litert.Outline

    def start_runtime(self) -> str:
        importlib.import_module("ai_edge_litert.interpreter")
        return f"LiteRT {importlib.metadata.version('ai-edge-litert')} on one thread"

    def load(self) -> Callable[[Call], Run]:
        interpreter = litert.Interpreter(Path(FILE_NAME), self.outline)
        return lambda call: functools.partial(interpreter.run, call.signature, call.inputs)

    def trace(self, call: Call, run: Run) -> list[traces.Event]:
        return op_by_op(Path(FILE_NAME), self.outline, call.signature, call.inputs)


class XlaLoader(Loader):
    title = "XLA's compiler"

    def start_runtime(self) -> str:
        import jax

        jax.jit(lambda x: x + 1)(1)
        return f"XLA of jaxlib {importlib.metadata.version('jaxlib')}"

    def load(self) -> Callable[[Call], Run]:
        from graphwright_rewriters.isolation import xla

        proto = HloModuleProto.FromString(Path(MODULE_FILE).read_bytes())
        program = xla.Executable(proto, optimized=xla.is_optimized(Module(proto)), is_stock=True)
        return lambda call: program.ready(list(call.inputs.values()))

    def trace(self, call: Call, run: Run) -> list[traces.Event]:
        return traces.under_jax(run)


def has_onednn() -> bool:
    return bool(_pywrap_util_port.IsMklEnabled())
