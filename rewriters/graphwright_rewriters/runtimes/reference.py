"""The reference: a graph as it is written, in a session with TensorFlow's optimizers off."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
from tensorflow.core.protobuf.config_pb2 import ConfigProto

from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.isolation.sanitize import Place, unoptimized_config
from graphwright_rewriters.isolation.session import Imported, RunError, Session, xla_switch
from graphwright_rewriters.runtimes import turns
from graphwright_rewriters.runtimes.base import Reloader, Request, Runtime, Values
from graphwright_rewriters.runtimes.executable import Executable, state_key, state_owner


class Reference(Runtime[Executable]):
    name = "optimizers off"

    def load(self, program: Executable) -> SessionRunner:
        return SessionRunner(program, plain_settings())


def plain_settings(*, inline_calls: bool = False) -> ConfigProto:
    settings = unoptimized_config()
    settings.graph_options.optimizer_options.do_function_inlining = inline_calls
    return settings


class SessionRunner(Reloader):
    """Each run starts from the state in which the executable was loaded."""

    def __init__(self, executable: Executable, settings: ConfigProto) -> None:
        self.executable = executable
        self.settings = settings
        """Those of the next session."""
        self._imported = Imported(executable.graph_def, executable.weights)
        self._session: Session | None = None
        self._dirty: Collection[str] = ()
        self._starting: Values | None = None

    @property
    def restarts_after_writes(self) -> bool:
        """Assigning puts a variable back, but nothing empties a table or undoes a set-up."""
        return bool(self.executable.tables or self.executable.setup)

    def restart(self) -> None:
        """Start the next run from a new session, in which random ops draw from their beginning."""
        self._close()
        self._starting = None

    def run(self, request: Request, seconds: float) -> Values:
        """The outputs that can be compared, and after any write the variables and tables."""
        places = self.executable.outputs
        names = [name for name in request.outputs if name in places]
        with xla_switch(self.executable.has_xla), self._ready_session(request.state) as session:
            fetched = self._fetch(session, request, [places[name] for name in names], seconds)
            values = dict(zip(names, fetched, strict=True))
            keys = [key for key in self.executable.variables if state_owner(key) in request.written]
            tables = [name for name in self.executable.tables if name in request.written]
            return values | self._read_variables(session, keys) | self._read_tables(session, tables)

    def look_inside(self, request: Request, places: Sequence[Place], seconds: float) -> list[Array]:
        """The values of any tensors, in a run that also computes the request's outputs."""
        outputs = self.executable.outputs
        wanted = [*places, *(outputs[name] for name in request.outputs if name in outputs)]
        with self._ready_session(request.state) as session:
            return self._fetch(session, request, wanted, seconds)[: len(places)]

    def starting_values(self) -> Values:
        if self._starting is None:
            with self._ready_session({}) as session:
                self._starting = self._read_variables(session, list(self.executable.variables))
        return self._starting

    def _close(self) -> None:
        if self._session:
            self._session.close()
        self._session = None
        turns.leave(self._close)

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
        self._dirty = request.written.union(self._dirty)
        fetched = session.run(feeds, fetches, targets, seconds) if fetches or targets else []
        values = feeds | dict(zip(fetches, fetched, strict=True))
        return [values[place] for place in places]

    @contextlib.contextmanager
    def _ready_session(self, state: Mapping[str, Array]) -> Iterator[Session]:
        executable = self.executable
        if self._session and self._dirty and self.restarts_after_writes:
            self._close()
        # A new session would draw from the beginning again.
        if executable.is_large and not executable.is_random:
            turns.take_turn(self._close)
        is_loaded = False
        try:
            is_new = self._session is None
            session = self._session = self._session or Session(self._imported, self.settings)
            assigns = [
                assign._replace(value=state.get(key, assign.value))
                for assign in executable.assigns
                if (key := state_key(assign.variable)) in state
                or is_new
                or assign.variable in self._dirty
            ]
            if assigns:
                values = {assign.place: assign.fresh_value() for assign in assigns}
                session.run(values, targets=[assign.op for assign in assigns], keeps_feeds=True)
            for stage in executable.setup if is_new else ():
                session.run({}, targets=stage)
            self._dirty, is_loaded = set(map(state_owner, state)), True
            yield session
        except RunError as error:
            # A run that fails may leave values in a queue.
            if error.timed_out or not is_loaded or executable.has_op("Queue"):
                self.restart()
            raise

    def _read_variables(self, session: Session, keys: list[str]) -> Values:
        values = session.run({}, [self.executable.variables[key] for key in keys]) if keys else []
        return dict(zip(keys, values, strict=True))

    def _read_tables(self, session: Session, names: list[str]) -> Values:
        found = {}
        for name in names:
            export = self.executable.tables[name]
            keys, rows = session.run({}, [(export, 0), (export, 1)])
            order = np.argsort(keys.reshape(len(keys), -1)[:, 0]) if keys.size else slice(None)
            found[state_key(name, "keys")] = keys[order]
            found[state_key(name, "values")] = rows[order]
        return found
