"""The converter's errors, which are MLIR's, as sentences that name a node and a fix."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from tensorflow.core.framework import types_pb2
from tensorflow.python.framework.dtypes import as_dtype

from graphwright_protos.v1.report_pb2 import Report
from graphwright_rewriters.analysis.frames import nested_nodes
from graphwright_rewriters.formats.saved_model import SavedModelFolder
from graphwright_rewriters.graph import Graph, Node, Scope, Tensor, traits
from graphwright_rewriters.graph.attrs import REF_OFFSET
from graphwright_rewriters.graph.calls import with_callers
from graphwright_rewriters.graph.tensors import shape_from_proto
from graphwright_rewriters.graph.walk import data_sources, reach
from graphwright_rewriters.support.phrases import quoted, some

_MAX_OPS = 6
_MAX_CUTS = 4
_EXAMPLE_SIZE = 32
_LIST_PASSES = ("upgrade_loops", "replace_lists")
_RARE_DTYPES = (
    *(types_pb2.DT_DOUBLE, types_pb2.DT_COMPLEX64, types_pb2.DT_COMPLEX128),
    *(types_pb2.DT_HALF, types_pb2.DT_BFLOAT16, types_pb2.DT_UINT16, types_pb2.DT_UINT64),
)
_NAMED_OP = re.compile(r"'tf\.(\w+)' op|operation 'tf\.(\w+)'")
_UNSET_VARIABLE = re.compile(r"uninitialized value (\S+)")
# The converter has these ops, but only for tensors of whose shapes it knows enough.
_NEEDS_SHAPES = re.compile(r"Conv|Depthwise|.*Pool|.*MatMul|Einsum|FusedBatchNorm|TensorList")
_IN_PARTS = "To find the part at fault, convert one at a time, with `signatures` or `outputs`."


class Failure(NamedTuple):
    """What the converter said."""

    ops: dict[str, list[str]]
    """Those that it names, each with its nodes."""
    text: str

    @classmethod
    def of(cls, error: Exception) -> Failure:
        ops: defaultdict[str, dict[str, None]] = defaultdict(dict)
        for data in getattr(error, "errors", ()):
            named = "".join(next(iter(_NAMED_OP.findall(data.error_message)), ()))
            op = (
                data.operator.name.removeprefix("tf.") if data.operator.name[:3] == "tf." else named
            )
            ops[op].update(dict.fromkeys(filter(None, [_node_of(data.location)])))
        return cls({op: list(names) for op, names in ops.items()}, str(error))


def explained(
    failure: Failure, model: SavedModelFolder, own_names: Collection[str], report: Report
) -> str:
    """`own_names` are the nodes at the top level of the user's model, which options can name."""
    with model.open() as graph:
        nodes = _named_nodes(failure, graph)
        if not nodes and (special := _special_cause(failure, graph)):
            return special
        problems = list(_problems(failure, nodes)) or ["It fails, and names no node."]
        if _needs_preset(nodes, report):
            return " ".join([*problems, "The default pipeline, `tflite`, rewrites such ops."])
        if any(node.op.startswith("_Mkl") for node in nodes):
            origin = "Those are oneDNN's kernels. Convert the model that this one was made from."
            return " ".join([*problems, origin])
        advice = [*_about_lists(nodes, report), *_about_dtypes(nodes)]
        lacks_shapes = all(_NEEDS_SHAPES.match(n.op) and not _rare_dtype(n) for n in nodes)
        sizes = _about_shapes(model) if lacks_shapes else ""
        way_round = _way_round(nodes, model, graph, own_names) if nodes else _IN_PARTS
        last = f"{sizes} Otherwise, {way_round[0].lower()}{way_round[1:]}" if sizes else way_round
        return " ".join([*problems, *advice, last])


def _node_of(location: Any) -> str:
    """The innermost call comes first, as `OP:` and then `NODE@FUNCTION`."""
    names = (name for call in location.call for name in re.split(r"[;\s]+", call.name))
    return next((name.partition("@")[0] for name in names if name and name[-1] != ":"), "")


def _named_nodes(failure: Failure, graph: Graph) -> list[Node]:
    names = dict.fromkeys(name for names in failure.ops.values() for name in names)
    found = (scope.get(name) for name in names for scope in graph.all_scopes())
    # A constant that has no place is one that the converter made itself.
    unplaced = [op for op, names in failure.ops.items() if not names and op != "Const"]
    return [*filter(None, found), *graph.with_op(*unplaced)]


def _problems(failure: Failure, nodes: list[Node]) -> Iterator[str]:
    places: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for node in nodes:
        dtype = _rare_dtype(node)
        places[node.op + f" in {dtype}" * bool(dtype)][node.name] = None
    for op in sorted(places)[:_MAX_OPS]:
        yield f"It cannot convert {op} (at {quoted(list(places[op]))})."
    if others := sorted(places)[_MAX_OPS:] if nodes else sorted(filter(None, failure.ops)):
        yield f"It cannot convert {some(others, len(others))}."


