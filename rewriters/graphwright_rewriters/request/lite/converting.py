"""Having TensorFlow's converter make a TFLite file. It crashes on some graphs, and keeps memory."""

from __future__ import annotations

import copy
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.lite.tools import flatbuffer_utils

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.report_pb2 import Count, Report
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.execution.litert import read_outline
from graphwright_rewriters.models import Files, Result
from graphwright_rewriters.models.disarming import disarmed_saved_model, write_here
from graphwright_rewriters.models.interface.keys import DEFAULT_SIGNATURE
from graphwright_rewriters.models.kinds.saved_model import SavedModelFolder
from graphwright_rewriters.models.kinds.tflite import FILE_NAME
from graphwright_rewriters.support import buffers, errands
from graphwright_rewriters.support.disk_space import lack_of_space
from graphwright_rewriters.support.sandbox import StoppedError
from graphwright_rewriters.support.wording import quoted

CONVERTER = "TFLite's converter"

MAX_SECONDS = 1800
_MLIR_DETAILS = re.compile(r"<unknown>:0: (error: )?|loc\(.*?\): |: %\d+ = .*")
_MAX_PROBLEMS = 8
_MAX_PROBLEM_CHARACTERS = 250


def convert(model: Result, report: Report) -> Files:
    """The TFLite file of a SavedModel. The report gets a row for it, with the ops that it has."""
    assert isinstance(model, SavedModelFolder)
    start = time.perf_counter()
    try:
        content = errands.run_apart("gw-converter", _convert, model, seconds=MAX_SECONDS)
    except StoppedError as error:
        raise _cannot_convert(f"It {error}. Try another pipeline, or fewer outputs.") from None
    ops = read_outline(buffers.view(content)).ops
    report.passes.add(
        name=CONVERTER,
        seconds=time.perf_counter() - start,
        nodes_before=report.diff.after.nodes,
        nodes_after=ops.total(),
        changes=[Count(name=op, count=count) for op, count in ops.most_common()],
    )
    return {FILE_NAME: content}


def _convert(model: SavedModelFolder) -> buffers.Content:
    """The model is this process's own copy."""
    keys = [signature.key for signature in model.signatures]
    if not keys:
        raise _cannot_convert("The model has no signature. Name its outputs with --outputs.")
    aliases = _aliases(model, keys)
    keys = [key for key in keys if key not in aliases]
    _bypass_relays(model.graph_def)
    write_here(disarmed_saved_model(model))
    try:
        tags = list(model.meta.meta_info_def.tags)
        content = tf.lite.TFLiteConverter.from_saved_model(".", keys, tags).convert()
    except MemoryError:
        raise
    except Exception as error:  # The loader and the converter raise errors of every kind.
        if lack_of_space(error):
            raise
        problems = [f"{problem}." for problem in sorted(_problems(error))[:_MAX_PROBLEMS]]
        raise _cannot_convert(" ".join([*problems, _advice(model)])) from None
    with buffers.Spool() as spool:
        return spool.add([with_aliases(content, aliases)])


def _bypass_relays(graph_def: GraphDef) -> None:
    """Where signatures share nodes, one's input is another's default, and there a shape is lost."""
    inputs = {node.name for node in graph_def.node if node.op == "Placeholder"}
    for node in graph_def.node:
        if node.op == "PlaceholderWithDefault" and inputs.issuperset(node.input):
            node.op, node.attr["T"].type = "Identity", node.attr["dtype"].type
            for name in ("dtype", "shape"):
                node.attr.pop(name, None)


def _aliases(model: SavedModelFolder, keys: list[str]) -> dict[str, str]:
    """The signatures that are another's function, as a Keras export's `serve` is, with that one.

    The converter would make a copy for each, and then fails on any loop.
    """
    functions, owners = model.signature_functions, dict[str, str]()
    ordered = sorted(functions.keys() & keys, key=lambda key: (key != DEFAULT_SIGNATURE, key))
    found = {key: owners.setdefault(functions[key], key) for key in ordered}
    return {key: owner for key, owner in found.items() if key != owner}


def with_aliases(content: bytes, aliases: Mapping[str, str]) -> bytes:
    if not aliases:
        return content
    model = flatbuffer_utils.convert_bytearray_to_object(content)
    signatures = {signature.signatureKey.decode(): signature for signature in model.signatureDefs}
    for key, owner in aliases.items():
        model.signatureDefs.append(alias := copy.copy(signatures[owner]))
        alias.signatureKey = key.encode()
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def _problems(error: Exception) -> Iterator[str]:
    nodes: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for data in getattr(error, "errors", ()):
        op = data.operator.name.removeprefix("tf.")
        is_missing = data.error_code in (data.ERROR_NEEDS_FLEX_OPS, data.ERROR_NEEDS_CUSTOM_OPS)
        problem = f"It cannot convert {op}" if is_missing else _summary(data.error_message)
        nodes[problem].update(dict.fromkeys(filter(None, [_node_of(data.location)])))
    for problem, names in nodes.items():
        yield f"{problem} (at {quoted(list(names))})" if names else problem
    if not nodes:
        yield _summary(str(error))


def _advice(model: SavedModelFolder) -> str:
    inputs = (model.meta.signature_def[key].inputs.items() for key, _, _ in model.signatures)
    unranked = [key for items in inputs for key, info in items if info.tensor_shape.unknown_rank]
    advice = "Leave nodes out with --signature, --inputs or --outputs, or try another pipeline."
    if unranked:
        name = min(unranked)
        advice += f" Many ops need a rank, and {name!r} has none: give it one, as in "
        advice += f"""-p 'pin_inputs(shape="{name}=?,?,?,3") tflite'."""
    return advice


def _node_of(location: Any) -> str:
    """The innermost call comes first, as `OP:` and then `NODE@FUNCTION`."""
    names = (name for call in location.call for name in re.split(r"[;\s]+", call.name))
    return next((name.partition("@")[0] for name in names if name and name[-1] != ":"), "")


def _summary(message: str) -> str:
    text = _MLIR_DETAILS.sub("", message).strip().partition("\n")[0]
    return text[:_MAX_PROBLEM_CHARACTERS].rstrip(". ")


def _cannot_convert(problem: str) -> InvalidInputError:
    return InvalidInputError(ErrorReason.CANNOT_CONVERT, f"{CONVERTER} gave no file. {problem}")
