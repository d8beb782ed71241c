"""Quantizing a converted file. It runs TFLite's own tools, so only a losable process does it."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tensorflow.lite.python import convert
from tensorflow.lite.python.optimize import calibrator

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.report_pb2 import Count, Declined, Report
from graphwright_protos.v1.rewriter_pb2 import CheckOptions, ErrorReason
from graphwright_rewriters import formats
from graphwright_rewriters.formats import Files
from graphwright_rewriters.formats.tflite import FILE_NAME, LiteModel
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.isolation.litert import read_outline
from graphwright_rewriters.isolation.supervisor import Process, Role, StoppedError
from graphwright_rewriters.passes.lossy._base import KEPT
from graphwright_rewriters.passes.lossy.quantize_activations import QuantizeActivations
from graphwright_rewriters.passes.lossy.quantize_weights import QuantizeWeights
from graphwright_rewriters.pipeline import Step, passes_in
from graphwright_rewriters.request.lite import weights
from graphwright_rewriters.request.lite.converting import MAX_SECONDS
from graphwright_rewriters.request.lite.files import packed, unpacked, with_aliases
from graphwright_rewriters.support import buffers
from graphwright_rewriters.verify.workloads import lite_runs

_Result = TypeVar("_Result")
LitePass = QuantizeWeights | QuantizeActivations


@dataclass(frozen=True)
class Quantizer:
    """A float32 file that is ready to be quantized in any number of ways."""

    step: LitePass
    content: buffers.Content
    """For `quantize_activations`, with the ranges that the samples reached."""
    aliases: Mapping[str, str]
    sizes: Mapping[str, int]
    """The weights that it can quantize, each with its number of elements."""

    def quantized(self, kept: Collection[str]) -> bytes:
        """For `quantize_activations`, the op that reads a kept weight stays in float too."""
        if isinstance(self.step, QuantizeActivations):
            content = convert.mlir_quantize(bytes(self.content), denylisted_nodes=sorted(kept))
            return with_aliases(content, self.aliases)
        model = unpacked(bytes(self.content))
        chosen = [w for w in _storable(model, self.step) if w.label not in kept]
        weights.store(model, chosen, self.step.dtype)
        return packed(model)


def step_among(steps: Sequence[Step]) -> LitePass | None:
    """The pass that quantizes a converted file. The one for activations covers weights too."""
    found = [step for step in passes_in(steps) if isinstance(step, LitePass)]
    return min(found, key=lambda step: isinstance(step, QuantizeWeights), default=None)


def prepare(files: Files, step: LitePass, check: CheckOptions) -> Quantizer:
    return _apart(step, _prepare, files, step, check)


def quantize(quantizer: Quantizer, kept: Collection[str], report: Report) -> Files:
    """The file. The report's last row becomes one for it, after the converter's."""
    start, step = time.perf_counter(), quantizer.step
    content = _apart(step, _quantize, quantizer, kept)
    nodes = read_outline(buffers.view(content)).ops.total()
    left = [label for label in quantizer.sizes if label in kept]
    row = report.passes.add(
        name=step.name, nodes_before=report.passes[-1].nodes_after, nodes_after=nodes
    )
    if count := len(quantizer.sizes) - len(left):
        row.changes.append(Count(name="weights quantized", count=count))
    if isinstance(step, QuantizeActivations):
        row.changes.append(Count(name="file calibrated", count=1))
    if left:
        row.declined.append(Declined(reason=KEPT, count=len(left), nodes=left[:20]))
    row.seconds = time.perf_counter() - start
    report.diff.after.bytes = len(content)
    return {FILE_NAME: content}


def _apart(step: LitePass, function: Callable[..., _Result], *arguments: Any) -> _Result:
    try:
        with Process(Role("gw-converter")) as process:
            return process.call(function, *arguments, seconds=MAX_SECONDS)
    except StoppedError as error:
        message = f"{step.name} gave no file. TFLite's quantizer {str(error)[:400]}."
        raise InvalidInputError(ErrorReason.CANNOT_CONVERT, message) from None


def _quantize(quantizer: Quantizer, kept: Collection[str]) -> buffers.Content:
    return _spooled(quantizer.quantized(kept))


def _prepare(files: Files, step: LitePass, check: CheckOptions) -> Quantizer:
    model = unpacked(bytes(files[FILE_NAME]))
    sizes = {weight.label: weight.elements for weight in _storable(model, step)}
    if isinstance(step, QuantizeWeights):
        return Quantizer(step, files[FILE_NAME], {}, sizes)
    # The quantizer takes one signature for each subgraph.
    owners: dict[int, Any] = {}
    aliases = {}
    for signature in model.signatureDefs:
        if (owner := owners.setdefault(signature.subgraphIndex, signature)) is not signature:
            aliases[signature.signatureKey.decode()] = owner.signatureKey.decode()
    model.signatureDefs = list(owners.values())
    content = packed(model)
    feeds = list(_calibration(files, [s.signatureKey.decode() for s in owners.values()], check))
    measuring = calibrator.Calibrator(calibrator.add_intermediate_tensors(content))
    return Quantizer(step, _spooled(measuring.calibrate(lambda: iter(feeds))), aliases, sizes)


def _storable(model: Any, step: LitePass) -> list[weights.Weight]:
    dtype, least = (step.dtype, step.minimum_size) if isinstance(step, QuantizeWeights) else ("", 0)
    return [w for w in weights.weights_of(model, least) if weights.is_storable(model, w, dtype)]


def _calibration(
    files: Files, keys: list[str], check: CheckOptions
) -> Iterator[tuple[str, dict[str, Array]]]:
    """Each sample, for each signature that takes it."""
    model, problems = formats.load(files), defaultdict(list)
    assert isinstance(model, LiteModel)
    if obstacle := model.outline.obstacle:
        raise InvalidInputError(ErrorReason.CANNOT_CONVERT, f"It cannot be run, since {obstacle}.")
    for key in keys:
        for sample in check.samples:
            try:
                calls = list(lite_runs(model, [key], CheckOptions(samples=[sample])))
            except InvalidInputError as error:
                problems[key].append(error)
            else:
                for call in calls:
                    yield key, {name.key: value for name, value in call.inputs.items()}
        if len(problems[key]) == len(check.samples):
            raise InvalidInputError(
                ErrorReason.INVALID_SAMPLE,
                f"No sample calibrates the signature {key!r}. {problems[key][0]} Give one that "
                "does, or leave it out with --signature.",
            )


def _spooled(content: bytes) -> buffers.Content:
    with buffers.Spool() as spool:
        return spool.add([content])
