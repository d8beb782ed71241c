from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.lite.file import LiteFile
from graphwright_rewriters.lite.quantizers import ActivationQuantizer, Quantizer
from graphwright_rewriters.options import Options
from graphwright_rewriters.passes.lossy._quantize_file import FileQuantization
from graphwright_rewriters.targets import LITERT


@dataclass(frozen=True)
class QuantizeActivations(FileQuantization):
    """Have a `.tflite` file compute in int8, with ranges that are calibrated on the samples.

    Weights and activations are both quantized, once the model has been converted. Inputs and
    outputs stay in float32, and so do ops with no int8 kernel. The result is
    [approximate](accuracy.md), within a budget that is 2% by default. To meet it, some layers may
    stay in float32, and some of the regions between them, such as attention or a layer norm.
    """

    name = "quantize_activations"
    is_calibrated = True

    def for_request(self, options: Options) -> Self:
        if options.target != LITERT:
            problem = "is for a .tflite output. For any other, use quantize_weights"
        elif not options.check.samples:
            problem = "takes its ranges from real inputs. Give a hundred or so with `check.samples`"
        else:
            return self
        raise InvalidInputError(ErrorReason.INVALID_OPTION, f"{self.name} {problem}.")

    def survey(self, file: LiteFile) -> None:
        file.quantized_by = self  # It covers the weights too.

    def quantizer_for(self, file: LiteFile) -> Quantizer:
        return ActivationQuantizer(file.content, file.calibration_data)
