"""Slicing a graph to what some outputs need, with ops that set and read its state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorflow.core.framework.attr_value_pb2 import AttrValue

from graphwright_rewriters.analysis.effects import ANONYMOUS_NAME
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.tensors import Shape, shape_to_proto
from graphwright_rewriters.graph.values import Array, weight_of
from graphwright_rewriters.graph.walk import reach
from graphwright_rewriters.inputs.values import InputSpec
from graphwright_rewriters.isolation.sanitize import Place, SanitizedGraph
from graphwright_rewriters.runtimes.executable import Assign, Executable, state_key
from graphwright_rewriters.runtimes.turns import LARGE_MODEL_BYTES
from graphwright_rewriters.verify.runs.channels_last import use_channels_last
from graphwright_rewriters.verify.runs.large_constants import constants_to_assign
from graphwright_rewriters.verify.state.side import Side, Variable, is_comparable


def executable_of(
    side: Side,
    outputs: Sequence[str],
    inputs: Mapping[str, InputSpec],
    *,
    as_deployed: bool = False,
) -> Executable:
    """What the outputs need."""
    loaded = side.loaded
    always_fed = [tensor for name, tensor in side.fed.items() if not inputs[name].has_default]
    nodes = side.needed(outputs, always_fed)
    steps = (step for stage in side.setup for step in stage)
    nodes |= reach([*steps, *side.variables, *side.tables], Node.predecessors)
    # What TensorFlow's optimizers do depends on the shapes that the inputs declare.
    if as_deployed:
        nodes |= {t.node: None for t in always_fed if t.node.op in ("Placeholder", "PlaceholderV2")}
    stand_ins = {
        tensor: inputs[name].shape if as_deployed else _rank_only(inputs[name].shape)
        for name, tensor in side.fed.items()
        if tensor.node not in nodes or tensor.node.op == "_Arg"
    }
    sanitized = SanitizedGraph(
        side.graph, nodes, loaded.forbidden, stand_ins, as_deployed=as_deployed, keep_handles=True
    )
    builder = _Builder(
        sanitized, Executable(sanitized.graph_def, side.graph.weights, loaded.draws_randomly(nodes))
    )
    built = builder.executable
    built.inputs = {name: builder.place(tensor) for name, tensor in side.fed.items()}
    for name in outputs:
        tensor = side.results[name]
        if is_comparable(tensor):
            built.outputs[name] = builder.place(tensor)
        else:
            built.targets[name] = builder.place(tensor)[0]
    built.setup = [[builder.place(Tensor(step))[0] for step in stage] for stage in side.setup]
    for node, variable in side.variables.items():
        builder.add_variable(node, variable)
    for node in side.tables:
        builder.add_table(node)
    size = sum(assign.value.nbytes for assign in built.assigns)
    constants = [node for node in side.graph.with_bodies(nodes) if node.op == "Const"]
    size += sum(len(weight_of(node) or ()) for node in constants)
    built.is_large = size >= LARGE_MODEL_BYTES
    for node, value in constants_to_assign(side, nodes, as_deployed=as_deployed).items():
        builder.assign_constant(node, value)
    if not as_deployed:
        use_channels_last(built.graph_def)
    return built


class _Builder:
    def __init__(self, sanitized: SanitizedGraph, executable: Executable) -> None:
        self._sanitized = sanitized
        self.executable = executable

    def place(self, tensor: Tensor) -> Place:
        place = self._sanitized.locate(tensor)
        assert place is not None, tensor
        return place

    def add_variable(self, node: Node, variable: Variable) -> None:
        proto, dtype = self._sanitized.protos[node], AttrValue(type=node.attr("dtype"))
        is_resource = node.op == "VarHandleOp"
        # An anonymous variable would be made anew by every run.
        if is_resource and node.attr("shared_name") in (b"", ANONYMOUS_NAME):
            proto.attr["shared_name"].s = proto.name.encode()
        typed = {"dtype" if is_resource else "T": dtype}
        if variable.is_compared:
            op = "ReadVariableOp" if is_resource else "Identity"
            read = self._add(op, node, [proto.name], typed)
            self.executable.variables[state_key(variable.name)] = read, 0
        if variable.value is not None:
            op = "AssignVariableOp" if is_resource else "Assign"
            self._add_assign(op, node, proto.name, typed, variable.name, variable.value)

    def assign_constant(self, node: Node, value: Array) -> None:
        """Make a constant read a variable of its own."""
        proto, typed = self._sanitized.protos[node], {"dtype": AttrValue(type=node.attr("dtype"))}
        attrs = {
            "shape": AttrValue(shape=shape_to_proto(value.shape)),
            "shared_name": AttrValue(s=self._sanitized.spare_name(node).encode()),
        }
        handle = self._add("VarHandleOp", node, [], typed | attrs)
        proto.op, proto.input[:] = "ReadVariableOp", [handle]
        del proto.attr["value"]
        self._add_assign("AssignVariableOp", node, handle, typed, handle, value)
        self.executable.assigned_constants += 1

    def add_table(self, node: Node) -> None:
        attrs = {
            "Tkeys": AttrValue(type=node.attr("key_dtype")),
            "Tvalues": AttrValue(type=node.attr("value_dtype")),
        }
        handle = self._sanitized.protos[node].name
        self.executable.tables[node.name] = self._add("LookupTableExportV2", node, [handle], attrs)

    def _add_assign(
        self,
        op: str,
        owner: Node,
        target: str,
        typed: dict[str, AttrValue],
        variable: str,
        value: Array,
    ) -> None:
        fed = self._add("Placeholder", owner, [], {"dtype": AttrValue(type=owner.attr("dtype"))})
        name = self._add(op, owner, [target, fed], typed | {"validate_shape": AttrValue(b=False)})
        self.executable.assigns.append(Assign(variable, name, (fed, 0), value))

    def _add(self, op: str, owner: Node, inputs: list[str], attrs: dict[str, AttrValue]) -> str:
        name = self._sanitized.spare_name(owner)
        self.executable.graph_def.node.add(name=name, op=op, input=inputs, attr=attrs)
        return name


def _rank_only(shape: Shape | None) -> Shape | None:
    """Some ops refuse an input of unknown rank."""
    return shape and (None,) * len(shape)
