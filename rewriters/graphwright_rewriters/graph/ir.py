"""The index over a GraphDef: its scopes, their nodes, and both ends of each edge.

Edges are only read here. `importer` builds the index, `edits` changes it, and `exporter` brings
the messages up to date.
"""

from __future__ import annotations

import math
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from numpy.typing import NDArray
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from graphwright_rewriters.graph import attrs
from graphwright_rewriters.graph.context import PassContext
from graphwright_rewriters.graph.ops import OpInfo, Types, find_op, types_of
from graphwright_rewriters.graph.weights import Weights

LEGAL_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_./>-]*")
UNRANKED = math.inf
NO_NODES: dict[Node, None] = {}
"""Stands for the control edges of each node that never had any, and is never written."""

# A node with more has them indexed by port, or asking each port of a wide split is quadratic.
_MAX_SCANNED_USES = 32
_MAX_PORT_DIGITS = 9
# Optimizers swap these functions for one another, and find them by name alone.
_SIBLING_ATTRS = ("backward_function_name", "forward_function_name")
_SERIAL = attrgetter("serial")


class Tensor(NamedTuple):
    """One output of a node."""

    node: Node
    port: int = 0

    @property
    def name(self) -> str:
        return f"{self.node.name}:{self.port}" if self.port else self.node.name

    @property
    def label(self) -> str:
        """Its name, and that of any function that it is in."""
        return f"{self.name}@{self.node.scope.name}" if self.node.scope.name else self.name

    @property
    def uses(self) -> list[Use]:
        node = self.node
        if len(node._uses) <= _MAX_SCANNED_USES:
            return [use for use in node._uses if use.node._inputs[use.slot] == self]
        if node._uses_by_port is None:
            node._uses_by_port = defaultdict(dict)
            for use in node._uses:
                node._uses_by_port[use.tensor.port][use] = None
        return list(node._uses_by_port[self.port])

    @property
    def dtype(self) -> int | None:
        """The `DataType`, if the op tells or, for an unknown op, a reader does."""
        node, port = self
        dtypes = (node._types or node.types).outputs
        if dtypes and 0 <= port < len(dtypes):
            return dtypes[port]
        for user, slot in self.uses:
            wanted = user.input_dtypes or []
            if slot < len(wanted):
                return wanted[slot]
        return None

    @property
    def base_dtype(self) -> int:
        """That of its value, if it is a reference. 0 if it is not known."""
        return (self.dtype or 0) % attrs.REF_OFFSET


class Use(NamedTuple):
    """One data input of a node."""

    node: Node
    slot: int

    @property
    def tensor(self) -> Tensor:
        return self.node._inputs[self.slot]


