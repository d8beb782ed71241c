"""The outputs of a training graph that names none."""

from __future__ import annotations

from graphwright_rewriters.analysis.outputs import likely_outputs
from graphwright_rewriters.analysis.predictions import predictions
from graphwright_rewriters.graph import Graph
from graphwright_rewriters.support.phrases import some

_NAMES_SHOWN = 8


def guess_outputs(graph: Graph, warnings: list[str]) -> list[str]:
    """What nothing consumes would take in the saver and the training step."""
    names = [tensor.name for tensor in predictions(graph)]
    if set(names) != {tensor.name for tensor in likely_outputs(graph)}:
        taken = some(names, len(names), _NAMES_SHOWN)
        warnings.append(
            f"No outputs were named, so these were taken, the likeliest first: {taken}. Savers, "
            "summaries, initializers, gradients and updates were left out. Choose with `outputs`."
        )
    return names
