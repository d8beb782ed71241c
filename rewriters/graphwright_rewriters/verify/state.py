"""Setting a graph's variables before a run, and reading them and its tables afterwards."""

from __future__ import annotations

import numpy as np
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.types_pb2 import DT_RESOURCE

from graphwright_rewriters.analysis.effects import ANONYMOUS_NAME, SCRATCH_ATTR
from graphwright_rewriters.execution.runtime import Session
from graphwright_rewriters.graph import Node, Scope, Tensor
from graphwright_rewriters.graph.tensors import VARIABLE_OPS
from graphwright_rewriters.graph.values import Array

_MUTABLE_TABLE_OPS = (
    "MutableHashTableV2",
    "MutableHashTableOfTensorsV2",
    "MutableDenseHashTableV2",
)
_MARK = "\0"


def is_state(node: Node) -> bool:
    """Whether a node stands for something that lasts from one run to the next."""
    if SCRATCH_ATTR in node.proto.attr:
        return False
    is_capture = node.op in ("Placeholder", "_Arg") and Tensor(node).dtype == DT_RESOURCE
    return is_capture or node.op in VARIABLE_OPS or "HashTable" in node.op


def is_mutable_table(node: Node) -> bool:
    return node.op in _MUTABLE_TABLE_OPS


class State:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.nodes: list[Node] = []
        """The nodes that were added to the graph."""
        self._values: dict[Tensor, Array] = {}
        """Each variable's starting value, by the placeholder that it is assigned from."""
        self._assigns: list[Node] = []
        self._variables: dict[str, Tensor] = {}
        self._tables: dict[str, Node] = {}

    @property
    def has_tables(self) -> bool:
        return bool(self._tables)

    def add_variable(self, variable: Node, name: str, value: Array) -> None:
        dtype = AttrValue(type=variable.attr("dtype"))
        source = self._add("Placeholder", variable, [], dtype=dtype)
        operands = [Tensor(variable), Tensor(source)]
        if variable.op == "VarHandleOp":
            # An anonymous variable would be made anew by every run.
            if variable.attr("shared_name") in (b"", ANONYMOUS_NAME):
                variable.proto.attr["shared_name"].s = source.name.encode()
            assign = self._add("AssignVariableOp", variable, operands, dtype=dtype)
            read = self._add("ReadVariableOp", variable, operands[:1], dtype=dtype)
        else:
            unchecked = AttrValue(b=False)
            assign = self._add("Assign", variable, operands, T=dtype, validate_shape=unchecked)
            read = self._add("Identity", variable, operands[:1], T=dtype)
        self._values[Tensor(source)] = value
        self._assigns.append(assign)
        self._variables[name + _MARK] = Tensor(read)

    def add_table(self, table: Node) -> None:
        keys, values = (AttrValue(type=table.attr(name)) for name in ("key_dtype", "value_dtype"))
        export = self._add(
            "LookupTableExportV2", table, [Tensor(table)], Tkeys=keys, Tvalues=values
        )
        self._tables[table.name] = export

    def starting_values(self) -> dict[str, Array]:
        return dict(zip(self._variables, self._values.values(), strict=True))

    def write(self, session: Session) -> None:
        if self._assigns:
            session.run(self._values, targets=self._assigns)

    def read(self, session: Session) -> dict[str, Array]:
        """The variables and tables, under names that no tensor has."""
        found = {}
        if self._variables:
            values = session.run({}, list(self._variables.values()))
            found = dict(zip(self._variables, values, strict=True))
        for name, export in self._tables.items():
            keys, rows = session.run({}, [Tensor(export, 0), Tensor(export, 1)])
            order = np.argsort(keys.reshape(len(keys), -1)[:, 0]) if keys.size else slice(None)
            found[f"{name}{_MARK}keys"], found[f"{name}{_MARK}values"] = keys[order], rows[order]
        return found

    def _add(self, op: str, owner: Node, inputs: list[Tensor], **attrs: AttrValue) -> Node:
        self.nodes.append(self._scope.add(op, f"{owner.name}/check/{op}", inputs, attrs))
        return self.nodes[-1]


def state_owner(key: str) -> str:
    """The variable or table that a key from `State.read` belongs to. Empty for a tensor's name."""
    return key.rpartition(_MARK)[0]