class Node:
    """A `NodeDef` and its edges."""

    __slots__ = (
        *("scope", "proto", "name", "op", "serial", "rank", "is_live", "constant"),
        *("_inputs", "_uses", "_uses_by_port", "_controls", "_control_users"),
        *("_types", "_named_functions"),
    )

    def __init__(self, scope: Scope, proto: NodeDef, serial: int) -> None:
        self.scope = scope
        self.proto = proto
        self.name: str = proto.name
        self.op: str = sys.intern(proto.op)
        self.serial = serial
        """Its place in the file."""
        self.rank = UNRANKED
        """Its place in a topological order, as of the last time that one was found."""
        self.is_live = True
        """False once it has been removed."""
        self.constant: Any = None
        """What `values` has read of a `Const`."""
        self._types: Types | None = None
        self._named_functions: list[str] | None = None
        self._inputs: list[Tensor] = []
        # Dicts serve as sets that keep their order, so that results are reproducible.
        self._uses: dict[Use, None] = {}
        self._uses_by_port: defaultdict[int, dict[Use, None]] | None = None
        self._controls = self._control_users = NO_NODES

    def __repr__(self) -> str:
        return f"<{self.op} {self.label}>"

    @property
    def label(self) -> str:
        """The name to show a user, which says what function the node is in."""
        return f"{self.name}@{self.scope.name}" if self.scope.name else self.name

    if TYPE_CHECKING:

        @property
        def inputs(self) -> Sequence[Tensor]: ...

        @property
        def uses(self) -> Collection[Use]:
            """The data edges out of this node, from any port."""

        @property
        def controls(self) -> Collection[Node]:
            """The nodes that this one waits for by control edge."""

        @property
        def control_users(self) -> Collection[Node]:
            """The nodes that wait for this one by control edge."""

    def predecessors(self) -> list[Node]:
        """The source of each edge into this node, data edges first."""
        sources = [tensor[0] for tensor in self._inputs]
        sources += self._controls
        return sources

    def successors(self) -> list[Node]:
        """The target of each edge out of this node, data edges first."""
        targets = [use[0] for use in self._uses]
        targets += self._control_users
        return targets

    @property
    def has_single_use(self) -> bool:
        """Whether one reader is all that could notice if the node went."""
        return len(self._uses) == 1 and not self._control_users and self not in self.scope.pinned

    @property
    def device(self) -> str:
        device: str = self.proto.device
        return device

    @property
    def op_def(self) -> Any:
        """The op's `OpDef` or the called function's signature. None for an unknown op."""
        op = self.scope.graph.op(self.op)
        return op and op.definition

    @property
    def is_pure(self) -> bool:
        """Whether its op does nothing but give values."""
        op = self.scope.graph.op(self.op)
        return op is not None and op.is_pure

    @property
    def is_well_formed(self) -> bool:
        """Whether the op is known, and the node has the inputs and types that it takes."""
        wanted, given, _ = self._types or self.types
        return wanted is not None and given is not None and len(wanted) == len(self._inputs)

    @property
    def attr_names(self) -> Collection[str]:
        """The attributes that the op declares."""
        op = self.scope.graph.op(self.op)
        return op.kinds.keys() if op else ()

    def attr(self, name: str, default: Any = None) -> Any:
        """An attribute as a Python value, or the op's own default for it.

        Gives `default` if there is neither, or if the value is not of the kind that the op takes.
        """
        op, stored = self.scope.graph.op(self.op), self.proto.attr
        # Indexing a protobuf map with a missing key would add the key.
        if name in stored:
            found = attrs.unwrap(stored[name], op.kinds.get(name) if op else None)
        else:
            found = op and op.defaults.get(name)
        return default if found is None else found

    def edit_attrs(self) -> Any:
        """The attributes, to be changed. Whatever was derived from them is forgotten."""
        self._types = self.constant = self._named_functions = None
        self.scope.graph.edits.append(self)
        return self.proto.attr

    @property
    def types(self) -> Types:
        if self._types is None:
            op = self.scope.graph.op(self.op)
            if op and op.is_function:
                return types_of(self.proto, op.definition)  # Freezing may change it.
            self._types = op.types_at(self.proto) if op else Types()
        return self._types

    @property
    def output_dtypes(self) -> Sequence[int] | None:
        """The `DataType` of each output, or None if the op or its attributes do not tell."""
        return (self._types or self.types).outputs

    @property
    def outputs(self) -> list[Tensor]:
        """Each of its outputs, or none if their dtypes are not known."""
        return [Tensor(self, port) for port in range(len(self.output_dtypes or ()))]

    @property
    def input_dtypes(self) -> Sequence[int] | None:
        """The `DataType` that each input must have, or None if that is not known."""
        return (self._types or self.types).inputs

    @property
    def named_functions(self) -> Sequence[str]:
        """The functions that its attributes name, whether or not the library has them."""
        if self._named_functions is None:
            self._named_functions = attrs.function_names(self.proto)
        return self._named_functions

    def called_functions(self) -> list[str]:
        """The library functions that this node calls, or hands to its kernel."""
        functions = self.scope.graph.functions
        if not functions or not (self.named_functions or self.op in functions):
            return []
        return [name for name in (self.op, *self.named_functions) if name in functions]


# To the type checker these are read-only. At run time they are the slots, which cost no call.
for _edges in ("inputs", "uses", "controls", "control_users"):
    setattr(Node, _edges, getattr(Node, f"_{_edges}"))


