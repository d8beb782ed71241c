"""The candidates to try, in order. Each differs in one way from the best so far.

None asks for XLA, which TensorFlow Serving switches off by default.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from graphwright_protos.v1.report_pb2 import Aim
from graphwright_rewriters.pipeline.presets import PRESETS
from graphwright_rewriters.support import container

# Loading and verifying a graph each take many copies of its constants.
_COPIES_OF_CONSTANTS = 40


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
    credits: str = ""
    """The pass that its name gives credit to, and that therefore has to change the model."""


@dataclass
class Standing:
    """What the search has learnt so far. It changes between one idea and the next."""

    aim: Aim.ValueType
    rows: Sequence[int]
    """The leading sizes of the timed inputs."""
    model_bytes: int
    best: Recipe | None = None
    fired: set[str] = field(default_factory=set)
    """The passes that have changed any candidate."""


def for_tensorflow(standing: Standing) -> Iterator[Idea]:
    yield _of(Recipe("serving"))
    if standing.aim == Aim.AIM_LATENCY:
        yield from _for_real_rows(standing, "serving")
        yield from _without_doubtful(standing, "serving")
    yield _of(Recipe("inference"))
    yield _with_constants(standing)
    if standing.aim == Aim.AIM_LATENCY:
        base = standing.best or Recipe("serving")
        name, copies = f"{base.name}, with tensor copies", "insert_tensor_copies"
        yield Idea(name, f"{base.pipeline} {copies}", credits=copies)


def for_litert(standing: Standing) -> Iterator[Idea]:
    yield _of(Recipe("tflite"))
    yield from _for_real_rows(standing, "tflite")
    yield from _without_doubtful(standing, "tflite")
    yield _of(Recipe("inference"))


def for_xla(standing: Standing) -> Iterator[Idea]:
    usable = container.usable_cores()
    for tasks in dict.fromkeys([usable, 1, max(usable // 2, 1), 2 * usable, 4 * usable]):
        name = f"up to {tasks} partitions" if tasks > 1 else "no partitions"
        yield Idea(name, f"prepare_cpu_parallelism(max_parallelism={tasks})")


def _of(recipe: Recipe, doubt: str = "") -> Idea:
    credits = "batch_towers" if recipe.rows > 1 else ""
    return Idea(recipe.name, recipe.pipeline, recipe, doubt, credits)


def _best_of(standing: Standing, preset: str) -> Recipe:
    return standing.best if standing.best and standing.best.preset == preset else Recipe(preset)


def _for_real_rows(standing: Standing, preset: str) -> Iterator[Idea]:
    if "batch_towers" in standing.fired:
        yield from (_of(Recipe(preset, rows)) for rows in standing.rows if rows > 1)


def _without_doubtful(standing: Standing, preset: str) -> Iterator[Idea]:
    for name in PRESETS[preset].doubtful:
        if name in standing.fired:
            base = _best_of(standing, preset)
            rows = 1 if name == "batch_towers" else base.rows  # No other pass reads them.
            yield _of(replace(base, rows=rows, without=(*base.without, name)))


def _with_constants(standing: Standing) -> Idea:
    doubt = ""
    if "store_weights" not in standing.fired:
        doubt = "No candidate has weights in a checkpoint, so it would change nothing."
    elif _COPIES_OF_CONSTANTS * standing.model_bytes > container.free_memory():
        doubt = "Loading and verifying it would take more memory than is free."
    return _of(replace(standing.best or Recipe("serving"), keeps_constants=True), doubt)
