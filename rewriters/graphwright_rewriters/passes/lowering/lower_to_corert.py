from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from graphwright_rewriters.analysis.effects import EffectAnalysis
from graphwright_rewriters.analysis.tables import table_initializers
from graphwright_rewriters.corert.attributes import fill_derived
from graphwright_rewriters.corert.lowering import FunctionLowering, task_name
from graphwright_rewriters.corert.obstacles import refuse_obstacles
from graphwright_rewriters.corert.program import Program
from graphwright_rewriters.graph import Function, Graph, Node, Scope, Tensor
from graphwright_rewriters.graph.check import output_count
from graphwright_rewriters.graph.devices import Device, parse_device
from graphwright_rewriters.graph.interface import needed_nodes
from graphwright_rewriters.graph.walk import topological_order
from graphwright_rewriters.rewriting import GraphPass, Rewriter, option


@dataclass(frozen=True)
class LowerToCorert(GraphPass):
    """Turn the graph into a TFRT CoreRT program, as MLIR text. It ends a pipeline.

    In the program the order of effects is explicit, and everything else is free to run at once. It
    holds what the outputs need, and every input becomes an argument. Reference types and
    Switch/Merge control flow are refused. See [CoreRT](corert.md) for the program's form.

    This follows TensorFlow's `CoreRTConverter`, but keeps function names whole and has handlers for
    each function. No wheel ships TFRT, so TFRT itself has not run these programs: MLIR parses them,
    and a reference executor runs them on TensorFlow's kernels.
    """

    name = "lower_to_corert"
    ends_pipeline = True

    default_device: str = option("/device:CPU:0", "The device of a node that names no device type.")

    def __post_init__(self) -> None:
        device = parse_device(self.default_device)
        if device is None or device.type is None:
            raise ValueError("default_device must be a device name such as /device:CPU:0")

    def apply(self, rewriter: Rewriter) -> None:
        graph = rewriter.graph
        nodes = _nodes_to_lower(graph)
        refuse_obstacles(nodes.items())
        effects = EffectAnalysis(graph)
        results = [tensor for tensor in graph.outputs if output_count(tensor.node) != 0]
        entry = "main"
        while entry in graph.functions:
            entry += "_"
        functions, tasks, chained, total, longest = [], set(), 0, 0, 0

        def place(node: Node) -> Device:
            device = self._device(node, rewriter)
            tasks.add(task_name(device))
            return device

        for scope, members in nodes.items():
            arguments = (
                list(map(Tensor, scope.arguments)) if isinstance(scope, Function) else graph.inputs
            )
            lowering = FunctionLowering(scope.name or entry, members, arguments, effects, place)
            functions.append(
                lowering.lower(scope.results.inputs if isinstance(scope, Function) else results)
            )
            chains = lowering.chains
            chained += len(chains.waits)
            total, longest = total + chains.effect_count, max(longest, chains.longest)
        names = ([tensor.name for tensor in tensors] for tensors in (graph.inputs, results))
        rewriter.log.product = Program(functions, *names)
        ops = Counter(op.name for function in functions for op in function.ops)
        rewriter.log.measured("ops", ops.total())
        rewriter.log.measured("handlers", ops["corert.get_op_handler"])
        rewriter.log.measured("chains", chained)
        rewriter.log.measured("merges", ops["tfrt.merge.chains"])
        rewriter.log.measured("remote tasks", len(tasks - {""}))
        rewriter.log.measured("effects", total)
        rewriter.log.measured("effects in the longest chain", longest)

    def _device(self, node: Node, rewriter: Rewriter) -> Device:
        device = parse_device(node.device)
        if device is None or device.type is None:
            if node.device:
                rewriter.declined(
                    node, "its device has no type or does not parse, so it gets the default"
                )
            device = parse_device(self.default_device)
        assert device
        return device


def _nodes_to_lower(graph: Graph) -> dict[Scope, list[Node]]:
    """For the top level and each function in use, the nodes that become ops, in order."""
    fed = set(graph.inputs)
    needed = needed_nodes((tensor.node for tensor in graph.outputs if tensor not in fed), fed)
    # Tables are filled before they are read.
    setup = needed_nodes(table_initializers(graph, needed), fed)
    order = sorted(topological_order(graph.main), key=lambda node: node not in setup)
    is_argument = {
        node
        for node, _ in fed
        if output_count(node) == 1 and node.op.startswith(("Placeholder", "_Arg"))
    }
    top = [node for node in order if (node in needed or node in setup) and node not in is_argument]
    nodes: dict[Scope, list[Node]] = {graph.main: top}
    for function in graph.reachable_functions(top).values():
        synthetic = {*function.arguments, function.results}
        nodes[function] = [node for node in topological_order(function) if node not in synthetic]
    for members in nodes.values():
        for node in members:
            fill_derived(node)
    return nodes
