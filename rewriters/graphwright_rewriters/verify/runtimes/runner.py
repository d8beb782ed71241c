"""Running an executable in this process, each time from the state in which it was loaded."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tensorflow.core.protobuf.config_pb2 import ConfigProto

from graphwright_rewriters.execution.runtime import Imported, RunError, Session
from graphwright_rewriters.execution.screen import Place, unoptimized_config
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.verify.runtimes.executable import Executable, state_key
from graphwright_rewriters.verify.side import Values

PLAIN = "optimizers off"


class Request(NamedTuple):
    inputs: Values
    outputs: Sequence[str]
    has_writes: bool
    """Whether either model changes its state, which is then part of the answer."""


def plain_settings(*, inline_calls: bool = False) -> ConfigProto:
    settings = unoptimized_config()
    settings.graph_options.optimizer_options.do_function_inlining = inline_calls
    return settings


class Runner:
    def __init__(self, executable: Executable, settings: ConfigProto) -> None:
        self.executable = executable
        self.settings = settings
        """Those of the next session."""
        self._imported = Imported(executable.graph_def)
        self._session: Session | None = None
        self._is_dirty = False
        self._starting: Values | None = None

    def restart(self) -> None:
        """Start the next run from a new session, in which random ops draw from their beginning."""
        if self._session:
            self._session.close()
        self._session = self._starting = None

    def run(self, request: Request, seconds: float) -> Values:
        """The outputs that can be compared, and after any write the variables and tables."""
        places = self.executable.outputs
        names = [name for name in request.outputs if name in places]
        with self._ready_session() as session:
            fetched = self._fetch(session, request, [places[name] for name in names], seconds)
            values = dict(zip(names, fetched, strict=True))
            if request.has_writes:
                values |= self._read_variables(session) | self._read_tables(session)
            return values

    def look_inside(self, request: Request, places: Sequence[Place], seconds: float) -> list[Array]:
        """The values of any tensors, in a run that also computes the request's outputs."""
        outputs = self.executable.outputs
        wanted = [*places, *(outputs[name] for name in request.outputs if name in outputs)]
        with self._ready_session() as session:
            return self._fetch(session, request, wanted, seconds)[: len(places)]

    def starting_values(self) -> Values:
        """The variables as every run finds them."""
        if self._starting is None:
            with self._ready_session() as session:
                self._starting = self._read_variables(session)
        return self._starting

    def _fetch(
        self, session: Session, request: Request, places: list[Place], seconds: float
    ) -> list[Array]:
        executable = self.executable
        feeds = {
            executable.inputs[n]: v for n, v in request.inputs.items() if n in executable.inputs
        }
        # TensorFlow refuses to fetch a tensor that is fed.
        fetches = [place for place in dict.fromkeys(places) if place not in feeds]
        targets = [
            executable.targets[name] for name in request.outputs if name in executable.targets
        ]
        self._is_dirty = request.has_writes
        fetched = session.run(feeds, fetches, targets, seconds) if fetches or targets else []
        values = feeds | dict(zip(fetches, fetched, strict=True))
        return [values[place] for place in places]

    @contextlib.contextmanager
    def _ready_session(self) -> Iterator[Session]:
        executable = self.executable
        # Assigning puts a variable back, but nothing empties a table or undoes a set-up.
        if self._session and self._is_dirty and (executable.tables or executable.setup):
            self._session.close()
            self._session = None
        is_loaded = False
        try:
            is_new = self._session is None
            session = self._session = self._session or Session(self._imported, self.settings)
            if executable.assigns and (is_new or self._is_dirty):
                session.run(executable.starting, targets=executable.assigns)
            for stage in executable.setup if is_new else ():
                session.run({}, targets=stage)
            self._is_dirty, is_loaded = False, True
            yield session
        except RunError as error:
            if error.timed_out or not is_loaded:
                self.restart()
            raise

    def _read_variables(self, session: Session) -> Values:
        places = self.executable.variables
        values = session.run({}, list(places.values())) if places else []
        return dict(zip(places, values, strict=True))

    def _read_tables(self, session: Session) -> Values:
        found = {}
        for name, export in self.executable.tables.items():
            keys, rows = session.run({}, [(export, 0), (export, 1)])
            order = np.argsort(keys.reshape(len(keys), -1)[:, 0]) if keys.size else slice(None)
            found[state_key(name, "keys")] = keys[order]
            found[state_key(name, "values")] = rows[order]
        return found
