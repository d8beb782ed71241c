"""The search space: pipelines to try, in order. Each differs in one way from the best so far."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from graphwright_protos.v1.report_pb2 import Cost
from graphwright_protos.v1.rewriter_pb2 import Form
from graphwright_rewriters.options import Options
from graphwright_rewriters.pipeline.presets import PRESETS
from graphwright_rewriters.support import container
from graphwright_rewriters.targets import DEFAULT_TARGET, Feature, Target

XLA_PASS = "compile_with_xla"

_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative", "MaxPool", "AvgPool")
_PRODUCTS = ("MatMul", "BatchMatMul", "BatchMatMulV2", "Einsum")
_LEAST_SHARE = 0.2
# Inputs that differ in size by this factor may want different forms.
_SIZE_RATIO = 4
# Loading and verifying a graph each take many copies of its constants.
_COPIES_OF_CONSTANTS = 40
# From this size on, constants take gigabytes, and most of a search's time.
_LARGE_BYTES = 256 << 20
# A model that gets through its weights at this rate is waiting for memory, in any layout.
_MEMORY_BYTES_A_SECOND = 8e9


@dataclass(frozen=True)
class PresetConfig:
    """A preset with its options."""

    preset: str
    rows: int = 1
    without: tuple[str, ...] = ()
    keeps_constants: bool = False
    input_elements: int = 0
    """The size of request for which oneDNN's forms are chosen."""
    is_for_small: bool = False
    """Whether that is the size of the smallest timed input, and not of the largest."""

    @property
    def pipeline(self) -> str:
        options = [f"rows={self.rows}"] * (self.rows > 1)
        options += [f"input_elements={self.input_elements}"] * bool(self.input_elements)
        options += [f"without={name}" for name in self.without]
        options += ["keep_constants=true"] * self.keeps_constants
        return f"{self.preset}({', '.join(options)})" if options else self.preset

    @property
    def name(self) -> str:
        sizes = ["small inputs"] * self.is_for_small + [f"{self.rows} rows"] * (self.rows > 1)
        name = self.preset + f" for {' and '.join(sizes)}" * bool(sizes)
        name += f" without {' or '.join(self.without)}" * bool(self.without)
        return name + ", weights as constants" * self.keeps_constants

    @property
    def takes_lossy_passes(self) -> bool:
        """They gain least on unfused ops, and would undo what constants have gained."""
        is_fused = self.preset != "inference" and "use_onednn" not in self.without
        return is_fused and not self.keeps_constants


class LossyStep(NamedTuple):
    """A lossy pass to put after the best exact config."""

    name: str
    pipeline: str
    needs_samples: bool = False


class Proposal(NamedTuple):
    """A candidate that has yet to be built."""

    name: str
    pipeline: str
    config: PresetConfig | None = None
    """Later proposals build on this, if it does best."""
    skip_reason: str = ""
    required_pass: str = ""
    """The one that its name gives credit to, and that therefore has to change the model."""
    base: PresetConfig | None = None
    """That of a lossy candidate: the same without its lossy pass."""


@dataclass
class SearchState:
    """What the search has learnt so far. It changes between one proposal and the next."""

    aim: str
    rows: Sequence[int]
    """The leading sizes of the timed inputs."""
    model_bytes: int
    best: PresetConfig | None = None
    fired: set[str] = field(default_factory=set)
    """The passes that have changed any candidate."""
    target: Target = DEFAULT_TARGET
    input_elements: Sequence[int] = ()
    """The size of the largest input in each timed call, in rising order."""
    ops: Sequence[Cost] = ()
    """Where the time goes, in the best config or else the original."""
    call_seconds: float = 0
    """The longest of that one's steady latencies."""

    @property
    def has_xla(self) -> bool:
        """TensorFlow Serving switches it off by default."""
        return self.target.has(Feature.XLA)

    def share(self, ops: Sequence[str]) -> float:
        """With the kernels into which TensorFlow and oneDNN fuse these."""
        return sum(cost.share for cost in self.ops if re.search("|".join(ops), cost.op))

    def best_of(self, preset: str) -> PresetConfig:
        if self.best and self.best.preset == preset:
            return self.best
        has_forms = preset == "serving" and self.target.has(Feature.ONEDNN)
        return PresetConfig(preset, input_elements=max(self.input_elements, default=0) * has_forms)


def for_tensorflow(state: SearchState) -> Iterator[Proposal]:
    yield _of(serving := state.best_of("serving"))
    if state.aim == "latency":
        if (
            0
            < _SIZE_RATIO * (least := min(state.input_elements, default=0))
            <= serving.input_elements
        ):
            yield _of(replace(serving, input_elements=least, is_for_small=True))
        yield from _variants(state, "serving")
    yield _of(PresetConfig("inference"))
    yield _of(replace(state.best or serving, keeps_constants=True), _against_constants(state))
    if state.aim == "latency":
        yield _then(state.best or serving, "tensor copies", "insert_tensor_copies")
        yield from _with_xla(state) if state.has_xla else ()


