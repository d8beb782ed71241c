"""Post-training quantization of a float32 file, with any of its weights kept in float."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from typing import Any

from tensorflow.lite.python import convert

from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.lite import weights
from graphwright_rewriters.lite.calibration import calibrated
from graphwright_rewriters.lite.flatbuffer import packed, spooled, with_aliases, with_unique_names
from graphwright_rewriters.lite.regions import regions_of
from graphwright_rewriters.support import buffers


class Quantizer(ABC):
    sizes: dict[str, int]
    """The weights that it can quantize, each with its number of elements."""
    regions: Collection[str] = ()
    """The ops between those, which it can also quantize. Each region goes by its last op."""
    kept: Collection[str] = ()
    """Those that its pass was told to leave."""

    @abstractmethod
    def quantized(self, kept: Collection[str]) -> bytes: ...


class WeightQuantizer(Quantizer):
    """Dynamic-range quantization, or float16 weights."""

    def __init__(self, content: buffers.Content, dtype: str, least_elements: int) -> None:
        self._content, self._dtype, self._least = content, dtype, least_elements
        found = _storable(with_unique_names(content), dtype, least_elements)
        self.sizes = {weight.label: weight.elements for weight in found}

    def quantized(self, kept: Collection[str]) -> bytes:
        model = with_unique_names(self._content)
        chosen = [w for w in _storable(model, self._dtype, self._least) if w.label not in kept]
        weights.store(model, chosen, self._dtype)
        return packed(model)


class ActivationQuantizer(Quantizer):
    """Full int8 quantization. The ops that read a kept weight stay in float too.

    What ruins a model often has no weights, as when a mask of -10000 sets the range of attention's
    scores. So a region between layers can be kept as a weight can.
    """

    def __init__(
        self, content: buffers.Content, data: Callable[[str], Iterable[dict[str, Array]]]
    ) -> None:
        """Calibrates on what `data` gives for each signature's key."""
        model = with_unique_names(content)
        found = _storable(model, "", 0)
        self.sizes = {weight.label: weight.elements for weight in found}
        self._ops: dict[str, list[str]] = {}
        for weight in found:
            readers = (weights.label_of(weight.graph, op) for op, _ in weight.readers)
            self._ops.setdefault(weight.label, []).extend(readers)
        layers = {op for ops in self._ops.values() for op in ops}
        regions = {ops[-1]: ops for ops in regions_of(model, layers)}
        self.regions, self._ops = list(regions), self._ops | regions
        # TFLite's quantizer takes one signature for each subgraph.
        owners: dict[int, Any] = {}
        self._aliases = {}
        for signature in model.signatureDefs:
            if (owner := owners.setdefault(signature.subgraphIndex, signature)) is not signature:
                self._aliases[signature.signatureKey.decode()] = owner.signatureKey.decode()
        model.signatureDefs = list(owners.values())
        keys = [signature.signatureKey.decode() for signature in model.signatureDefs]
        feeds = [(key, feed) for key in keys for feed in data(key)]
        self._calibrated = spooled(calibrated(model, feeds))

    def quantized(self, kept: Collection[str]) -> bytes:
        ops = {op for label in kept for op in self._ops.get(label, [label])}
        content = convert.mlir_quantize(bytes(self._calibrated), denylisted_nodes=sorted(ops))
        return with_aliases(content, self._aliases)


def _storable(model: Any, dtype: str, least_elements: int) -> list[weights.LiteWeight]:
    found = weights.weights_of(model, least_elements)
    return [weight for weight in found if weights.is_storable(model, weight, dtype)]
