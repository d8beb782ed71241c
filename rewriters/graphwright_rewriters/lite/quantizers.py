"""Post-training quantization of a float32 file, with any of its weights kept in float."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from typing import Any

from tensorflow.lite.python import convert
from tensorflow.lite.python.optimize import calibrator

from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.lite import weights
from graphwright_rewriters.lite.flatbuffer import packed, spooled, unpacked, with_aliases
from graphwright_rewriters.support import buffers

# Other inputs go past the ranges of the samples, and clipping costs far more than a coarser step.
_HEADROOM = 1.25


class Quantizer(ABC):
    sizes: dict[str, int]
    """The weights that it can quantize, each with its number of elements."""
    kept: Collection[str] = ()
    """Those that its pass was told to leave."""

    @abstractmethod
    def quantized(self, kept: Collection[str]) -> bytes: ...


class WeightQuantizer(Quantizer):
    """Dynamic-range quantization, or float16 weights."""

    def __init__(self, content: buffers.Content, dtype: str, least_elements: int) -> None:
        self._content, self._dtype, self._least = content, dtype, least_elements
        found = _storable(unpacked(bytes(content)), dtype, least_elements)
        self.sizes = {weight.label: weight.elements for weight in found}

    def quantized(self, kept: Collection[str]) -> bytes:
        model = unpacked(bytes(self._content))
        chosen = [w for w in _storable(model, self._dtype, self._least) if w.label not in kept]
        weights.store(model, chosen, self._dtype)
        return packed(model)


class ActivationQuantizer(Quantizer):
    """Full int8 quantization. The op that reads a kept weight stays in float too."""

    def __init__(
        self, content: buffers.Content, data: Callable[[str], Iterable[dict[str, Array]]]
    ) -> None:
        """Calibrates on what `data` gives for each signature's key."""
        model = unpacked(bytes(content))
        self.sizes = {weight.label: weight.elements for weight in _storable(model, "", 0)}
        # TFLite's quantizer takes one signature for each subgraph.
        owners: dict[int, Any] = {}
        self._aliases = {}
        for signature in model.signatureDefs:
            if (owner := owners.setdefault(signature.subgraphIndex, signature)) is not signature:
                self._aliases[signature.signatureKey.decode()] = owner.signatureKey.decode()
        model.signatureDefs = list(owners.values())
        keys = [signature.signatureKey.decode() for signature in model.signatureDefs]
        feeds = [(key, feed) for key in keys for feed in data(key)]
        measuring = calibrator.Calibrator(calibrator.add_intermediate_tensors(packed(model)))
        calibrated = unpacked(measuring.calibrate(lambda: iter(feeds)))
        for tensor in (tensor for graph in calibrated.subgraphs for tensor in graph.tensors or ()):
            if (ranges := tensor.quantization) and ranges.min is not None:
                ranges.min, ranges.max = _HEADROOM * ranges.min, _HEADROOM * ranges.max
        self._calibrated = spooled(packed(calibrated))

    def quantized(self, kept: Collection[str]) -> bytes:
        content = convert.mlir_quantize(bytes(self._calibrated), denylisted_nodes=sorted(kept))
        return with_aliases(content, self._aliases)


def _storable(model: Any, dtype: str, least_elements: int) -> list[weights.LiteWeight]:
    found = weights.weights_of(model, least_elements)
    return [weight for weight in found if weights.is_storable(model, weight, dtype)]
