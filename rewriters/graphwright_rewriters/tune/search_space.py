"""The search space: pipelines to try, in order. Each differs in one way from the best so far."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from graphwright_protos.v1.report_pb2 import Cost
from graphwright_rewriters.pipeline.presets import PRESETS
from graphwright_rewriters.support import container

XLA_PASS = "compile_with_xla"

_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative", "MaxPool", "AvgPool")
_PRODUCTS = ("MatMul", "BatchMatMul", "BatchMatMulV2", "Einsum")
_LEAST_SHARE = 0.2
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

    @property
    def pipeline(self) -> str:
        options = [f"rows={self.rows}"] * (self.rows > 1)
        options += [f"without={name}" for name in self.without]
        options += ["keep_constants=true"] * self.keeps_constants
        return f"{self.preset}({', '.join(options)})" if options else self.preset

    @property
    def name(self) -> str:
        name = self.preset + f" for {self.rows} rows" * (self.rows > 1)
        name += f" without {' or '.join(self.without)}" * bool(self.without)
        return name + ", weights as constants" * self.keeps_constants


class Proposal(NamedTuple):
    """A candidate that has yet to be built."""

    name: str
    pipeline: str
    config: PresetConfig | None = None
    """Later proposals build on this, if it does best."""
    skip_reason: str = ""
    required_pass: str = ""
    """The one that its name gives credit to, and that therefore has to change the model."""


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
    has_xla: bool = False
    """Whether the target has. TensorFlow Serving switches it off by default."""
    ops: Sequence[Cost] = ()
    """Where the time goes, in the best config or else the original."""
    call_seconds: float = 0
    """The longest of that one's steady latencies."""

    def share(self, ops: Sequence[str]) -> float:
        """With the kernels into which TensorFlow and oneDNN fuse these."""
        return sum(cost.share for cost in self.ops if re.search("|".join(ops), cost.op))

    def best_of(self, preset: str) -> PresetConfig:
        return self.best if self.best and self.best.preset == preset else PresetConfig(preset)


def for_tensorflow(state: SearchState) -> Iterator[Proposal]:
    yield _of(serving := PresetConfig("serving"))
    if state.aim == "latency":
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
        yield from (_of(PresetConfig(preset, rows)) for rows in state.rows if rows > 1)
    for name in PRESETS[preset].doubtful:
        if name in state.fired:
            base = state.best_of(preset)
            rows = 1 if name == "batch_towers" else base.rows  # No other pass reads them.
            yield _of(replace(base, rows=rows, without=(*base.without, name)))


def _against_constants(state: SearchState) -> str:
    size = state.model_bytes
    if "store_weights" not in state.fired:
        return "No candidate has weights in a checkpoint, so it would change nothing."
    if _COPIES_OF_CONSTANTS * size > container.free_memory():
        return "Loading and verifying it would take more memory than is free."
    if size > _LARGE_BYTES and state.aim != "latency":
        return "With so many constants, a model starts later and takes more memory."
    if size > max(_LARGE_BYTES, _MEMORY_BYTES_A_SECOND * state.call_seconds):
        return (
            "A call takes no longer than reading the weights, so constants would only add memory."
        )
    return ""


def _with_xla(state: SearchState) -> Iterator[Proposal]:
    base, convolutions = state.best or PresetConfig("serving"), state.share(_CONVOLUTIONS)
    no_gain = f"{convolutions:.0%} of the time is in convolutions, for which XLA is no quicker."
    # XLA does not know TensorFlow's fused kernels.
    unfused = PresetConfig("serving", state.best_of("serving").rows, ("fuse_kernels",))
    yield _then(unfused, "XLA on the whole graph", XLA_PASS, no_gain * (convolutions > 0.5))

    kind, heavy = ("convolutions", _CONVOLUTIONS) if convolutions else ("products", _PRODUCTS)
    share = state.share(heavy)
    no_gain = f"{share:.0%} of the time is in {kind}, which leaves XLA little to gain."
    no_gain *= share > 1 - _LEAST_SHARE
    if share >= _LEAST_SHARE:
        left = ", ".join(f"leave={op}" for op in heavy)
        yield _then(base, f"XLA between the {kind}", f"{XLA_PASS}({left})", no_gain)
    yield _then(base, "XLA's clusters", f"clone_constants {XLA_PASS}(clustering=true)", no_gain)
