"""TensorFlow with its default settings, under which it optimizes a graph again as it loads it."""

from __future__ import annotations

import contextlib
import enum
import time
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.config_pb2 import ConfigProto

from graphwright_rewriters.graph.tensors import placeholder_shape
from graphwright_rewriters.isolation import sandbox
from graphwright_rewriters.isolation.session import RunError, xla_switch
from graphwright_rewriters.runtimes import turns
from graphwright_rewriters.runtimes.base import Request
from graphwright_rewriters.runtimes.executable import Executable
from graphwright_rewriters.runtimes.reference import SessionRunner
from graphwright_rewriters.verify.runs.cost import Cost, with_grace
from graphwright_rewriters.verify.runs.taps import Listener, TappedRunner
from graphwright_rewriters.verify.state.side import Values

Answer = Values | RunError
MODEL_SERVER = "the model server's way of loading"

# The rest is kept back, to see how long the first model takes where the second never ends.
_SHARE_OF_TIME = 0.8


class Loader(enum.Enum):
    """Other rewrites fire when TensorFlow's optimizers know the shapes of the inputs."""

    SESSION = "in a session"
    """They assume nothing about a tensor that is fed."""
    SERVER = "in a session with XLA off"
    """TensorFlow Serving runs a SavedModel so."""
    FUNCTION = "as a function"
    """They trust the declared shapes, as under `tf.saved_model.load`."""


class Job(NamedTuple):
    title: str
    """Tells it from the other jobs of a check."""
    executable: Executable
    loaders: Sequence[Loader]
    requests: Sequence[Request]
    listeners: Sequence[Listener | None] = ()
    """One for each request, if the ops that jump are to be tapped."""


@dataclass(frozen=True)
class Runtime:
    name: str
    has_onednn: bool


DEPLOYED_RUNTIMES = (
    Runtime("default settings, oneDNN off", has_onednn=False),
    Runtime("default settings, oneDNN on", has_onednn=True),
)


class Played(NamedTuple):
    answers: dict[Loader, list[Answer]]
    """They end early at a crash or a hang."""
    cost: Cost


class Run:
    """A job in one runtime. With oneDNN it is in another process, and starts at once if small."""

    def __init__(self, runtime: Runtime, job: Job, budget: sandbox.Budget) -> None:
        self._runtime, self._job, self._budget = runtime, job, budget
        self._deadline = time.monotonic() + budget.seconds
        is_early = runtime.has_onednn and not job.executable.is_large
        self._call = sandbox.Call(budget, _play, job, self._deadline) if is_early else None

    def result(self) -> Played:
        if self._job.executable.is_large:
            turns.close_all()
        if not self._runtime.has_onednn:
            return _play(self._job, self._deadline)
        if not self._call:
            budget = self._budget._replace(seconds=max(self._deadline - time.monotonic(), 0.1))
            self._call = sandbox.Call(budget, _play, self._job, self._deadline)
        return self._call.result()

    def abandon(self) -> None:
        if self._call:
            self._call.abandon()


def loaders_for(
    executable: Executable, wanted: Sequence[Loader], runtime: Runtime, *, is_small: bool
) -> Sequence[Loader]:
    """A large model takes long to load, so each runtime then has only one of the wanted ones."""
    if not _shaped_inputs(executable):  # Then a function is optimized as a session's graph is.
        return [Loader.SERVER if Loader.SERVER in wanted else Loader.SESSION]
    return wanted if is_small else [wanted[-1 if runtime.has_onednn else 0]]


def _play(job: Job, deadline: float) -> Played:
    start, answers = time.monotonic(), dict[Loader, list[Answer]]()
    for loader in job.loaders:
        with xla_switch(loader is not Loader.SERVER):
            found = answers[loader] = _answers(job, loader, deadline)
        if isinstance(last := found[-1], RunError) and last.timed_out:
            break
    cost = Cost.of(time.monotonic() - start)
    if job.executable.is_large:
        turns.close_all()
    return Played(answers, cost)


def _answers(job: Job, loader: Loader, deadline: float) -> list[Answer]:
    executable = (
        _with_trusted_shapes(job.executable) if loader is Loader.FUNCTION else job.executable
    )
    step = job.title, loader, *executable.outputs, *executable.targets
    try:
        with _guarded(step, deadline):
            runner = (TappedRunner if job.listeners else SessionRunner)(executable, ConfigProto())
    except RunError as error:
        return [error] * len(job.requests)
    answers: list[Answer] = []
    for number, request in enumerate(job.requests):
        if isinstance(runner, TappedRunner):
            runner.listener = job.listeners[number]
        try:
            with _guarded((step, number), deadline) as seconds:
                answer = runner.run(request, seconds)
                # Memory that a kernel has spoiled may crash the process only as it is freed.
                if executable.is_random or number + 1 == len(job.requests):
                    runner.restart()
            answers.append(answer)
        except RunError as error:
            answers.append(error)
            if error.is_crash or error.timed_out:
                break
            if executable.is_random:
                runner.restart()
    runner.restart()
    return answers


@contextlib.contextmanager
def _guarded(step: Hashable, deadline: float) -> Iterator[float]:
    """Gives the seconds that the step may take. A crash or a hang becomes a `RunError`."""
    seconds = max(_SHARE_OF_TIME * (deadline - time.monotonic()), 0.01)
    try:
        with sandbox.survivable(step, with_grace(seconds)):
            yield seconds
    except sandbox.CrashedError:
        raise RunError.crash() from None
    except sandbox.HungError as hung:
        raise _after(RunError.hang(), hung.seconds) from None
    except RunError as error:
        raise _after(error, seconds) from None


def _after(error: RunError, seconds: float) -> RunError:
    error.waited = seconds
    return error


def _shaped_inputs(executable: Executable) -> set[str]:
    graph_def, fed = executable.graph_def, {name for name, _ in executable.inputs.values()}
    return {
        node.name
        for node in graph_def.node
        if node.op in ("Placeholder", "PlaceholderV2")
        and node.name in fed
        and placeholder_shape(node, graph_def.versions.producer) is not None
    }


def _with_trusted_shapes(executable: Executable) -> Executable:
    """Each input is fed to a new node, and its own then vouches for the shape that it declares."""
    graph_def, shaped = GraphDef(), _shaped_inputs(executable)
    graph_def.CopyFrom(executable.graph_def)
    taken = {node.name for node in graph_def.node}
    moved = {}
    for node in [node for node in graph_def.node if node.name in shaped]:
        name = f"{node.name}/fed"
        while name in taken:
            name += "_"
        moved[node.name, 0] = name, 0
        dtype = node.attr["dtype"].type
        graph_def.node.add(name=name, op="Placeholder", attr={"dtype": {"type": dtype}})
        node.op, node.attr["T"].type = "EnsureShape", dtype
        del node.attr["dtype"]
        node.input.insert(0, name)
    inputs = {label: moved.get(place, place) for label, place in executable.inputs.items()}
    return replace(executable, graph_def=graph_def, inputs=inputs)
