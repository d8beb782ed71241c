"""A session with default settings, under which TensorFlow optimizes a graph as it loads it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.config_pb2 import ConfigProto
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from graphwright_rewriters.formats import Files, Model
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.formats.safe_files import META_GRAPH, SETUP_COLLECTION, safe_meta_graph
from graphwright_rewriters.formats.saved_model import SavedModelFolder
from graphwright_rewriters.formats.wrap import as_bundle
from graphwright_rewriters.isolation.session import as_array
from graphwright_rewriters.runtimes.base import (
    Binding,
    BindingError,
    Repeat,
    Request,
    Runner,
    Values,
    Wanted,
)
from graphwright_rewriters.runtimes.executable import Executable
from graphwright_rewriters.runtimes.reference import SessionRunner
from graphwright_rewriters.runtimes.tf_common import (
    TensorFlowRunner,
    TensorFlowRuntime,
    as_run_errors,
)
from graphwright_rewriters.support.phrases import quoted


class DefaultSession(TensorFlowRuntime):
    """It also loads an `Executable`, and so runs the allowed part of any graph."""

    title = "a session"
    precedence = 30

    def serves(self, model: Model) -> bool:
        return isinstance(model, GraphModel) and not isinstance(model, SavedModelFolder)

    def package(self, model: GraphModel) -> Files:
        return safe_meta_graph(model)

    def bind(self, model: GraphModel, signature: str, inputs: Wanted, outputs: Wanted) -> Binding:
        return bind_tensors(model, signature, inputs, outputs)

    def load(self, program: Path | Executable) -> Runner:
        if isinstance(program, Executable):
            return SessionRunner(self.prepared(program), ConfigProto())
        with contextlib.chdir(program), as_run_errors():
            return _ImportedGraph(MetaGraphDef.FromString(Path(META_GRAPH).read_bytes()))

    def prepared(self, executable: Executable) -> Executable:
        return executable


class ShapedSession(DefaultSession):
    """Other rewrites fire when the optimizers trust the inputs' shapes, as they do a function's."""

    title = "a session that trusts declared shapes"
    precedence = 40

    def onednn_settings(self, *, is_small: bool) -> Sequence[bool]:
        return [False, True] if is_small else []

    def prepared(self, executable: Executable) -> Executable:
        """Each input is fed to a new node, and its own then vouches for its shape."""
        graph_def, shaped = GraphDef(), executable.shaped_inputs()
        graph_def.CopyFrom(executable.graph_def)
        taken = {node.name for node in graph_def.node}
        moved = {}
        for node in [node for node in graph_def.node if node.name in shaped]:
            name = f"{node.name}/fed"
            while name in taken:
                name += "_"
            moved[node.name, 0] = name, 0
            dtype = node.attr["dtype"].type
            graph_def.node.add(name=name, op="Placeholder", attr={"dtype": {"type": dtype}})
            node.op, node.attr["T"].type = "EnsureShape", dtype
            del node.attr["dtype"]
            node.input.insert(0, name)
        inputs = {label: moved.get(place, place) for label, place in executable.inputs.items()}
        return replace(executable, graph_def=graph_def, inputs=inputs)


def bind_tensors(model: GraphModel, signature: str, inputs: Wanted, outputs: Wanted) -> Binding:
    """A session takes any tensor by its name, and needs only the inputs that are used."""
    nodes = {node.name for node in model.graph_def.node}
    declared = as_bundle(model).meta.signature_def.get(signature)

    def found(wanted: Wanted, infos: Any) -> dict[Any, str]:
        names = {}
        for label, (key, tensor) in wanted.items():
            tried = infos[key].name if infos and key in infos else "", tensor, key
            if name := next((name for name in tried if name.partition(":")[0] in nodes), None):
                names[label] = name
        return names

    fetched = found(outputs, declared and declared.outputs)
    if lost := [key or tensor for label, (key, tensor) in outputs.items() if label not in fetched]:
        raise BindingError(f"has no output {quoted(lost)}")
    fed = found(inputs, declared and declared.inputs)
    return Binding(signature, fed, fetched, needs_all_inputs=False)


class _ImportedGraph(TensorFlowRunner):
    """Through Python's own API, since that is part of what its user waits for."""

    def __init__(self, meta: MetaGraphDef) -> None:
        with tf.Graph().as_default():
            tf.import_graph_def(meta.graph_def, name="")
            self._session = tf.compat.v1.Session()
        setup = meta.collection_def[SETUP_COLLECTION].node_list.value
        for name in filter(None, [meta.saver_def.restore_op_name, *setup]):
            self._session.run(name)

    def run(self, request: Request, seconds: float) -> Values:
        with as_run_errors():
            values: Any = self.repeat(request)()
        return dict(zip(request.outputs, map(as_array, values), strict=True))

    def repeat(self, request: Request) -> Repeat:
        feeds = {self._element(name): value for name, value in request.inputs.items()}
        fetches = list(map(self._element, request.outputs))
        return functools.partial(self._session.run, fetches, feeds)

    def restart(self) -> None:
        self._session.close()

    def _element(self, name: str) -> object:
        found = self._session.graph.as_graph_element(name)
        return found.outputs[0] if isinstance(found, tf.Operation) and found.outputs else found
