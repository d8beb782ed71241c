"""The candidates to try, in order. Each builds on the best so far, and on where its time goes."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import psutil

from graphwright_protos.v1.report_pb2 import Aim, Cost
from graphwright_rewriters.pipeline.presets import PRESETS
from graphwright_rewriters.support import container
from graphwright_rewriters.tuning.timing.machine import cores

_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative", "MaxPool", "AvgPool")
_PRODUCTS = ("MatMul", "BatchMatMul", "BatchMatMulV2", "Einsum")
# Loading and verifying a graph each take many copies of its constants.
_COPIES_OF_CONSTANTS = 40
_LEAST_SHARE = 0.2


@dataclass(frozen=True)
class Recipe:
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


class Idea(NamedTuple):
    name: str
    pipeline: str
    recipe: Recipe | None = None
    """Later ideas build on this, if it does best."""
    doubt: str = ""
    """Why it is not worth trying, if it is not."""


@dataclass
class Standing:
    """What the search has learnt so far. It changes between one idea and the next."""

    aim: Aim.ValueType
    rows: Sequence[int]
    """The leading sizes of the timed inputs."""
    model_bytes: int
    ops: Sequence[Cost] = ()
    """Where the time goes, in the best recipe or else the original."""
    best: Recipe | None = None
    fired: set[str] = field(default_factory=set)
    """The passes that have changed any candidate."""

    def share(self, ops: Sequence[str]) -> float:
        """With the kernels into which TensorFlow and oneDNN fuse these."""
        return sum(cost.share for cost in self.ops if re.search("|".join(ops), cost.op))


def for_tensorflow(standing: Standing) -> Iterator[Idea]:
    yield _of(Recipe("serving"))
    if standing.aim == Aim.AIM_LATENCY:
        yield from _for_real_rows(standing, "serving")
        yield _whole_xla(standing)
        yield from _without_doubtful(standing, "serving")
    yield _of(Recipe("inference"))
    yield _with_constants(standing)
    if standing.aim == Aim.AIM_LATENCY:
        yield from _partial_xla(standing)
        base = standing.best or Recipe("serving")
        yield _then(base, "tensor copies", "insert_tensor_copies")


def for_litert(standing: Standing) -> Iterator[Idea]:
    yield _of(Recipe("tflite"))
    yield from _for_real_rows(standing, "tflite")
    yield from _without_doubtful(standing, "tflite")
    yield _of(Recipe("inference"))


def for_xla(standing: Standing) -> Iterator[Idea]:
    usable = cores()
    for tasks in dict.fromkeys([usable, 1, max(usable // 2, 1), 2 * usable, 4 * usable]):
        name = f"up to {tasks} partitions" if tasks > 1 else "no partitions"
        yield Idea(name, f"prepare_cpu_parallelism(max_parallelism={tasks})")


def _of(recipe: Recipe, doubt: str = "") -> Idea:
    return Idea(recipe.name, recipe.pipeline, recipe, doubt)


def _then(recipe: Recipe, name: str, passes: str, doubt: str = "") -> Idea:
    return Idea(f"{recipe.preset} with {name}", f"{recipe.pipeline} {passes}", doubt=doubt)


def _best_of(standing: Standing, preset: str) -> Recipe:
    return standing.best if standing.best and standing.best.preset == preset else Recipe(preset)


def _for_real_rows(standing: Standing, preset: str) -> Iterator[Idea]:
    if "batch_towers" in standing.fired:
        yield from (_of(Recipe(preset, rows)) for rows in standing.rows if rows > 1)


def _without_doubtful(standing: Standing, preset: str) -> Iterator[Idea]:
    for name in PRESETS[preset].doubtful:
        if name in standing.fired:
            base = _best_of(standing, preset)
            yield _of(replace(base, without=(*base.without, name)))


def _with_constants(standing: Standing) -> Idea:
    doubt = ""
    free = min(psutil.virtual_memory().available, container.memory_limit() or math.inf)
    if _COPIES_OF_CONSTANTS * standing.model_bytes > free:
        doubt = "Loading and verifying it would take more memory than is free."
    return _of(replace(standing.best or Recipe("serving"), keeps_constants=True), doubt)


def _whole_xla(standing: Standing) -> Idea:
    share, doubt = standing.share(_CONVOLUTIONS), ""
    if share > 0.5:
        doubt = f"{share:.0%} of the time is in convolutions, for which XLA is no quicker."
    unfused = replace(_best_of(standing, "serving"), without=("fuse_kernels",))
    return _then(unfused, "XLA on the whole graph", "compile_with_xla", doubt)


def _partial_xla(standing: Standing) -> Iterator[Idea]:
    base = standing.best or Recipe("serving")
    convolves = standing.share(_CONVOLUTIONS) > 0
    kind, heavy = ("convolutions", _CONVOLUTIONS) if convolves else ("products", _PRODUCTS)
    share, doubt = standing.share(heavy), ""
    if share > 1 - _LEAST_SHARE:
        doubt = f"{share:.0%} of the time is in {kind}, which leaves XLA little to gain."
    if share >= _LEAST_SHARE:
        left = ", ".join(f"leave={op}" for op in heavy)
        yield _then(base, f"XLA between the {kind}", f"compile_with_xla({left})", doubt)
    passes = "clone_constants compile_with_xla(clustering=true)"
    yield _then(base, "XLA's clusters", passes, doubt)