def _special_cause(failure: Failure, graph: Graph) -> str | None:
    """The faults for which the converter names no node."""
    nodes = [node for scope in graph.all_scopes() for node in scope]
    if unset := _UNSET_VARIABLE.search(failure.text):
        return (
            f"The variable {unset[1]!r} has no value. Give its checkpoint with `checkpoint`, or "
            "convert the SavedModel."
        )
    dtypes = ((node, dtype % REF_OFFSET) for node in nodes for dtype in node.output_dtypes or ())
    quantized = [node for node, dtype in dtypes if dtype and as_dtype(dtype).is_quantized]
    if quantized and "qint" in failure.text:
        node = next((node for node in quantized if node.op != "Const"), quantized[0])
        return (
            f"It cannot convert TensorFlow's own quantized ops, such as {node.op} (at "
            f"{node.name!r}). Convert the float model, with `pipeline='tflite quantize_weights'`."
        )
    writers = [n for n in nodes if any(dtype > REF_OFFSET for dtype in n.input_dtypes or ())]
    variables = graph.main.with_op(*traits.REFERENCE_VARIABLE_OPS)
    if writers and (variable := next(variables, None)):
        return (
            f"It cannot convert a reference variable that is written, such as {variable.name!r} "
            f"({writers[0].op} at {writers[0].name!r}). Choose `signatures` or `outputs` that "
            "write none, or export the model with resource variables."
        )
    return None


def _rare_dtype(node: Node) -> str:
    dtypes = (*(node.input_dtypes or ()), *(node.output_dtypes or ()))
    is_maths = node.op in traits.UNARY_OPS | traits.BINARY_OPS | traits.PRODUCT_OPS
    rare = _RARE_DTYPES if is_maths else set(_RARE_DTYPES) - {types_pb2.DT_COMPLEX64}
    return next((str(as_dtype(dtype).name) for dtype in dtypes if dtype in rare), "")


def _needs_preset(nodes: list[Node], report: Report) -> bool:
    is_rewritable = any(_is_list(n) or _rare_dtype(n) in ("float16", "bfloat16") for n in nodes)
    return is_rewritable and all(row.name not in _LIST_PASSES for row in report.passes)


def _is_list(node: Node) -> bool:
    return node.op.startswith(("TensorList", "TensorArray"))


def _about_lists(nodes: list[Node], report: Report) -> Iterator[str]:
    for row in report.passes if any(map(_is_list, nodes)) else ():
        for group in row.declined[:1] if row.name in _LIST_PASSES else ():
            yield f"{row.name} left {quoted(group.nodes)}, since {group.reason}."


def _about_dtypes(nodes: list[Node]) -> Iterator[str]:
    if "float64" in map(_rare_dtype, nodes):
        yield "Few of LiteRT's ops take float64, so export the model in float32."


def _about_shapes(model: SavedModelFolder) -> str:
    inputs = (model.meta.signature_def[key].inputs.items() for key, _, _ in model.signatures)
    shapes = {key: shape_from_proto(info.tensor_shape) for items in inputs for key, info in items}
    for key, shape in sorted(shapes.items(), key=lambda item: (item[1] is not None, item[0])):
        if shape is None:
            return (
                f"The input {key!r} has no rank: give `check.samples`, or its sizes as in "
                f"`check.shapes={{{key!r}: [1, 224, 224, 3]}}`."
            )
        if None in shape:
            example = {key: [size or _EXAMPLE_SIZE for size in shape]}
            return (
                f"The input {key!r} has open sizes: give `check.samples`, or fix them as in "
                f"`check.shapes={example}`."
            )
    return ""


def _way_round(
    nodes: list[Node], model: SavedModelFolder, graph: Graph, own_names: Collection[str]
) -> str:
    # Of equal nodes in several signatures, the converter may name only one.
    kinds = {(node.op, _rare_dtype(node)) for node in nodes if not _NEEDS_SHAPES.match(node.op)}
    twins = (n for n in graph.with_op(*dict(kinds)) if (n.op, _rare_dtype(n)) in kinds)
    failing = with_callers(graph, [*nodes, *twins])
    clean = [
        key
        for key, _, outputs in model.signatures
        if failing.keys().isdisjoint(reach(_nodes_named(graph, outputs), Node.predecessors))
    ]
    if 0 < len(clean) < len(model.signatures):
        return f"To leave that out, add `signatures={clean}`."
    # In TensorFlow 2's layout, the top level only calls the signatures' functions.
    served = model.signature_functions.values()
    scope = next((node.scope for node in failing if node.scope.name in served), graph.main)
    option, tensors = _cut([node for node in failing if node.scope is scope], scope)
    if not 0 < len(tensors) <= _MAX_CUTS:
        return "Export the model without that part, and compute it in your own code."
    cut = f"`{option}={[tensor.name for tensor in tensors]}`"
    if all(tensor.node.name in own_names for tensor in tensors):
        return f"To compute that part in your own code, cut the model with {cut}."
    return (
        "To compute that part in your own code, write one graph with `pipeline='tflite'` and "
        f"`output='model.pb'`, and convert that with {cut}."
    )


def _nodes_named(graph: Graph, names: list[str]) -> list[Node]:
    return [tensor.node for tensor in map(graph.main.find_tensor, names) if tensor]


def _cut(failing: list[Node], scope: Scope) -> tuple[str, list[Tensor]]:
    """The tensors just after these nodes or just before them, whichever keeps more of the graph."""
    before, after = reach(failing, data_sources), reach(failing, Node.successors)
    sources = scope.with_op("_Arg", *traits.PLACEHOLDER_OPS)
    inputs = {node for node in sources if Tensor(node).dtype != types_pb2.DT_RESOURCE}
    varying = reach(inputs, Node.successors)
    starts = [t for n in after if n not in before for t in n.inputs if t.node in before]
    ends = [t for n in after for t in n.inputs if t.node not in after and n in before]
    option, tensors = ("inputs", starts) if len(before) < len(after) else ("outputs", ends)
    found = [t for t in dict.fromkeys(tensors) if t.node in varying]
    nested = nested_nodes(scope)
    is_usable = not any(
        tensor.node in nested or tensor.node in inputs or tensor.dtype == types_pb2.DT_VARIANT
        for tensor in found
    )
    return option, found if is_usable else []
