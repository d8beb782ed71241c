from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.context import Precision
from graphwright_rewriters.options import Options
from graphwright_rewriters.passes.lossy._base import KEPT, LossyPass
from graphwright_rewriters.passes.precision._bfloat16 import Bfloat16Builder, region_around
from graphwright_rewriters.passes.precision._int8 import Int8Builder, has_encodings, int8_lookups
from graphwright_rewriters.passes.precision._layers import float_layers
from graphwright_rewriters.passes.precision._units import Unit, find_units, served_loops
from graphwright_rewriters.rewriting import Builder, Facts, GraphPass, Pass, Rewriter, Value, option
from graphwright_rewriters.rewriting.control_deps import is_removable
from graphwright_rewriters.rewriting.loops import remove_dead_variables
from graphwright_rewriters.targets import Feature, Target


@dataclass(frozen=True)
class LowerPrecision(GraphPass, LossyPass):
    """Compute in bfloat16 or int8: the quickest mix of them that fits the budget.

    Each of oneDNN's kernels gets its own precision, by the time that it saves and the error that
    it adds, both measured on this machine. That holds inside loops too. Without a budget the
    result is held to 2%. If nothing fits, it stays exact. It runs after `serving`, which is added
    if the pipeline lacks it, and needs an x86 [target](targets.md).
    [Accuracy](accuracy.md#lower-precision) has the details.
    """

    name = "lower_precision"
    requires = Feature.TENSORFLOW | Feature.CPU | Feature.ONEDNN
    is_calibrated = True
    needs_onednn_kernels = True

    dtype: str = option("any", "`bfloat16` or `int8`, to use that one alone.")

    def __post_init__(self) -> None:
        if self.dtype not in ("any", Precision.BFLOAT16, Precision.INT8):
            raise ValueError(f"dtype must be bfloat16 or int8, not {self.dtype!r}")

    def for_request(self, options: Options) -> Pass:
        if obstacle := options.target.obstacle_here():
            message = f"{obstacle} So {self.name} cannot measure it. Choose another `target`."
            raise InvalidInputError(ErrorReason.CANNOT_RUN, message)
        if not self.precisions(options):
            bfloat16 = f"bfloat16 needs the target {Target.least_with(Feature.BFLOAT16)}"
            int8 = "int8 is calibrated on real inputs, which `check.samples` gives"
            needs = {"any": f"{bfloat16}, and {int8}", "bfloat16": bfloat16, "int8": int8}
            message = f"{self.name} has no precision to use: {needs[self.dtype]}."
            raise InvalidInputError(ErrorReason.INVALID_OPTION, message)
        return self

    def precisions(self, options: Options) -> list[Precision]:
        """Those that it may use."""
        offered = {
            Precision.BFLOAT16: options.target.has(Feature.BFLOAT16),
            Precision.INT8: any(not sample.made_up for sample in options.check.samples),
        }
        return [each for each in offered if offered[each] and self.dtype in ("any", each)]

    def keeps(self, unit: Unit, facts: Facts) -> bool:
        """By its own name or that of its weights."""
        constants = (path[-1] for t in unit.node.inputs if (path := facts.constant_path(t)))
        return any(node.label in self.keep for node in (unit.node, *constants))

    def apply(self, rewriter: Rewriter) -> None:
        units, mix = find_units(rewriter.facts), rewriter.graph.context.mix
        if not units:
            rewriter.log.note("It found none of oneDNN's kernels outside branches.")
        chosen: dict[Precision, list[Unit]] = {precision: [] for precision in Precision}
        for unit in units:
            chosen[mix.precisions.get(unit.label, Precision.FLOAT32)].append(unit)
        for unit in chosen[Precision.FLOAT32]:
            reason = "a lower precision would gain too little for its error"
            rewriter.declined(unit.node, KEPT if self.keeps(unit, rewriter.facts) else reason)
        _use_int8(chosen[Precision.INT8], units, rewriter)
        _use_bfloat16(chosen[Precision.BFLOAT16], rewriter)
        _release_weights(rewriter)


def _use_int8(chosen: Sequence[Unit], units: Sequence[Unit], rewriter: Rewriter) -> None:
    encodings = rewriter.graph.context.mix.encodings
    builder, layers = Int8Builder(encodings), float_layers(units, rewriter.facts) if chosen else {}
    tables: dict[str, list[Node]] = {}
    for unit in chosen:
        if unit.is_lookup:
            tables.setdefault(unit.label, []).append(unit.node)
        elif (layer := layers.get(unit.node)) and has_encodings(layer, encodings):
            rewriter.replace(unit.node, builder.lowered(layer))
            rewriter.changed("layers lowered to int8")
        else:
            rewriter.declined(unit.node, "the samples have not calibrated it")
    _measure_narrow({tensor: image.value for tensor, image in builder.images.items()}, rewriter)
    for lookups in tables.values():
        for lookup, wide in int8_lookups(lookups, rewriter).items():
            rewriter.replace(lookup, wide)
        rewriter.changed("tables lowered to int8")


def _use_bfloat16(chosen: Sequence[Unit], rewriter: Rewriter) -> None:
    builder = Bfloat16Builder(rewriter.facts)
    for node in region_around({unit.node: None for unit in chosen}, rewriter.facts):
        builder.lower(node, rewriter)
    _measure_narrow(builder.results, rewriter)
    tables = {unit.label for unit in chosen if unit.is_lookup}
    rewriter.changed("kernels lowered to bfloat16", sum(not unit.is_lookup for unit in chosen))
    rewriter.changed("tables lowered to bfloat16", len(tables))


def _release_weights(rewriter: Rewriter) -> None:
    """A loop still hands on those in float32."""
    for loop in reversed(served_loops(rewriter.graph).values()):
        starts = [tensor.node for tensor in loop.node.inputs]
        remove_dead_variables(loop, rewriter)
        unused = (node for node in dict.fromkeys(starts) if node.op == "Const" and not node.uses)
        rewriter.remove(filter(is_removable, unused))


def _measure_narrow(narrow: Mapping[Tensor, Value], rewriter: Rewriter) -> None:
    """Or a tensor would be widened just for its shape."""
    for shape in list(rewriter.nodes("Shape")):
        if shape.is_live and (value := narrow.get(shape.inputs[0])):
            rewriter.replace(shape, Builder.like(shape, value))
