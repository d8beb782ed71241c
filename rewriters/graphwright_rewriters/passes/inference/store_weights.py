from __future__ import annotations

from dataclasses import dataclass

from tensorflow.python.framework.dtypes import as_dtype

from graphwright_rewriters.analysis.frames import LoopDepths
from graphwright_rewriters.analysis.regions import region_name
from graphwright_rewriters.graph import Graph, Node, Tensor
from graphwright_rewriters.graph.traits import FLOW_OPS, FUNCTIONAL_OPS, RESHAPE_OPS
from graphwright_rewriters.graph.values import Array, spelled_out, stored_bytes
from graphwright_rewriters.graph.walk import ancestors, reach
from graphwright_rewriters.passes.inference._lift import lift_constants
from graphwright_rewriters.passes.inference._products import FUSED_ACTIVATIONS, fused_steps, unfused
from graphwright_rewriters.passes.inference.freeze import Freeze
from graphwright_rewriters.rewriting import Builder, Facts, GraphPass, Rewriter, option
from graphwright_rewriters.rewriting.control_deps import anchor
from graphwright_rewriters.rewriting.facts import MAX_FOLDED_BYTES
from graphwright_rewriters.targets import Feature

# Loading makes about twelve copies of a constant. At the lower limit, a variable's objects take
# as much. Kernels are quicker on constants, so the higher one holds while such constants are few.
_MAX_CONSTANT_BYTES, _MAX_AMONG_MANY = 8 << 10, 4 << 10
_FEW_BYTES = 256 << 10
_MOVING_OPS = RESHAPE_OPS | {"Identity", "Transpose"}


@dataclass(frozen=True)
class StoreWeights(GraphPass):
    """Move large weights into the checkpoint of a SavedModel, as variables that nothing writes.

    TensorFlow's loader and each of its optimizers copy every constant, but a variable is read once.
    So with its constants of over 8 KiB stored, a model starts several times sooner, in a fraction
    of the memory. The op that reads the variable takes the constant's name. A weight is stored
    once however many ops read it, and an op that reads nothing else then runs in each call.

    oneDNN cannot lay out a variable ahead of time, and on some processors its fused product is then
    slower than the plain one. So for a CPU, a `_FusedMatMul` of stored weights is taken apart
    again, and left to TensorFlow as in the original. Before a reshape, where TensorFlow would not
    have fused the original, a marked `Identity` keeps it apart.

    A weight that `quantize_weights` has narrowed is widened only once its layer's data are there,
    and no kernel keeps the result. So few are in memory as float32 at a time.

    A loop's or a branch's weights are stored too, and passed in. The pass leaves the entries of
    tables, the constants that the original had inside other functions, and its compressed
    constants, which TensorFlow widens once as it loads them. It does nothing to a frozen graph, a
    `.meta` file or a lowered program.
    """

    name = "store_weights"
    needs_guards = True
    ends_training = True

    keep_constants: bool = option(
        False,
        "Leave the weights in the graph. The model is slower to start and far larger in memory, "
        "but with oneDNN may run quicker.",
    )

    def apply(self, rewriter: Rewriter) -> None:
        graph, facts = rewriter.graph, rewriter.facts
        if self.keep_constants or not graph.gets_checkpoint:
            return
        lift_constants(rewriter, _MAX_AMONG_MANY)
        refusals = {node: _refusal(node, facts) for node in _large_constants(graph, facts)}
        for node, refusal in refusals.items():
            if refusal:
                rewriter.declined(node, refusal)
            elif (value := spelled_out(node, 0)) is not None:
                widening = _widening_of(node, graph)
                if graph.context.target.has(Feature.CPU):
                    _unfuse_readers(widening[-1] if widening else node, rewriter)
                if widening:
                    _widen_briefly(widening, rewriter)
                _store(node, value, rewriter)
                rewriter.changed("weights stored")


