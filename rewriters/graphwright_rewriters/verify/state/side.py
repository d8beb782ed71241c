"""One of the two models, as one comparison calls it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tensorflow.core.framework.types_pb2 import DT_RESOURCE, DT_VARIANT

from graphwright_rewriters.analysis.effects import ANY, resource_made_by
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.interface import unfed_predecessors
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.graph.walk import reach
from graphwright_rewriters.verify.state.loaded_graph import LoadedModel


class Variable(NamedTuple):
    name: str
    """The name under which both sides know it."""
    value: Array | None
    """None if the model's own set-up gives it one."""
    is_compared: bool
    """False for one that only the set-up uses, such as that which holds an asset's path."""


class Side:
    """Both sides know an input or an output by one label, whatever tensor it is in each."""

    def __init__(self, loaded: LoadedModel, input_names: Mapping[str, str]) -> None:
        self.loaded = loaded
        self.graph, self.label = loaded.graph, loaded.label
        self._input_names = input_names
        self.fed: dict[str, Tensor] = {}
        self.results: dict[str, Tensor] = {}
        self.readers: set[Node] = set()
        """The nodes that read from an input pipeline. Their results are fed, and they never run."""
        self.setup: list[list[Node]] = []
        self.variables: dict[Node, Variable] = {}
        self.unset: list[str] = []
        """The variables that it needs, and that nothing gives a value."""
        self.tables: list[Node] = []
        """The tables that a run may change."""
        self._written: dict[tuple[str, ...], frozenset[str]] = {}

    def find(self, label: str) -> Tensor | None:
        """An input by its label, or any other tensor by its name."""
        return self.graph.main.find_tensor(self._input_names.get(label, label))

    def find_all(self, labels: Iterable[str]) -> list[Tensor]:
        return [tensor for label in labels if (tensor := self.find(label))]

    def needed(
        self, outputs: Iterable[str], fed: Iterable[Tensor] | None = None
    ) -> dict[Node, None]:
        """The nodes that run for these outputs, when the given inputs or else all are fed."""
        cut = set(self.fed.values() if fed is None else fed)
        roots = (tensor.node for label in outputs if (tensor := self.results[label]) not in cut)
        step = unfed_predecessors(cut)
        if not self.readers:
            return reach(roots, step)
        return reach(roots, lambda node: [n for n in step(node) if n not in self.readers])

    def fixed_outputs(self) -> set[str]:
        """Those that depend on no input."""
        fed = set(self.fed.values())
        moved = reach((use.node for tensor in fed for use in tensor.uses), Node.successors)
        return {name for name, t in self.results.items() if t not in fed and t.node not in moved}

    def written(self, outputs: Sequence[str]) -> frozenset[str]:
        """The variables and tables that a run may change, by the names that both sides know."""
        key = tuple(outputs)
        if key not in self._written:
            loaded = self.loaded
            needed = self.needed(outputs) if loaded.writers else {}
            writers = (writer for writer in loaded.writers if writer in needed)
            resources = {found for writer in writers for found in loaded.effects.of(writer).writes}
            names = {node: variable.name for node, variable in self.variables.items()}
            names |= {node: node.name for node in self.tables}
            self._written[key] = frozenset(
                name for node, name in names.items() if {ANY, resource_made_by(node)} & resources
            )
        return self._written[key]


def is_comparable(tensor: Tensor) -> bool:
    return tensor.base_dtype not in (0, DT_RESOURCE, DT_VARIANT)
