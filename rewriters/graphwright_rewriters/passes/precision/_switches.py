"""A graph with every precision of each unit side by side, and an input that chooses among them.

One session then gives the error of any mix, and the time of each form.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tensorflow.core.framework.types_pb2 import DT_INT32

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.context import Encoding, Precision
from graphwright_rewriters.passes.inference._lift import lift_constants
from graphwright_rewriters.passes.onednn._kernels import INT8_CONVOLUTION, INT8_DEPTHWISE
from graphwright_rewriters.passes.precision._bfloat16 import Bfloat16Builder
from graphwright_rewriters.passes.precision._int8 import Int8Builder, int8_lookups
from graphwright_rewriters.passes.precision._layers import FloatLayer
from graphwright_rewriters.passes.precision._units import Unit, served_loops
from graphwright_rewriters.rewriting import Builder, New, Rewriter, Value, materialize
from graphwright_rewriters.rewriting.functions import SMALL_BYTES
from graphwright_rewriters.rewriting.loops import add_variables


@dataclass
class Branch:
    """The names of its nodes. Those at either end go where a neighbour has the same precision."""

    entry: list[str] = field(default_factory=list)
    body: list[str] = field(default_factory=list)
    exit: list[str] = field(default_factory=list)


@dataclass
class Switchboard:
    input: Node
    """It takes the number of a precision for each label."""
    branches: dict[str, dict[Precision, Branch]]
    has_loops: bool
    """Whether some units may run several times in a call."""

    def choices(self, precisions: Mapping[str, Precision]) -> list[int]:
        chosen = (precisions.get(label, Precision.FLOAT32) for label in self.branches)
        return list(map(list(Precision).index, chosen))


def add_switches(
    rewriter: Rewriter,
    offers: Sequence[tuple[Unit, Sequence[Precision]]],
    layers: Mapping[Node, FloatLayer],
    encodings: Mapping[str, Encoding],
) -> Switchboard:
    """Each unit comes with the precisions that it may have besides float32."""
    places = {label: place for place, label in enumerate({unit.label: 0 for unit, _ in offers})}
    build = Builder(offers[0][0].node)
    fed = build.op("Placeholder", dtype=DT_INT32, shape=[len(places)])
    has_loops = any(unit.node is not unit.caller for unit, _ in offers)
    branches: dict[str, dict[Precision, Branch]] = {label: {} for label in places}
    board = Switchboard(rewriter.add(rewriter.graph.main, fed), branches, has_loops)
    vectors = {rewriter.graph.main: Tensor(board.input)}
    for body, loop in served_loops(rewriter.graph).items():
        [vectors[body]] = add_variables(loop, [vectors[loop.node.scope]], rewriter)
    choices = {scope: build.op("Unpack", each, num=len(places)) for scope, each in vectors.items()}
    written = {layer.result for layer in layers.values() if layer.requantizes}
    for unit, precisions in offers:
        build, layer, forms = Builder(unit.node), layers.get(unit.node), {}
        for precision in (Precision.FLOAT32, *precisions):
            number = build.integers(list(Precision).index(precision), "precision")
            is_on = build.op("Equal", choices[unit.node.scope].output(places[unit.label]), number)
            gates = {tensor: build.op("Switch", tensor, is_on).output(1) for tensor in unit.data}
            value = _form(unit, precision, layer, encodings, rewriter, _Through(gates))
            forms[precision] = materialize.unmade([value])[0]
        rewriter.replace(unit.node, build.op("Merge", *(nodes[-1] for nodes in forms.values())))
        for precision, nodes in forms.items():
            branch = board.branches[unit.label].setdefault(precision, Branch())
            joins = (not unit.is_lookup,) * 2
            if layer and precision == Precision.INT8:
                joins = layer.data in written, layer.requantizes
            _add_nodes(branch, nodes, unit.node, *joins)
    lift_constants(rewriter, SMALL_BYTES)  # A session makes many copies of a function's.
    return board


@dataclass
class _Through:
    gates: Mapping[Tensor, Value]

    def __call__(self, tensor: Tensor) -> Value:
        return self.gates.get(tensor, tensor)


def _form(
    unit: Unit,
    precision: Precision,
    layer: FloatLayer | None,
    encodings: Mapping[str, Encoding],
    rewriter: Rewriter,
    source: Callable[[Tensor], Value],
) -> Value:
    node = unit.node
    if precision == Precision.FLOAT32:
        return Builder.like(node, *map(source, node.inputs))
    if precision == Precision.BFLOAT16:
        return Bfloat16Builder(rewriter.facts, source).lowered(node)[0]
    if layer:
        return Int8Builder(encodings, source).lowered(layer)
    return int8_lookups([node], rewriter, source)[node]


def _add_nodes(
    branch: Branch, nodes: Sequence[New], kernel: Node, joins_before: bool, joins_after: bool
) -> None:
    part = branch.entry if joins_before else branch.body
    for new in nodes:
        is_kernel = new.like is kernel or new.op in (INT8_CONVOLUTION, INT8_DEPTHWISE)
        if new.node and new.op not in ("Const", "Unpack", "Equal", "Switch"):
            stays = is_kernel or new.op in ("PadV2", "DeepCopy")
            (branch.body if stays else part).append(new.node.name)
        if is_kernel:
            part = branch.exit if joins_after else branch.body
