"""The program that a `LitePass` edits."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.lite.outline import read_outline
from graphwright_rewriters.lite.quantizers import Quantizer
from graphwright_rewriters.support import buffers


@dataclass
class LiteFile:
    content: buffers.Content
    calibration_data: Callable[[str], Iterable[dict[str, Array]]]
    """Gives the real inputs of a signature, by its key."""
    earlier: Quantizer | None = None
    """That of an earlier run of the same passes on it, so that it is calibrated only once."""
    quantized_by: object = None
    """The one pass that is to quantize it, since each starts from float32."""
    quantizer: Quantizer | None = None
    """What that pass used. A budget makes further files with it."""

    @property
    def node_count(self) -> int:
        return read_outline(buffers.view(self.content)).ops.total()