class Scope:
    """Nodes that can name each other: the top level of a graph, or a function's body."""

    def __init__(self, graph: Graph, protos: Any, name: str = "") -> None:
        self.graph = graph
        self.name = name
        self.pinned: dict[Node, None] = {}
        """Nodes that something outside the scope names, so they must survive under their names."""
        self.controlled: dict[Node, None] = {}
        """The nodes that have control inputs."""
        self.is_ranked = False
        self._protos = protos
        self._nodes: dict[str, Node] = {}
        self._by_op: defaultdict[str, dict[Node, None]] = defaultdict(dict)
        self._removed_names: set[str] = set()
        self._name_counters: Counter[str] = Counter()

    def __iter__(self) -> Iterator[Node]:
        """The nodes in file order. Edits are allowed meanwhile: new nodes are not visited."""
        return (node for node in list(self._nodes.values()) if node.is_live)

    def nodes(self) -> Collection[Node]:
        """A live view of the nodes, which is quicker than iteration but allows no edits."""
        return self._nodes.values()

    def __len__(self) -> int:
        return len(self._nodes)

    def __bool__(self) -> bool:
        """A scope with no nodes is still a scope."""
        return True

    def get(self, name: str) -> Node | None:
        return self._nodes.get(name)

    def names(self) -> Collection[str]:
        return self._nodes.keys()

    def ops(self) -> list[str]:
        return [op for op, nodes in self._by_op.items() if nodes]

    def has_op(self, *ops: str) -> bool:
        return any(map(self._by_op.get, ops))

    def count(self, ops: Collection[str] | None) -> int:
        """How many nodes have one of these ops, or any."""
        if ops is None:
            return len(self._nodes)
        return sum(len(self._by_op[op]) for op in self._by_op.keys() & ops)

    def with_op(self, *ops: str) -> Iterator[Node]:
        """Like iteration, but only the nodes that have one of these ops."""
        wanted = self._by_op.keys() & ops
        found = sorted([node for op in wanted for node in self._by_op[op]], key=_SERIAL)
        return (node for node in found if node.is_live and node.op in wanted)

    def find_tensor(self, name: str) -> Tensor | None:
        """The tensor called `node` or `node:port`, if there is such a node."""
        if node := self._nodes.get(name):
            return Tensor(node)
        node_name, _, port = name.rpartition(":")
        node = self._nodes.get(node_name)
        is_number = port.isascii() and port.isdigit() and len(port) <= _MAX_PORT_DIGITS
        return Tensor(node, int(port)) if node and is_number else None

    def is_fresh(self, name: str) -> bool:
        return name not in self._nodes and name not in self._removed_names

    def fresh_name(self, base: str) -> str:
        """`base`, or `base_<n>` if a node has or had that name."""
        name = base
        while name in self._nodes or name in self._removed_names:
            self._name_counters[base] += 1
            name = f"{base}_{self._name_counters[base]}"
        return name

    def release(self) -> None:
        """Break the index's reference cycles, so that its weights are freed at once."""
        no_uses: dict[Use, None] = {}
        for node in self._nodes.values():
            node.is_live, node._uses, node._control_users = False, no_uses, NO_NODES
            node._controls, node._uses_by_port = NO_NODES, None
            node._inputs.clear()
        for table in (self._nodes, self._by_op, self.pinned, self.controlled):
            table.clear()


class Function(Scope):
    """A `FunctionDef`.

    Each argument appears as an `_Arg` node, and one `_Retval` node reads all the results, so
    that passes see ordinary edges. Those nodes and the control outputs are pinned.

    A body names a tensor `node:output:index`. Where the op is known, that maps to the port that
    the tensor would have at the top level. Otherwise each spelling gets a negative port.
    """

    results: Node

    def __init__(self, graph: Graph, proto: FunctionDef) -> None:
        super().__init__(graph, proto.node_def, proto.signature.name)
        self.proto = proto
        self.arguments: list[Node] = []
        self.control_outputs: list[Node] = []
        self.is_template = bool(proto.signature.attr)
        """Whether types or edges are left for the caller to fill in. Passes skip such a body."""
        self.opaque_outputs: dict[int, str] = {}
        """The spelling of each negative port."""

    def __len__(self) -> int:
        return len(self._nodes) - len(self.arguments) - 1

    def release(self) -> None:
        super().release()
        self.arguments, self.control_outputs = [], []
        del self.results


class SignatureTensors(NamedTuple):
    """The tensors of one signature."""

    key: str
    inputs: list[Tensor]
    outputs: list[Tensor]


DerivationKind = Literal["bypassed", "merged", "absorbed", "copied"]


class Derivation(NamedTuple):
    """A record that one node has taken over the work of another."""

    old: Node
    how: DerivationKind
    new: Node


