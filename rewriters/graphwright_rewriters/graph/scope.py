"""A set of nodes that can name each other, and every edit that can be made to it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.node_def_pb2 import NodeDef

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.graph.node import NO_NODES, Node, Tensor, Use
from graphwright_rewriters.support.suggest import did_you_mean

if TYPE_CHECKING:
    from graphwright_rewriters.graph.graph import Graph

LEGAL_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_./>-]*")

_PORT = re.compile(r"[0-9]{1,9}")
_COLOCATION_PREFIX = b"loc:@"
# A named tuple's own constructor takes twice as long, and there are several for every edge.
_new = tuple.__new__


class Scope:
    """The top level of a graph. A function body is a subclass, so a pass treats both alike."""

    def __init__(self, graph: Graph, protos: Any, name: str = "") -> None:
        self.graph = graph
        self.name = name
        self.pinned: dict[Node, None] = {}
        """Nodes that something outside the scope names, so they must survive under their names."""
        self.unchecked: dict[Node, None] = {}
        """Nodes that were added, removed or rewired since the last structural check."""
        self.is_ranked = False
        """Whether the nodes' ranks have ever been set."""
        self.inferred: Any = None
        """What shape inference found, for as long as the passes that follow keep it true."""
        self._protos = protos
        self._nodes: dict[str, Node] = {}
        self._ops_seen: set[str] = set()
        self._rewired: dict[Node, None] = {}
        self._removed_names: set[str] = set()
        self._name_counters: Counter[str] = Counter()

    # Reading

    def __iter__(self) -> Iterator[Node]:
        """The nodes in file order. Edits are allowed meanwhile: new nodes are not visited."""
        nodes = self._nodes
        return (node for node in list(nodes.values()) if node.name in nodes)

    def nodes(self) -> Collection[Node]:
        """A live view of the nodes, which is quicker than iteration but allows no edits."""
        return self._nodes.values()

    def __len__(self) -> int:
        return len(self._nodes)

    def __bool__(self) -> bool:
        """A scope with no nodes is still a scope."""
        return True

    def __contains__(self, node: Node) -> bool:
        return self._nodes.get(node.name) is node

    def get(self, name: str) -> Node | None:
        return self._nodes.get(name)

    def names(self) -> Collection[str]:
        return self._nodes.keys()

    def possible_ops(self) -> Collection[str]:
        """Every op that a node has, and perhaps some that none has any longer."""
        return self._ops_seen

    def with_op(self, *ops: str) -> Iterator[Node]:
        """Like iteration, but only the nodes that have one of these ops."""
        wanted = self._ops_seen.intersection(ops)
        found = [node for node in self._nodes.values() if node.op in wanted] if wanted else []
        return (node for node in found if node.name in self._nodes and node.op in wanted)

    def find_tensor(self, name: str) -> Tensor | None:
        """The tensor called `node` or `node:port`, if there is such a node."""
        if node := self._nodes.get(name):
            return _new(Tensor, (node, 0))
        node_name, _, port = name.rpartition(":")
        node = self._nodes.get(node_name)
        return Tensor(node, int(port)) if node and _PORT.fullmatch(port) else None

    def fresh_name(self, base: str) -> str:
        """`base`, or `base_<n>` if a node has or had that name."""
        name = base
        while name in self._nodes or name in self._removed_names:
            self._name_counters[base] += 1
            name = f"{base}_{self._name_counters[base]}"
        return name

    # Editing nodes

    def add(
        self,
        op: str,
        name: str,
        inputs: Sequence[Tensor] = (),
        attrs: Mapping[str, AttrValue] | None = None,
        *,
        controls: Iterable[Node] = (),
        device: str = "",
    ) -> Node:
        """Add a node, under a fresh name made from `name`."""
        proto = self._protos.add(name=self.fresh_name(name), op=op, device=device)
        for key, value in attrs.items() if attrs else ():
            proto.attr[key].CopyFrom(value)
        return self._add_node(proto, inputs, controls)

    def copy(self, node: Node, name: str) -> Node:
        """Add a node with the op, attributes, device and incoming edges of `node`."""
        proto = self._protos.add()
        proto.CopyFrom(node.proto)
        proto.name = self.fresh_name(name)
        return self._add_node(proto, node.inputs, node.controls)

    def redefine(
        self, node: Node, op: str, inputs: Sequence[Tensor], attrs: Mapping[str, AttrValue]
    ) -> None:
        """Make a node compute something else. Its name, device, users and controls stay."""
        node.op = node.proto.op = op
        self._ops_seen.add(op)
        node.proto.ClearField("experimental_type")
        stored = node.edit_attrs()
        for name in list(stored):
            # Attributes that start with "_" belong to the node's place, not to its op.
            if not name.startswith("_"):
                del stored[name]
        for name, value in attrs.items():
            stored[name].CopyFrom(value)
        self.set_inputs(node, inputs)
        # A function body spells a tensor with the name that its op gives that output.
        for user, _ in node._uses:
            self._rewired[user] = self.unchecked[user] = None

    def remove(self, nodes: Iterable[Node]) -> None:
        """Remove nodes. Any that stay must no longer have edges from them."""
        for node in list(nodes):
            self.set_inputs(node, ())
            for source in node._controls:
                del source._control_users[node]
            node._controls, node.constant = NO_NODES, None
            del self._nodes[node.name]
            self._removed_names.add(node.name)

    # Editing edges

    def set_input(self, use: Use, tensor: Tensor) -> None:
        """Make one input read another tensor."""
        node, slot = use
        _unlink(use, node._inputs[slot])
        node._inputs[slot] = tensor
        _link(use, tensor)
        self._rewired[node] = self.unchecked[node] = None

    def set_inputs(self, node: Node, tensors: Sequence[Tensor]) -> None:
        """Replace all of a node's data inputs."""
        old, node._inputs = node._inputs, list(tensors)
        for slot, tensor in enumerate(old):
            _unlink(_new(Use, (node, slot)), tensor)
        for slot, tensor in enumerate(node._inputs):
            _link(_new(Use, (node, slot)), tensor)
        self._rewired[node] = self.unchecked[node] = None

    def add_control(self, node: Node, source: Node) -> None:
        """Make `node` wait for `source`."""
        _link_control(node, source)
        self._rewired[node] = self.unchecked[node] = None

    def remove_control(self, node: Node, source: Node) -> None:
        del node._controls[source], source._control_users[node]
        self._rewired[node] = self.unchecked[node] = None

    def _add_node(self, proto: NodeDef, inputs: Sequence[Tensor], controls: Iterable[Node]) -> Node:
        node = self._nodes[proto.name] = Node(self, proto)
        self._ops_seen.add(node.op)
        self.set_inputs(node, inputs)
        for source in controls:
            self.add_control(node, source)
        return node

    # From and to the stored form

    def load(self) -> None:
        """Index the nodes and their edges."""
        nodes = [self._register(proto) for proto in self._protos]
        for node in nodes:
            for reference in node.proto.input[:]:
                if reference[:1] != "^":
                    self._load_input(node, reference)
                elif source := self._nodes.get(reference[1:]):
                    _link_control(node, source)
                else:
                    raise self._missing_input(node, reference)

    def store(self) -> None:
        """Bring the stored messages up to date. Nodes that were not edited are not touched."""
        if not self._rewired:
            return
        for node in self._rewired:
            if node.name in self._nodes:
                references = list(map(self._spell, node._inputs))
                if node._controls:
                    references += [f"^{source.name}" for source in node._controls]
                node.proto.input[:] = references
        self._rewired.clear()
        nodes = self._stored_nodes()
        if len(nodes) < len(self._protos):
            # Sorting moves pointers, where deleting is quadratic and rebuilding copies weights.
            live = {id(node.proto) for node in nodes}
            self._protos.sort(key=lambda proto: id(proto) not in live)
            del self._protos[len(nodes) :]
            for node in nodes:
                if "_class" in node.proto.attr:
                    self._drop_dead_colocation(node.proto)

    def release(self) -> None:
        """Break the index's reference cycles, so that its weights are freed at once."""
        for node in self._nodes.values():
            del node._inputs, node._uses, node._uses_by_port, node._controls, node._control_users
        vars(self).clear()

    def _stored_nodes(self) -> Collection[Node]:
        return self.nodes()

    def _register(self, proto: NodeDef) -> Node:
        node = Node(self, proto)
        if not node.name or not node.op:
            which = f"Node {node.label!r}" if node.name else f"Node number {len(self._nodes) + 1}"
            raise InvalidInputError(
                ErrorReason.INVALID_NODE, f"{which} needs both a name and an op."
            )
        if self._nodes.setdefault(node.name, node) is not node:
            raise InvalidInputError(
                ErrorReason.DUPLICATE_NAME,
                f"Two nodes are named {node.label!r}. Rename or remove one of them.",
            )
        self._ops_seen.add(node.op)
        return node

    def _load_input(self, node: Node, reference: str) -> None:
        tensor = self._resolve(reference)
        if tensor is None:
            raise self._missing_input(node, reference)
        if node._controls:
            raise InvalidInputError(
                ErrorReason.INVALID_NODE,
                f"Node {node.label!r} lists the data input {reference!r} after a control input. "
                "Move its control inputs to the end.",
            )
        tensor.node._uses[_new(Use, (node, len(node._inputs)))] = None
        node._inputs.append(tensor)

    _resolve = find_tensor
    """How this kind of scope reads the name of an input."""

    def _spell(self, tensor: Tensor) -> str:
        return tensor.name

    def _missing_input(self, node: Node, reference: str) -> InvalidInputError:
        name = reference.lstrip("^").partition(":")[0]
        hint = "" if name in self._nodes else did_you_mean(name, self._nodes)
        return InvalidInputError(
            ErrorReason.MISSING_INPUT,
            f"Node {node.label!r} reads {reference!r}, which does not exist.{hint} "
            "Correct the input, or export the model again if the file is incomplete.",
        )

    def _drop_dead_colocation(self, proto: NodeDef) -> None:
        """TensorFlow refuses a node that is colocated with one that is gone."""
        groups = proto.attr["_class"].list.s
        kept = [
            group
            for group in groups
            if group.removeprefix(_COLOCATION_PREFIX).decode(errors="replace")
            not in self._removed_names
        ]
        if len(kept) < len(groups):
            groups[:] = kept
            if not kept:
                del proto.attr["_class"]


def _link(use: Use, tensor: Tensor) -> None:
    source = tensor.node
    source._uses[use] = None
    if source._uses_by_port is not None:
        source._uses_by_port[tensor.port][use] = None


def _unlink(use: Use, tensor: Tensor) -> None:
    source = tensor.node
    del source._uses[use]
    if source._uses_by_port is not None:
        del source._uses_by_port[tensor.port][use]


def _link_control(node: Node, source: Node) -> None:
    if node._controls is NO_NODES:
        node._controls = {}
    if source._control_users is NO_NODES:
        source._control_users = {}
    node._controls[source] = source._control_users[node] = None
