from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_FLOAT, DT_QUINT8

from graphwright_rewriters.graph import Graph, Node, Scope
from graphwright_rewriters.graph.devices import host_of
from graphwright_rewriters.graph.marks import functions_set_apart, is_compiled
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.lite.file import LiteFile
from graphwright_rewriters.lite.quantizers import Quantizer, WeightQuantizer
from graphwright_rewriters.options import Options
from graphwright_rewriters.passes.lossy._base import RoundingPass
from graphwright_rewriters.passes.lossy._grids import STEPS, Grid, closest_grid
from graphwright_rewriters.passes.lossy._quantize_file import FileQuantization
from graphwright_rewriters.passes.lossy._tables import lookups_of, narrow_lookups, widened
from graphwright_rewriters.rewriting import Builder, New, Pass, Rewriter, option
from graphwright_rewriters.rewriting.facts import MAX_FOLDED_BYTES
from graphwright_rewriters.targets import LITERT


@dataclass(frozen=True)
class QuantizeWeights(RoundingPass):
    """Store each large float32 weight in 8 bits, or as float16.

    The op that widens a weight takes its name, and the model still computes in float32. An 8-bit
    weight has a range for each channel, along whichever axis is closest, or else just one.
    A SavedModel keeps the narrow weights in its checkpoint and widens them in each call, while a
    frozen graph is widened as it loads. A SavedModel's table, or any of over 10 MiB, is looked up
    first, and only those rows are widened.
    For a `.tflite` output, the file is quantized after it has been converted: 8 bits are then
    TFLite's dynamic-range quantization. The result is [approximate](accuracy.md).

    It leaves masks, the statistics of batch norms, and functions that XLA compiles. Run it after
    `inference` or `serving`, which fold those statistics away.
    """

    name = "quantize_weights"
    counts_as = "weights quantized"

    dtype: str = option("int8", "`int8` or `float16`.")
    minimum_size: int = option(1024, "Leave the weights with fewer elements.", minimum=0)
    per_channel: bool = option(True, "False gives one range, for OpenCV and TensorFlow before 2.1.")
    gather_first: bool = option(True, "False stores a table as it does any other weight.")

    def __post_init__(self) -> None:
        if self.dtype not in ("int8", "float16"):
            raise ValueError(f"dtype must be int8 or float16, not {self.dtype!r}")

    def for_request(self, options: Options) -> Pass:
        return _InFile(**vars(self)) if options.target == LITERT else self

    def scopes(self, graph: Graph) -> list[Scope]:
        compiled = functions_set_apart(graph)
        return [scope for scope in graph.scopes() if scope.name not in compiled]

    def least_elements(self) -> int:
        return self.minimum_size

    def rounded(self, value: Array) -> Array:
        if self.dtype == "float16":
            return value.astype(np.float16).astype(np.float32)
        grid = self._grid(value)
        return np.asarray(grid.least + grid.indices(value) * grid.step, np.float32)

    def store(self, node: Node, value: Array, rewriter: Rewriter) -> str | None:
        if is_compiled(node.proto):
            return "it is compiled by XLA or replicated"
        is_large = value.nbytes > MAX_FOLDED_BYTES
        is_stored = rewriter.graph.gets_checkpoint and node.scope is rewriter.graph.main
        looks_up = self.gather_first and (is_large or is_stored)
        if looks_up and (lookups := lookups_of(node, rewriter.facts)):
            for lookup, wide in narrow_lookups(node, self._parts(value), lookups, rewriter).items():
                rewriter.replace(lookup, wide)
            return None
        if is_large and not is_stored:
            rewriter.log.note(f"{node.label} is over 10 MiB, so TensorFlow widens it in each call.")
        build = Builder(node)
        if is_stored or self.dtype == "float16":
            parts = (build.constant(part, role=role) for role, part in self._parts(value).items())
            rewriter.replace(node, widened(build, *parts))
        else:
            rewriter.set_device(node, host_of(node.device))
            rewriter.replace(node, self._dequantized(build, value))
        return None

    def _parts(self, value: Array) -> dict[str, Array]:
        """The operands of `widened`, by role."""
        if self.dtype == "float16":
            return {"float16": value.astype(np.float16)}
        return self._grid(value).parts(value)

    def _dequantized(self, build: Builder, value: Array) -> New:
        """The form that other tools know."""
        grid = self._grid(value)
        shape = () if grid.axis is None else (-1,)
        ends = {"min": grid.least, "max": grid.least + STEPS * grid.step}
        inputs = [
            build.constant(grid.indices(value), DT_QUINT8, "quantized"),
            *(build.constant(end.reshape(shape), DT_FLOAT, role) for role, end in ends.items()),
        ]
        # On this grid the modes agree. Old readers know only the first, which takes no axis.
        if grid.axis is None:
            return build.op("Dequantize", *inputs, mode="MIN_FIRST")
        return build.op("Dequantize", *inputs, mode="MIN_COMBINED", axis=grid.axis)

    def _grid(self, value: Array) -> Grid:
        return closest_grid(value) if self.per_channel else Grid.along(value, None)


@dataclass(frozen=True)
class _InFile(FileQuantization, QuantizeWeights):  # type: ignore[misc]
    """TFLite's converter would widen quantized weights again, so its file is quantized instead."""

    def quantizer_for(self, file: LiteFile) -> Quantizer:
        return WeightQuantizer(file.content, self.dtype, self.minimum_size)