class Graph:
    """A `GraphDef`, which is edited in place, and what callers feed and fetch.

    Used as a context manager, it frees the index on exit without waiting for the collector.
    """

    def __init__(self, proto: GraphDef, weights: Weights | None) -> None:
        self.proto = proto
        self.weights = Weights() if weights is None else weights
        """What the handles in large constants stand for."""
        self.holds_weights_apart = weights is not None
        """False if the message came with no store, and so has to stay whole."""
        self.main = Scope(self, proto.node)
        self.functions: dict[str, Function] = {}
        self.inputs: list[Tensor] = []
        """What callers feed: the tensors that were named, and the placeholders in use."""
        self.named_inputs: list[Tensor] = []
        """The inputs that the request or the model named, which may be any tensor."""
        self.outputs: list[Tensor] = []
        """What callers fetch. An op that is only run, and has no output, is given as port 0."""
        self.spare_outputs: set[Node] = set()
        """The outputs that nobody named, and that are there only because nothing consumes them."""
        self.signatures: list[SignatureTensors] = []
        """The signatures that are to be served, each of which callers run by itself."""
        self.shared_signatures: list[SignatureTensors] = []
        """The signatures that run another's nodes until the model is written."""
        self.fed_by_loader: list[Tensor] = []
        """What a model's loader feeds, such as the paths of its checkpoint and its assets."""
        self.pinned_functions: list[str] = []
        """Functions that something outside the graph calls."""
        self.variables: dict[str, NDArray[Any]] = {}
        """The values that a checkpoint gives, by the variable's node."""
        self.gets_checkpoint = False
        """Whether the result is a SavedModel, whose checkpoint takes any variable that is added."""
        self.loaded_nodes = 0
        """How many nodes it had before any pass."""
        self.may_fuse: set[Node] = set()
        """Nodes whose fusion loses nothing that the original keeps, such as a NaN."""
        self.nan_tested: set[Node] = set()
        """Rectifiers that may drop a NaN in any kernel, since a test brings it back later."""
        self.added_bytes: Counter[str] = Counter()
        """What each pass has added so far, so that its limit holds however often it runs."""
        self.max_bytes: int | None = None
        """The size past which no shared weight is copied. It is set when one first would be."""
        self.edits: list[Node] = []
        """A journal of the nodes that were added, removed, redefined or given other edges."""
        self.touched: list[Node] = []
        """A journal of the nodes that lost a user, or of which something else is now known."""
        self.lineage: list[Derivation] | None = None
        """A journal of what takes each node's place. It is kept only if someone has asked."""
        self.context = PassContext()
        self.unchecked_removals: set[str] = set()
        """Functions that were removed since the last structural check."""
        self.analyses: dict[Hashable, Any] = {}
        """The analyses and worklists that follow the journals, and so outlast a pass."""
        self._places: Counter[str] = Counter()
        self._ops: dict[str, OpInfo | None] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for scope in self.all_scopes():
            scope.release()
        vars(self).clear()

    def all_scopes(self) -> list[Scope]:
        return [self.main, *self.functions.values()]

    def scopes(self) -> list[Scope]:
        """The scopes that a pass may edit."""
        return [self.main, *(body for body in self.functions.values() if not body.is_template)]

    def ops(self) -> set[str]:
        return {op for scope in self.all_scopes() for op, nodes in scope._by_op.items() if nodes}

    def nodes(self) -> list[Node]:
        """Those of every scope."""
        return [node for scope in self.all_scopes() for node in scope._nodes.values()]

    def callers(self, nodes: Iterable[Node] | None = None) -> list[Node]:
        """Those of these nodes, or of all, that call a function or hand one to their kernel."""
        if not (functions := self.functions):
            return []
        return [
            node
            for node in (self.nodes() if nodes is None else nodes)
            # Most are known to name none, and a call for each would take five times as long.
            if (node._named_functions != [] or node.op in functions) and node.called_functions()
        ]

    def callees(self, nodes: Iterable[Node]) -> list[str]:
        return [name for node in self.callers(nodes) for name in node.called_functions()]

    def with_op(self, *ops: str) -> Iterator[Node]:
        """The nodes that have one of these ops, in any scope."""
        wanted = set(ops)
        for scope in self.all_scopes():
            if present := wanted.intersection(scope._by_op):
                yield from scope.with_op(*present)

    def has_op(self, *ops: str) -> bool:
        return any(scope.has_op(*ops) for scope in self.all_scopes())

    @property
    def node_count(self) -> int:
        return sum(map(len, self.all_scopes()))

    def trace(self, old: Node, how: DerivationKind, new: Node) -> None:
        if self.lineage is not None:
            self.lineage.append(Derivation(old, how, new))

    def edited_since(self, reader: str) -> Collection[Node]:
        """The nodes that were edited since this reader last asked."""
        start, self._places[reader] = self._places[reader], len(self.edits)
        return dict.fromkeys(self.edits[start:])

    def op(self, name: str) -> OpInfo | None:
        """The function or the registered op that has this name."""
        try:
            return self._ops[name]
        except KeyError:
            function = self.functions.get(name)
            op = OpInfo(function.proto.signature, is_function=True) if function else find_op(name)
            return self._ops.setdefault(name, op)

    def with_bodies(self, nodes: Collection[Node]) -> list[Node]:
        """These nodes, and then those of the functions that they can call."""
        bodies = self.reachable_functions(nodes).values()
        return [*nodes, *(node for body in bodies for node in body)]

    def reachable_functions(
        self, nodes: Iterable[Node], named: Iterable[str] = ()
    ) -> dict[str, Function]:
        """The functions that running or differentiating these nodes can call, at any depth."""
        gradients = {g.function_name: g.gradient_func for g in self.proto.library.gradient}
        reached: dict[str, Function] = {}
        pending = [*named, *self.callees(nodes)]
        while pending:
            function = self.functions.get(pending.pop())
            if function is None or function.name in reached:
                continue
            reached[function.name] = function
            pending += self.callees(function.nodes())
            pending += attrs.function_names(function.proto)
            pending.append(gradients.get(function.name, ""))
            for key in _SIBLING_ATTRS:
                if sibling := function.proto.attr.get(key):
                    pending.append(sibling.s.decode(errors="replace"))
        return reached
