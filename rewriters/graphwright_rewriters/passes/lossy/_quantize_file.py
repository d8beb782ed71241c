"""What the passes that quantize a converted TFLite file share."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass

from graphwright_rewriters.lite.file import LiteFile
from graphwright_rewriters.lite.flatbuffer import spooled
from graphwright_rewriters.lite.quantizers import Quantizer
from graphwright_rewriters.passes.lossy._base import KEPT, LossyPass
from graphwright_rewriters.rewriting import LitePass, Log


@dataclass(frozen=True)
class _Named:
    label: str


@dataclass(frozen=True)
class FileQuantization(LitePass, LossyPass):
    @abstractmethod
    def quantizer_for(self, file: LiteFile) -> Quantizer: ...

    def survey(self, file: LiteFile) -> None:
        file.quantized_by = file.quantized_by or self

    def run(self, file: LiteFile, log: Log) -> None:
        if file.quantized_by is not self or file.quantizer:
            log.note("Another pass of the pipeline quantizes this file's weights.")
            return
        quantizer = file.quantizer = file.earlier or self.quantizer_for(file)
        quantizer.kept = self.keep
        file.content = spooled(quantizer.quantized(self.keep))
        for kind, labels in (("weights", quantizer.sizes), ("regions", quantizer.regions)):
            for label in labels:
                if label in self.keep:
                    log.declined(_Named(label), KEPT)
                else:
                    log.changed(f"{kind} quantized")
