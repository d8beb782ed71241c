from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphwright_rewriters.graph import Node
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.passes.lossy._base import RoundingPass
from graphwright_rewriters.rewriting import Builder, Rewriter, option


@dataclass(frozen=True)
class RoundWeights(RoundingPass):
    """Round each float32 weight of over 15 elements to a few values, so that the file zips well.

    The values are the middles of equal steps from the weight's least to its greatest. The graph
    keeps its ops and its size. The result is [approximate](accuracy.md).
    """

    name = "round_weights"
    counts_as = "weights rounded"

    num_steps: int = option(256, "How many values each weight may have.", minimum=1)

    def least_elements(self) -> int:
        return 16

    def rounded(self, value: Array) -> Array:
        least = float(value.min())
        step = (float(value.max()) - least) / self.num_steps
        if not step:
            return value
        steps = np.minimum(np.floor((value.astype(np.float64) - least) / step), self.num_steps - 1)
        return np.asarray(least + (steps + 0.5) * step, np.float32)

    def store(self, node: Node, value: Array, rewriter: Rewriter) -> str | None:
        if value.min() == value.max():
            return "it has one value already"
        rewriter.replace(node, Builder(node).constant(self.rounded(value)))
        return None
