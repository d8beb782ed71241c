"""Static shapes, by TensorFlow's own inference."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection

from tensorflow.core.framework.types_pb2 import DT_FLOAT

from graphwright_rewriters.analysis.shape_rules import RULED_OPS, ruled_shape
from graphwright_rewriters.execution.runtime import Imported, RunError
from graphwright_rewriters.execution.screen import Screened, forbidden_nodes
from graphwright_rewriters.graph import Node, Scope, Tensor, tensors
from graphwright_rewriters.graph.attrs import REF_OFFSET
from graphwright_rewriters.graph.edits import is_well_formed
from graphwright_rewriters.graph.interface import PLACEHOLDER_OPS
from graphwright_rewriters.graph.tensors import Shape
from graphwright_rewriters.graph.values import constant_of
from graphwright_rewriters.graph.walk import MERGE_OPS, NEXT_ITERATION_OPS

# No shape depends on the values of a larger constant, so its weights need not be copied.
_MAX_CONSTANT_ELEMENTS = 1024
_MAX_FLOAT_ELEMENTS = 4
_MAX_REJECTED_NODES = 10
_MEASURING_OPS = frozenset({"Shape", "ShapeN", "Size", "Rank"})
_DECLARING_OPS = frozenset({"Const", "_Arg", *PLACEHOLDER_OPS})


class _Inferred:
    """What TensorFlow makes of a screened scope."""

    def __init__(self, screened: Screened) -> None:
        self._screened = screened
        _shield_data(screened)
        self._imported = Imported(screened.graph_def)

    def shape(self, tensor: Tensor) -> Shape | None:
        place = self._screened.locate(tensor)
        return self._imported.shape(place) if place else _declared_shape(tensor)


class Shapes:
    """The shapes of a scope's tensors, as the scope stands when the first one is asked for.

    Ops that may not run, and nodes that TensorFlow rejects, have the shapes that the exporter
    recorded, if any. The rest of the graph is still analysed.
    """

    def __init__(
        self, scope: Scope, forbidden: Callable[[], Collection[Node]] | None = None
    ) -> None:
        self._scope = scope
        self._ruled: dict[Node, Shape] = {}
        self._tries_rules = True
        """False once the rules have fallen short, and TensorFlow has taken over."""
        self._forbidden = forbidden or functools.partial(forbidden_nodes, scope.graph)

    @classmethod
    def of_scopes(cls, scopes: list[Scope]) -> dict[Scope, Shapes]:
        """Shapes for several scopes of one graph, which share the work that is common."""
        forbidden = functools.cache(functools.partial(forbidden_nodes, scopes[0].graph))
        return {scope: cls(scope, forbidden) for scope in scopes}

    def __getitem__(self, tensor: Tensor) -> Shape | None:
        if tensor.node.op in _DECLARING_OPS:
            return _declared_shape(tensor)
        if tensor.port == 0 and (self._tries_rules or tensor.node in self._ruled):
            if (shape := self._by_rules(tensor.node)) is not None:
                return shape
            self._tries_rules = False
        return self._imported.shape(tensor) if self._imported else _declared_shape(tensor)

    def _by_rules(self, root: Node) -> Shape | None:
        """The shape, if plain ops alone lead to the node from tensors of declared rank."""
        ruled, pending = self._ruled, [root]
        while pending:
            node = pending[-1]
            if node in ruled:
                shape: Shape | None = ruled[node]
            elif node.op in _DECLARING_OPS:
                shape = _declared_shape(Tensor(node))
            elif not _has_rule(node):
                return None
            elif missing := [source for source, _ in node.inputs if source not in ruled]:
                pending += missing
                continue
            else:
                shape = ruled_shape(node, [ruled[source] for source, _ in node.inputs])
            if shape is None:
                return None
            ruled[pending.pop()] = shape
        return ruled[root]

    @functools.cached_property
    def _imported(self) -> _Inferred | None:
        return self._infer()

    def _infer(self) -> _Inferred | None:
        scope = self._scope
        # A caller may feed these, so no shape may be worked out from their present values.
        fed = [tensor for tensor in scope.graph.inputs if tensor.node.scope is scope]
        computed = [tensor for tensor in fed if tensor.node.op not in ("Const", *PLACEHOLDER_OPS)]
        stand_ins = {tensor: _declared_shape(tensor) for tensor in fed if tensor not in computed}
        imported = self._import(stand_ins)
        if imported and computed:
            return self._import(stand_ins | {tensor: imported.shape(tensor) for tensor in computed})
        return imported

    def _import(self, fed: dict[Tensor, Shape | None]) -> _Inferred | None:
        scope, graph = self._scope, self._scope.graph
        forbidden = self._forbidden()
        opaque = {node: None for node in scope.nodes() if node in forbidden or _is_opaque(node)}
        for _ in range(_MAX_REJECTED_NODES):
            read = dict.fromkeys(use.tensor for node in opaque for use in node.uses)
            stand_ins = {tensor: _declared_shape(tensor) for tensor in read} | fed
            nodes = [node for node in scope.nodes() if node not in opaque]
            try:
                return _Inferred(Screened(graph, nodes, forbidden, stand_ins, share_weights=True))
            except RunError as error:
                rejected = scope.get(error.node_name or "")
                if rejected is None or rejected in opaque:
                    break
                opaque[rejected] = None
        return None


class KeptShapes(Shapes):
    """Shapes for a pass. What an earlier pass inferred is used again, if it covers the scope."""

    def _infer(self) -> _Inferred | None:
        scope = self._scope
        imported: _Inferred | None
        imported, covered = scope.inferred or (None, ())
        if not covered or any(node not in covered for node in scope.nodes() if node.op != "Const"):
            imported = super()._infer()
            scope.inferred = imported, set(scope.nodes())
        return imported


def _shield_data(screened: Screened) -> None:
    """Put a stateful op before each op that measures a tensor.

    For each shape that is computed, TensorFlow walks back through all that it depends on, until
    it meets an input or a stateful op. On a chain, that takes quadratic time.
    """
    for node, proto in screened.protos.items():
        for slot, tensor in enumerate(node.inputs) if node.op in _MEASURING_OPS else ():
            if dtype := (tensor.dtype or 0) % REF_OFFSET:
                shield = screened.graph_def.node.add(
                    name=screened.spare_name(node), op="GuaranteeConst", input=[proto.input[slot]]
                )
                shield.attr["T"].type, proto.input[slot] = dtype, shield.name


def _has_rule(node: Node) -> bool:
    return (
        node.op in RULED_OPS
        and node.op not in node.scope.graph.functions
        and is_well_formed(node)
        and not any(port for _, port in node.inputs)
    )


def _is_opaque(node: Node) -> bool:
    """Whether inference must not see through the node, or has no need to."""
    if node.op == "Const":
        elements = constant_of(node).elements
        if elements is None or elements > _MAX_CONSTANT_ELEMENTS or not node.uses:
            return True
        return elements > _MAX_FLOAT_ELEMENTS and node.output_dtypes == [DT_FLOAT]
    # Inference would take a loop's shapes from its first iteration.
    if node.op in MERGE_OPS:
        return any(source.op in NEXT_ITERATION_OPS for source, _ in node.inputs)
    if node.op in ("While", "StatelessWhile"):
        return not node.attr("output_shapes")
    return node.op in ("_Arg", "_Retval", "PlaceholderWithDefault", *NEXT_ITERATION_OPS)


def _declared_shape(tensor: Tensor) -> Shape | None:
    node = tensor.node
    scope = node.scope
    if node.op == "Const":
        return constant_of(node).shape
    if node.op in PLACEHOLDER_OPS:
        return tensors.placeholder_shape(node.proto, scope.graph.proto.versions.producer)
    return tensors.recorded_shape(node.proto, tensor.port)