def for_litert(state: SearchState) -> Iterator[Proposal]:
    yield Proposal("the converter alone", "")
    yield _of(PresetConfig("tflite"))
    yield from _variants(state, "tflite")
    yield _of(PresetConfig("inference"))


def for_hlo() -> Iterator[Proposal]:
    usable = container.usable_cores()
    for tasks in dict.fromkeys([usable, 1, max(usable // 2, 1), 2 * usable, 4 * usable]):
        name = f"up to {tasks} partitions" if tasks > 1 else "no partitions"
        yield Proposal(name, f"prepare_cpu_parallelism(max_parallelism={tasks})")


def lossy_steps(options: Options) -> list[LossyStep]:
    """Those that a budget would add for a graph, the surest gain first."""
    weights = LossyStep("8-bit weights", "quantize_weights")
    if options.form == Form.FORM_TFLITE:
        return [weights, LossyStep("int8 throughout", "quantize_activations", needs_samples=True)]
    steps = [weights] * (options.aim == "memory")
    if options.target.has(Feature.BFLOAT16):
        steps.append(LossyStep("bfloat16", "lower_precision(dtype=bfloat16)"))
    if options.target.has(Feature.ONEDNN):
        steps.append(LossyStep("int8 where it fits", "lower_precision", needs_samples=True))
    return steps


def with_lossy(base: PresetConfig, step: LossyStep, skip_reason: str) -> Proposal:
    return _then(base, step.name, step.pipeline, skip_reason)._replace(base=base)


def _of(config: PresetConfig, skip_reason: str = "") -> Proposal:
    required = "batch_towers" if config.rows > 1 else ""
    return Proposal(config.name, config.pipeline, config, skip_reason, required)


def _then(config: PresetConfig, name: str, passes: str, skip_reason: str = "") -> Proposal:
    last = passes.partition("(")[0].split()[-1]
    title, pipeline = f"{config.name}, with {name}", f"{config.pipeline} {passes}"
    return Proposal(title, pipeline, None, skip_reason, last)


def _variants(state: SearchState, preset: str) -> Iterator[Proposal]:
    """For the real number of rows, and without each doubtful pass that has changed the model."""
    if "batch_towers" in state.fired:
        yield from (
            _of(replace(state.best_of(preset), rows=rows)) for rows in state.rows if rows > 1
        )
    for name in PRESETS[preset].doubtful:
        if name in state.fired:
            base = state.best_of(preset)
            rows = 1 if name == "batch_towers" else base.rows  # No other pass reads them.
            yield _of(replace(base, rows=rows, without=(*base.without, name)))


def _against_constants(state: SearchState) -> str:
    size = state.model_bytes
    if state.target.has(Feature.ONEDNN):
        return "oneDNN's kernels lay out weights from the checkpoint, so constants gain nothing."
    if "store_weights" not in state.fired:
        return "No candidate has weights in a checkpoint, so it would change nothing."
    if size > _LARGE_BYTES and state.aim != "latency":
        return "With so many constants, a model starts later and takes more memory."
    if size > max(_LARGE_BYTES, _MEMORY_BYTES_A_SECOND * state.call_seconds):
        return (
            "A call takes no longer than reading the weights, so constants would only add memory."
        )
    if _COPIES_OF_CONSTANTS * size > container.free_memory():
        return "Loading and verifying it would take more memory than is free."
    return ""


def _with_xla(state: SearchState) -> Iterator[Proposal]:
    base, convolutions = state.best or state.best_of("serving"), state.share(_CONVOLUTIONS)
    no_gain = f"{convolutions:.0%} of the time is in convolutions, for which XLA is no quicker."
    # XLA does not know TensorFlow's fused kernels.
    fusions = ("fuse_kernels", *["use_onednn"] * state.target.has(Feature.ONEDNN))
    unfused = PresetConfig("serving", state.best_of("serving").rows, fusions)
    yield _then(unfused, "XLA on the whole graph", XLA_PASS, no_gain * (convolutions > 0.5))

    kind, heavy = ("convolutions", _CONVOLUTIONS) if convolutions else ("products", _PRODUCTS)
    share = state.share(heavy)
    no_gain = f"{share:.0%} of the time is in {kind}, which leaves XLA little to gain."
    no_gain *= share > 1 - _LEAST_SHARE
    if share >= _LEAST_SHARE:
        left = ", ".join(f"leave={op}" for op in heavy)
        yield _then(base, f"XLA between the {kind}", f"{XLA_PASS}({left})", no_gain)
    yield _then(base, "XLA's clusters", f"clone_constants {XLA_PASS}(clustering=true)", no_gain)
