"""One of the two graphs under comparison, made ready to run."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from tensorflow.core.framework.types_pb2 import DT_RESOURCE, DT_VARIANT

from graphwright_rewriters.analysis.effects import ANY, EffectAnalysis, resource_made_by
from graphwright_rewriters.analysis.tables import table_initializers
from graphwright_rewriters.execution.allowlist import family_of, is_allowed
from graphwright_rewriters.execution.runtime import Imported, RunError, Session
from graphwright_rewriters.execution.screen import Screened, forbidden_nodes
from graphwright_rewriters.graph import Graph, Node, Tensor
from graphwright_rewriters.graph.attrs import REF_OFFSET
from graphwright_rewriters.graph.interface import needed_nodes
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.verify.state import State, is_state
from graphwright_rewriters.verify.verdicts import UnverifiableError

Values = dict[str, Array]


class Side:
    """Runs a graph by the names of its tensors. It adds nodes, so the graph must be a copy."""

    is_opaque = False
    """Whether every run gives all the outputs, and nothing from inside."""

    def __init__(self, graph: Graph, label: str) -> None:
        self.graph = graph
        self.label = label
        self.forbidden = forbidden_nodes(graph)
        self.effects = EffectAnalysis(graph)
        lasting = {ANY, *(resource_made_by(node) for node in graph.main if is_state(node))}
        self.writers = [node for node in graph.main if self.effects.of(node).writes & lasting]
        """The nodes that write to a variable or a table."""
        self.fed: dict[str, Tensor] = {}
        self.is_random = False
        self.inlines_calls = False
        self.state = State(graph.main)
        self._session: Session | None = None
        self._state_is_fresh = False
        self._writing_runs: dict[tuple[str, ...], bool] = {}

    def find(self, name: str) -> Tensor | None:
        return self.graph.main.find_tensor(name)

    def find_all(self, names: Iterable[str]) -> list[Tensor]:
        return [tensor for name in names if (tensor := self.find(name))]

    def needed(self, outputs: Iterable[str]) -> dict[Node, None]:
        return needed_nodes((tensor.node for tensor in self.find_all(outputs)), self.fed.values())

    def first_forbidden(self, nodes: Collection[Node]) -> Node:
        """A node that may not run, among these or in the functions that they call."""
        outer = next(node for node in nodes if node in self.forbidden)
        bodies = self.graph.reachable_functions([outer]).values()
        inner = (node for body in bodies for node in body if not is_allowed(node))
        return next(inner, outer)

    def draws_randomly(self, nodes: Collection[Node]) -> bool:
        inner = (node for body in self.graph.reachable_functions(nodes).values() for node in body)
        return any(family_of(node.op) == "random" for node in (*nodes, *inner))

    def open(self, outputs: Sequence[str], defaults: Collection[str]) -> None:
        """Import what the outputs need. The inputs in `defaults` may be left unfed."""
        always_fed = [tensor for name, tensor in self.fed.items() if name not in defaults]
        roots = [tensor.node for tensor in self.find_all(outputs) if tensor not in always_fed]
        self._table_setup = table_initializers(self.graph, needed_nodes(roots, always_fed))
        nodes = needed_nodes([*roots, *self._table_setup, *self.state.nodes], always_fed)
        if any(node in self.forbidden for node in nodes):
            culprit = self.first_forbidden(nodes)
            raise UnverifiableError(
                f"A table is filled by {culprit.label!r}, and {culprit.op} is never run. "
                "Name the result of the lookup with --inputs to have that fed."
            )
        self.is_random = self.draws_randomly(nodes)
        absent = (t for t in self.fed.values() if t.node not in nodes or t.node.op == "_Arg")
        self._imported = Imported(
            Screened(self.graph, nodes, self.forbidden, dict.fromkeys(absent))
        )

    def writes(self, outputs: Sequence[str]) -> bool:
        key = tuple(outputs)
        if key not in self._writing_runs:
            needed = self.needed(outputs) if self.writers else {}
            self._writing_runs[key] = any(writer in needed for writer in self.writers)
        return self._writing_runs[key]

    def restart(self) -> None:
        """Start the next run from a new session, in which random ops draw from their beginning."""
        if self._session:
            self._session.close()
        self._session = None
        self._state_is_fresh = False

    def run(
        self,
        inputs: Mapping[str, Array],
        outputs: Sequence[str],
        seconds: float,
        *,
        read_state: bool = False,
        overrides: Mapping[str, Array] | None = None,
    ) -> Values:
        """The outputs that can be compared, from the starting state, and then the state itself."""
        session = self._ready_session()
        feeds = {self.fed[name]: value for name, value in inputs.items() if name in self.fed}
        feeds.update(zip(self.find_all(overrides or ()), (overrides or {}).values(), strict=True))
        wanted = self.find_all(outputs)
        # TensorFlow refuses to fetch a tensor that is fed.
        values = {tensor.name: feeds[tensor] for tensor in wanted if tensor in feeds}
        fetches = [tensor for tensor in wanted if is_comparable(tensor) and tensor not in feeds]
        targets = [tensor.node for tensor in wanted if not is_comparable(tensor)]
        self._state_is_fresh = not self.writes(outputs)
        try:
            fetched = session.run(feeds, fetches, targets, seconds) if fetches or targets else []
            values |= {tensor.name: value for tensor, value in zip(fetches, fetched, strict=True)}
            return values | self.state.read(session) if read_state else values
        except RunError as error:
            if error.timed_out:
                self.restart()
            raise

    def _ready_session(self) -> Session:
        if self._session is None or (self.state.has_tables and not self._state_is_fresh):
            self.restart()
            session = Session(self._imported, inline_calls=self.inlines_calls)
            self.state.write(session)
            if self._table_setup:
                session.run({}, targets=self._table_setup)
            self._session = session
        elif not self._state_is_fresh:
            self.state.write(self._session)
        return self._session


def is_comparable(tensor: Tensor) -> bool:
    dtype = (tensor.dtype or 0) % REF_OFFSET
    return dtype not in (0, DT_RESOURCE, DT_VARIANT)
