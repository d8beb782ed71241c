from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Form, RewriteOptions
from graphwright_rewriters.passes.lossy._base import LossyPass
from graphwright_rewriters.rewriting import Rewriter


@dataclass(frozen=True)
class QuantizeActivations(LossyPass):
    """Have a `.tflite` file compute in int8, with ranges that are calibrated on `--sample`.

    Weights and activations are both quantized, once the model has been converted. Inputs and
    outputs stay in float32, and so do ops with no int8 kernel. The result is
    [approximate](accuracy.md).
    """

    name = "quantize_activations"

    def for_request(self, options: RewriteOptions) -> Self:
        if options.form != Form.FORM_TFLITE:
            problem = "is for a .tflite output. For any other, use quantize_weights"
        elif not options.check.samples:
            problem = "takes its ranges from real inputs. Give a hundred or so with --sample"
        else:
            return self
        raise InvalidInputError(ErrorReason.INVALID_OPTION, f"{self.name} {problem}.")

    def apply(self, rewriter: Rewriter) -> None:
        """The graph stays as it is, for the converter."""
