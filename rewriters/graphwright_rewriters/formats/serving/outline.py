"""Function outlining: parts of a graph's top level, copied into functions."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from graphwright_rewriters.analysis.frames import is_nested
from graphwright_rewriters.analysis.shapes import Shapes
from graphwright_rewriters.graph import Graph, Node, Tensor
from graphwright_rewriters.graph.check import output_count
from graphwright_rewriters.graph.exporter import COLOCATION_PREFIX, spell_in_function
from graphwright_rewriters.graph.tensors import shape_to_proto, weight_shape
from graphwright_rewriters.graph.walk import in_order, reach


@dataclass(eq=False)
class Routine:
    """The nodes that lead from some tensors to others, or to effects."""

    arguments: Sequence[Tensor]
    results: Sequence[Tensor]
    effects: Sequence[Node]
    nodes: list[Node]
    captured: Mapping[Tensor, Node]
    """Each tensor that a loader binds, with the node that stands for its object."""
    name: str = ""

    @classmethod
    def cut(
        cls,
        arguments: Sequence[Tensor],
        results: Sequence[Tensor],
        effects: Sequence[Node],
        objects: Mapping[Tensor, Node],
    ) -> Routine:
        given, captured = set(arguments), dict[Tensor, Node]()

        def is_outside(tensor: Tensor) -> bool:
            if tensor in objects and tensor not in given:
                captured[tensor] = objects[tensor]
            return tensor in given or tensor in captured

        def sources(node: Node) -> list[Node]:
            waits = (n for n in node.controls if output_count(n) != 1 or not is_outside(Tensor(n)))
            return [*(tensor.node for tensor in node.inputs if not is_outside(tensor)), *waits]

        roots = [*(tensor.node for tensor in results if not is_outside(tensor)), *effects]
        return cls(arguments, results, effects, in_order(reach(roots, sources)), captured)

    def cut_again(self, objects: Mapping[Tensor, Node]) -> Routine:
        return self.cut(self.arguments, self.results, self.effects, objects)

    @property
    def captures(self) -> list[Node]:
        """The objects that follow the arguments, each once."""
        return list(dict.fromkeys(self.captured.values()))

    def stateful_nodes(self) -> list[Node]:
        """Grappler inlines a function only if its control outputs wait for all of these."""
        return [n for n in self.nodes if n.op_def.is_stateful and n.op != "ReadVariableOp"]

    def define(self, function: FunctionDef, shapes: Shapes) -> None:
        signature = function.signature
        signature.name = self.name
        inside = {node.name for node in self.nodes}
        names = self._declare_arguments(function, inside, shapes)

        def spell(tensor: Tensor) -> str:
            return names.get(tensor) or spell_in_function(tensor)

        for node in self.nodes:
            copy = function.node_def.add()
            copy.CopyFrom(node.proto)
            waits = (n.name if n.name in inside else names[Tensor(n)] for n in node.controls)
            copy.input[:] = [*map(spell, node.inputs), *(f"^{name}" for name in waits)]
            if "_class" in copy.attr:
                _drop_outer_colocation(copy, inside)
            signature.is_stateful |= node.op_def.is_stateful
        for number, tensor in enumerate(self.results):
            # Python's loader needs a node of its own for each result.
            name = _unused(f"result_{number}", inside)
            result = function.node_def.add(name=name, op="Identity", input=[spell(tensor)])
            result.attr["T"].type = tensor.dtype
            signature.output_arg.add(name=name, type=tensor.dtype)
            function.ret[name] = f"{name}:output:0"
        waited_for = (node for node in self.stateful_nodes() if not is_nested(node))
        for number, node in enumerate(dict.fromkeys([*self.effects, *waited_for])):
            signature.control_output.append(f"effect_{number}")
            function.control_ret[f"effect_{number}"] = node.name

    def _declare_arguments(
        self, function: FunctionDef, taken: set[str], shapes: Shapes
    ) -> dict[Tensor, str]:
        """Returns the argument that each tensor from outside has become."""
        names = {}
        declared = function.attr["_input_shapes"].list
        declared.SetInParent()
        for number, tensor in enumerate([*self.arguments, *map(Tensor, self.captures)]):
            role = "input" if number < len(self.arguments) else "capture"
            names[tensor] = _unused(f"{role}_{number}", taken)
            argument = function.signature.input_arg.add(name=names[tensor], type=tensor.dtype)
            declared.shape.append(shape := shape_to_proto(shapes[tensor]))
            if tensor.node.op == "VarHandleOp":
                held = shape_to_proto(weight_shape(tensor.node.proto))
                argument.handle_data.add(dtype=tensor.node.attr("dtype"), shape=held)
            else:
                function.arg_attr[number].attr["_output_shapes"].list.shape.append(shape)
        return names | {tensor: names[Tensor(node)] for tensor, node in self.captured.items()}


class Library:
    """The functions that a graph is to gain. Its index does not know them."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.functions: list[FunctionDef] = []

    def add(self, routine: Routine, role: str) -> Routine:
        """Name and define a routine, as its nodes stand now."""
        routine.name = _unused(f"served_{role}_{len(self.functions)}", self._graph.functions)
        routine.define(function := FunctionDef(), Shapes.of(self._graph))
        self.functions.append(function)
        return routine


def _unused(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_"
    return name


def _drop_outer_colocation(node: NodeDef, inside: set[str]) -> None:
    groups = node.attr["_class"].list.s
    groups[:] = [
        g for g in groups if g.removeprefix(COLOCATION_PREFIX).decode(errors="replace") in inside
    ]
    if not groups:
        del node.attr["_class"]
