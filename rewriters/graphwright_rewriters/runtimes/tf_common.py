"""What the runtimes of TensorFlow with its default settings have in common."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.python.util import _pywrap_util_port

from graphwright_rewriters.formats import Files, Model
from graphwright_rewriters.formats.safe_files import safe_saved_model
from graphwright_rewriters.formats.saved_model import SavedModelFolder
from graphwright_rewriters.isolation.session import RunError
from graphwright_rewriters.runtimes import traces
from graphwright_rewriters.runtimes.base import FileRuntime, Repeat, Request, Runner

TAG = "serve"


class TensorFlowRuntime(FileRuntime):
    name = "default settings"
    may_use_onednn = True

    def start(self) -> str:
        tf.add(1, 1)
        return f"TensorFlow {tf.__version__} with oneDNN {'on' if has_onednn() else 'off'}"

    def onednn_settings(self, *, is_small: bool) -> Sequence[bool]:
        return [False, True]


class SavedModelRuntime(TensorFlowRuntime):
    def serves(self, model: Model) -> bool:
        return isinstance(model, SavedModelFolder)

    def package(self, model: SavedModelFolder) -> Files:
        meta = MetaGraphDef()
        meta.CopyFrom(model.meta)
        meta.meta_info_def.tags[:] = [TAG]
        return safe_saved_model(replace(model, meta=meta))


class TensorFlowRunner(Runner):
    def trace(self, request: Request, calls: Repeat) -> list[traces.Event]:
        return traces.under_tensorflow(calls)


def has_onednn() -> bool:
    return bool(_pywrap_util_port.IsMklEnabled())


@contextlib.contextmanager
def as_run_errors() -> Iterator[None]:
    """TensorFlow's loaders raise errors of every kind."""
    try:
        yield
    except RunError:
        raise
    except MemoryError:
        raise RunError(MemoryError("it runs out of memory")) from None
    except Exception as error:
        raise RunError(error) from None
