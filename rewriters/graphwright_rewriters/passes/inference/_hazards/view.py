"""A graph as a loader's optimizers see it: calls inlined, identities gone, constants folded."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import TypeAlias

from graphwright_rewriters.analysis.shapes import KeptShapes, Shapes
from graphwright_rewriters.execution.allowlist import family_of
from graphwright_rewriters.graph import Function, Graph, Node, Scope, Tensor, Use, values
from graphwright_rewriters.graph.calls import CALL_OPS, callees_first, calls_of, with_callers
from graphwright_rewriters.graph.handles import call_sites
from graphwright_rewriters.graph.tensors import Shape
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.graph.walk import topological_order
from graphwright_rewriters.passes._facts import SMALL_ELEMENTS
from graphwright_rewriters.passes._marks import has_seed, is_compiled, is_guard

ADDS = ("Add", "AddV2")
SUMS = (*ADDS, "Sub")
SCALES = ("Mul", "RealDiv")

Pattern: TypeAlias = "str | tuple[Collection[str], *tuple[Pattern, ...]]"
"""A name for any tensor, or the ops that a node may have, and then a pattern for each input."""

_IDENTITIES = frozenset({"Identity", "IdentityN", "StopGradient", "PreventGradient"})
_ENTERING = ("Switch", "Enter")
_COMMUTATIVE = frozenset({*ADDS, "Mul", "SquaredDifference"})
# Every walk stops after this many steps, which keeps the pass linear.
_MAX_WALK = 16


class LoadedGraph:
    """Answers hold for the graph as it stands. It must not be edited between questions."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def source(self, tensor: Tensor) -> Tensor:
        """The tensor that is read instead, once identities and calls are gone."""
        for _ in range(_MAX_WALK):
            earlier = self._handed_on(tensor)
            if earlier is None:
                break
            tensor = earlier
        return tensor

    def is_first_output(self, tensor: Tensor) -> bool:
        """Whether its node's name alone stands for it. An argument may be any port."""
        node, port = self.source(tensor)
        return port == 0 and node.op != "_Arg"

    def is_constant(self, tensor: Tensor) -> bool:
        """Whether folding may make it a `Const`, for at least one caller of its function."""
        node = self.source(tensor).node
        return node.op == "Const" or node in self._foldable

    def varies(self, use: Use) -> bool:
        """Whether another call passes another tensor for the same argument."""
        return use in self._varying

    def draws_from_seed(self, node: Node) -> bool:
        return node in self._seeded

    def value(self, tensor: Tensor) -> Array | None:
        return values.constant(self.source(tensor), SMALL_ELEMENTS)

    def shape(self, tensor: Tensor) -> Shape | None:
        source = self.source(tensor)
        shapes = self._shapes.get(source.node.scope)
        return None if shapes is None else shapes[source]

    def constant_slot(self, node: Node) -> int | None:
        """Which input of a binary op is constant, if just one is."""
        if len(node.inputs) != 2:
            return None
        first, second = map(self.is_constant, node.inputs)
        return None if first == second else int(second)

    def unscaled(self, tensor: Tensor) -> tuple[Tensor, list[Tensor]]:
        """What constants multiply or divide to make the tensor, and those constants."""
        tensor, factors = self.source(tensor), list[Tensor]()
        while tensor.node.op in SCALES and len(factors) < _MAX_WALK:
            node, slot = tensor.node, self.constant_slot(tensor.node)
            if slot is None or (slot == 0 and node.op == "RealDiv"):
                break
            factors.append(node.inputs[slot])
            tensor = self.source(node.inputs[1 - slot])
        return tensor, factors

    def chain(self, node: Node, ops: Collection[str]) -> Iterator[Use]:
        """The binary ops of these kinds after a node, while each is the only reader of the last."""
        for _ in range(_MAX_WALK):
            if len(node.uses) != 1:
                return
            [use] = node.uses
            node = use.node
            if node.op in ops and len(node.inputs) == 2:
                yield use
            elif not _is_removed(node):
                return

    def match(self, pattern: Pattern, tensor: Tensor) -> dict[str, Tensor] | None:
        """The tensor for each name in the pattern. A name that repeats is one tensor."""
        return next(self._matches([(pattern, tensor)], {}), None)

    def _matches(
        self, goals: Sequence[tuple[Pattern, Tensor]], bound: dict[str, Tensor]
    ) -> Iterator[dict[str, Tensor]]:
        if not goals:
            yield bound
            return
        (pattern, tensor), *rest = goals
        tensor = self.source(tensor)
        if isinstance(pattern, str):
            if bound.get(pattern, tensor) == tensor:
                yield from self._matches(rest, bound | {pattern: tensor})
            return
        node, operands = tensor.node, pattern[1:]
        if node.op in pattern[0] and len(node.inputs) == len(operands):
            orders = [node.inputs, node.inputs[::-1]] if node.op in _COMMUTATIVE else [node.inputs]
            for inputs in orders:
                yield from self._matches([*zip(operands, inputs, strict=True), *rest], bound)

    def _handed_on(self, tensor: Tensor) -> Tensor | None:
        node, port = tensor
        if _is_removed(node) or (node.op == "Enter" and node.attr("is_constant")):
            given = node.inputs
        elif node.op == "_Arg":
            return self._sole_arguments.get(node)
        elif self._is_inlined(node) and (call := calls_of(node)):
            given = call.functions[0].results.inputs
        else:
            return None
        return given[port] if 0 <= port < len(given) else None

    def _is_inlined(self, node: Node) -> bool:
        is_call = node.op in CALL_OPS or node.op in self._graph.functions
        return is_call and not is_compiled(node.proto)

    @cached_property
    def _passed(self) -> dict[Node, list[Use]]:
        """For each argument of a function, the inputs of calls and branches that become it."""
        passed: dict[Node, list[Use]] = {}
        for function, sites in call_sites(self._graph).items():
            assert isinstance(function, Function)
            for site, call in sites:
                if not call.is_loop:
                    slots = range(len(site.inputs) - len(call.arguments), len(site.inputs))
                    for argument, slot in zip(function.arguments, slots, strict=False):
                        passed.setdefault(argument, []).append(Use(site, slot))
        return passed

    @cached_property
    def _sole_arguments(self) -> dict[Node, Tensor]:
        return {
            argument: uses[0].tensor
            for argument, uses in self._passed.items()
            if all(self._is_inlined(use.node) and use.tensor == uses[0].tensor for use in uses)
        }

    @cached_property
    def _varying(self) -> set[Use]:
        mixed = (uses for uses in self._passed.values() if len({use.tensor for use in uses}) > 1)
        return {use for uses in mixed for use in uses}

    @cached_property
    def _seeded(self) -> Collection[Node]:
        nodes = (node for function in self._graph.functions.values() for node in function)
        return with_callers(self._graph, filter(has_seed, nodes))

    @cached_property
    def _foldable(self) -> set[Node]:
        found: set[Node] = set()
        for scope in (self._graph.main, *reversed(callees_first(self._graph))):
            pure = {op for op in scope.possible_ops() if family_of(op) == "pure"}
            for node in topological_order(scope):
                if node.op == "_Arg":
                    folds = any(use.tensor.node in found for use in self._passed.get(node, ()))
                elif node.inputs and node.inputs[0].node in found:
                    folds = node.op in _ENTERING or (
                        node.op in pure and all(source in found for source, _ in node.inputs)
                    )
                else:
                    folds = node.op == "Const"
                if folds and not is_guard(node):
                    found.add(node)
        return found

    @cached_property
    def _shapes(self) -> dict[Scope, Shapes]:
        return KeptShapes.of_scopes(self._graph.scopes())


def _is_removed(node: Node) -> bool:
    return node.op in _IDENTITIES and not is_guard(node)
