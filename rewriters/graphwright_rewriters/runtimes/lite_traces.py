"""Where the time of a TFLite file goes. LiteRT offers Python no profiler, so each op runs alone."""

from __future__ import annotations

import copy
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.tools import flatbuffer_utils

from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.lite.flatbuffer import unpacked
from graphwright_rewriters.lite.outline import read_outline
from graphwright_rewriters.runtimes.traces import Event

_RUNS = 5
_MAX_OPS = 2_000


def op_by_op(
    content: bytes, key: str, run_whole: Callable[[], Callable[[int, int], Array]]
) -> list[Event]:
    """An event for each op, on the values that it gets in a call, if all can run so.

    `run_whole` makes that call, and gives the value of each tensor by its index and its subgraph.
    """
    outline = read_outline(content)
    if outline.functions or outline.keeps_state or outline.ops.total() > _MAX_OPS:
        return []
    model = unpacked(content)
    places = {(s.signatureKey or b"").decode(): s.subgraphIndex for s in model.signatureDefs or ()}
    place, value_of = places.get(key, 0), run_whole()
    try:
        return list(_events(model, model.subgraphs[place], lambda index: value_of(index, place)))
    except (RuntimeError, ValueError):
        return []


def _events(model: Any, graph: Any, value_of: Callable[[int], Array]) -> Iterator[Event]:
    from ai_edge_litert import interpreter

    for op in graph.operators or ():
        content, fed = _alone(model, graph, op, value_of)
        alone = interpreter.Interpreter(model_content=content)
        alone.allocate_tensors()
        for index, value in fed.items():
            alone.set_tensor(index, value)
        times = []
        for _ in range(_RUNS):
            start = time.perf_counter()
            alone.invoke()
            times.append(time.perf_counter() - start)
        # The converter joins the names of all the nodes that went into an op.
        name = (graph.tensors[op.outputs[0]].name or b"").decode(errors="replace").partition(";")[0]
        yield Event(
            name, flatbuffer_utils.opcode_to_name(model, op.opcodeIndex), statistics.median(times)
        )


def _alone(
    model: Any, graph: Any, op: Any, value_of: Callable[[int], Array]
) -> tuple[bytes, dict[int, Array]]:
    """A file with this one op, and the values of its inputs."""
    used = list(dict.fromkeys(index for index in (*op.inputs, *op.outputs) if index >= 0))
    small, part, single = schema.ModelT(), schema.SubGraphT(), copy.copy(op)
    small.version, small.operatorCodes = model.version, model.operatorCodes
    small.subgraphs, small.buffers = [part], [schema.BufferT()]
    part.operators, part.tensors, fed = [single], [], {}
    for place, index in enumerate(used):
        part.tensors.append(tensor := copy.copy(graph.tensors[index]))
        small.buffers.append(model.buffers[tensor.buffer])
        tensor.buffer = place + 1
        if small.buffers[-1].data is None and index not in op.outputs:
            fed[place] = value_of(index)
            tensor.shape = list(fed[place].shape)
    single.inputs, single.outputs = (
        [used.index(index) if index >= 0 else index for index in indices]
        for indices in (op.inputs, op.outputs)
    )
    part.inputs, part.outputs = list(fed), single.outputs
    return bytes(flatbuffer_utils.convert_object_to_bytearray(small)), fed