def _large_constants(graph: Graph, facts: Facts) -> list[Node]:
    """Not the entries of a table, which converters look for among the constants."""
    needed = ancestors(tensor.node for tensor in graph.outputs)
    sizes = {
        node: stored_bytes(node)
        for node in graph.main.with_op("Const")
        if node in needed and facts.is_plain(node) and "value" in node.proto.attr
    }
    between = sum(size for size in sizes.values() if _MAX_AMONG_MANY < size <= _MAX_CONSTANT_BYTES)
    limit = _MAX_CONSTANT_BYTES if between <= _FEW_BYTES else _MAX_AMONG_MANY
    return [node for node, size in sizes.items() if size > limit]


def _widening_of(constant: Node, graph: Graph) -> list[Node]:
    """The ops that make a float32 weight of it, if a lossy pass has narrowed that."""
    ops: list[Node] = []
    for expected in ("Cast", "Mul", "AddV2"):
        reader = _sole_reader(ops[-1] if ops else constant)
        if not reader or reader.op != expected:
            break
        ops.append(reader)
        if reader.label in graph.context.roundings:
            return ops
    return []


def _widen_briefly(widening: list[Node], rewriter: Rewriter) -> None:
    """Else a call would widen all its weights as it starts, and oneDNN would keep its copies."""
    weight, facts = widening[-1], rewriter.facts
    copies = reach([weight], lambda node: [n for n, _ in node.uses if n.op in _MOVING_OPS])
    for layer in [n for copy in copies for n, _ in copy.uses if n.attr("is_filter_const")]:
        layer.edit_attrs()["is_filter_const"].b = False
    while (reader := _sole_reader(weight)) and reader.op in _MOVING_OPS:
        weight = reader
    # Only a sole reader that needs all its inputs can lend one, with no circle and no dead branch.
    is_strict = reader and facts.is_plain(reader) and reader.op not in FLOW_OPS | FUNCTIONAL_OPS
    if reader and is_strict and reader.inputs[0].node is not weight:
        rewriter.add_control(widening[0], anchor(reader.inputs[0], facts))


def _sole_reader(node: Node) -> Node | None:
    return next(iter(node.uses)).node if node.has_single_use else None


def _refusal(constant: Node, facts: Facts) -> str | None:
    dtype = as_dtype(constant.attr("dtype"))
    if dtype.is_quantized or not dtype.is_numpy_compatible:
        return f"no variable is made of {dtype.name}"
    if region_name(constant):
        return "it is replicated"
    if _widening_of(constant, facts.graph):
        return None
    if constant.uses and all(_widens_once(reader, facts) for reader, _ in constant.uses):
        return "TensorFlow widens it once, and would then do so in every call"
    return None


def _unfuse_readers(weights: Node, rewriter: Rewriter) -> None:
    facts = rewriter.facts
    for product in [n for n, slot in weights.uses if slot == 1 and fused_steps(n, facts)]:
        rewriter.replace(product, unfused(product, facts, stays_apart=_is_reshaped(product)))
        rewriter.changed("products unfused")


def _is_reshaped(product: Node) -> bool:
    ends = [product, *(user for user, _ in product.uses if user.op in FUSED_ACTIVATIONS)]
    return any(user.op == "Reshape" for node in ends for user, _ in node.uses)


def _widens_once(reader: Node, facts: Facts) -> bool:
    """Not where the weight may have been a variable, which the original widened in every call."""
    graph = facts.graph
    if reader.op != "Cast" or (facts.constant_size(reader.inputs[0]) or 0) * 4 > MAX_FOLDED_BYTES:
        return False
    return not graph.added_bytes[Freeze.name]


def _store(node: Node, value: Array, rewriter: Rewriter) -> None:
    build, dtype = Builder(node), node.attr("dtype")
    name = node.scope.fresh_name(f"{node.name}/stored")
    handle = build.op("VarHandleOp", dtype=dtype, shape=value.shape, shared_name=name)
    # A session would refuse a device that it lacks at the top level, and not inside a function.
    read = build.op("ReadVariableOp", handle.named(name).on(""), dtype=dtype)
    if entries := LoopDepths.of(rewriter.graph).entries(node):
        for entry in entries:
            frame = {key: entry.attr(key) for key in ("frame_name", "parallel_iterations")}
            read = build.op("Enter", read, is_constant=True, **frame)
        read = build.op("Identity", Tensor(rewriter.add(node.scope, read)))
    rewriter.replace(node, read)
    rewriter.graph.variables[name] = value
