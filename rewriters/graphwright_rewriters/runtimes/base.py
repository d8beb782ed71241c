"""The protocol of a runtime: it loads a model, and gives a runner that runs and traces it.

All of this happens in processes that can be lost.
"""

from __future__ import annotations

import functools
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from graphwright_rewriters.formats import Files, Model
from graphwright_rewriters.formats.safe_files import write_files
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.runtimes.traces import Event
from graphwright_rewriters.targets import DEFAULT_TARGET, Target

_Program = TypeVar("_Program")

Values = dict[str, Array]
Repeat = Callable[[], object]
Wanted = Mapping[Any, tuple[str, str]]
"""A caller's inputs or outputs: under its own label, the key and the tensor that each may have."""


class Request(NamedTuple):
    """One call of a model."""

    inputs: Values
    outputs: Sequence[str]
    written: frozenset[str] = frozenset()
    """The variables and tables that it may change. They are part of the answer, if readable."""
    may_crash: bool = False
    state: Mapping[str, Array] = {}
    """The values from which some of those variables start, in place of their usual ones."""
    signature: str = ""


class Runner(ABC):
    """A loaded model."""

    @abstractmethod
    def run(self, request: Request, seconds: float) -> Values:
        """The outputs, or a `RunError`. If it can, it gives up after `seconds` other than 0."""

    def repeat(self, request: Request) -> Repeat:
        """The call as a timer makes it, with whatever can be done beforehand done."""
        return functools.partial(self.run, request, 0)

    def trace(self, request: Request, calls: Repeat) -> list[Event]:
        """The events of `calls`, which repeats the request, or else those of one call."""
        return []

    def restart(self) -> None:  # noqa: B027
        """Let go of all that runs have left. Only a `Reloader` may then be run again."""


class Reloader(Runner):
    """A runner that loads its model again after a restart, as verification needs."""

    def starting_values(self) -> Values:
        """The variables as every run finds them, if it can read them."""
        return {}


@dataclass(frozen=True)
class Runtime(ABC, Generic[_Program]):
    name: ClassVar[str]
    """That of its row in a verdict."""

    target: Target = DEFAULT_TARGET

    @abstractmethod
    def load(self, program: _Program) -> Runner:
        """Raises a `RunError` if it refuses the model."""


class BindingError(Exception):
    """A runtime cannot make some call. The message completes the sentence "The model ..."."""


class Binding(NamedTuple):
    """The names by which a runtime knows a caller's inputs and outputs."""

    signature: str
    inputs: Mapping[Any, str]
    outputs: Mapping[Any, str]
    needs_all_inputs: bool = True

    def request(self, inputs: Mapping[Any, Array], outputs: Sequence[Hashable]) -> Request:
        fed = {name: inputs[label] for label, name in self.inputs.items() if label in inputs}
        fetched = [self.outputs[label] for label in outputs if label in self.outputs]
        return Request(fed, fetched, signature=self.signature)


class FileRuntime(Runtime[Path]):
    """A runtime in which users run a written model. It loads sanitized files from a folder."""

    title: ClassVar[str]
    """What loads the model, in its user's words."""
    precedence: ClassVar[int]
    """A class that sets this is found by `runtimes_for`, which lists the lowest first."""
    may_use_onednn: ClassVar[bool] = False
    is_model_server: ClassVar[bool] = False
    """Whether it replays a warm-up file, and has XLA only if its target does."""

    @abstractmethod
    def serves(self, model: Model) -> bool:
        """Whether it runs this format on its target."""

    @abstractmethod
    def package(self, model: Any) -> Files:
        """The files to load. Raises `FORBIDDEN_OP` unless they are wholly on the allowlist."""

    @abstractmethod
    def bind(self, model: Any, signature: str, inputs: Wanted, outputs: Wanted) -> Binding:
        """Raises a `BindingError` if it cannot make such a call."""

    @classmethod
    def check_installed(cls) -> None:
        """Raise `CANNOT_RUN` if timing needs an extra that is missing."""

    def start(self) -> str:
        """Do what a process does whatever its model, and give the runtime's version."""
        return self.name

    def onednn_settings(self, *, is_small: bool) -> Sequence[bool]:
        """Those under which a model is verified in it. A large one takes long to load."""
        return [False]

    def row(self, has_onednn: bool) -> str:
        setting = f", oneDNN {'on' if has_onednn else 'off'}" if self.may_use_onednn else ""
        return self.name + setting

    @property
    def stand_in(self) -> FileRuntime | None:
        """The session that is most like it, for what it cannot load or call."""
        return None

    def open(self, model: Model) -> Runner:
        """Package and load a model, if the runner has no need of its files."""
        with tempfile.TemporaryDirectory() as folder:
            write_files(self.package(model), Path(folder))
            return self.load(Path(folder))


class BoundRunner(Reloader):
    """Takes requests by a caller's labels."""

    def __init__(self, load: Callable[[], Runner], binding: Binding) -> None:
        self._load, self.binding = load, binding
        self._runner: Runner | None = None

    def loaded(self) -> Runner:
        self._runner = self._runner or self._load()
        return self._runner

    def run(self, request: Request, seconds: float) -> Values:
        values = self.loaded().run(self.binding.request(request.inputs, request.outputs), seconds)
        names = self.binding.outputs
        return {label: values[names[label]] for label in request.outputs if names[label] in values}

    def restart(self) -> None:
        if self._runner:
            self._runner.restart()
        self._runner = None
