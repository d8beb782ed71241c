"""From a graph to a program."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from tensorflow.core.framework.types_pb2 import DT_STRING

from graphwright_rewriters.analysis.effects import EffectAnalysis
from graphwright_rewriters.corert import attributes, program
from graphwright_rewriters.corert.chains import Chains
from graphwright_rewriters.corert.program import CHAIN, TENSOR, Operation, SymbolRefAttr, Value
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.calls import calls_of
from graphwright_rewriters.graph.check import output_count
from graphwright_rewriters.graph.devices import Device
from graphwright_rewriters.graph.traits import IF_OPS, WHILE_OPS
from graphwright_rewriters.graph.values import tensor_proto

Placement = Callable[[Node], Device]
"""Gives a node's device, with its type known."""


def handler_name(device: Device) -> str:
    return f"{task_name(device)}/device:{device.type}:{device.number or 0}"


def task_name(device: Device) -> str:
    """Empty for the task that runs the program."""
    if device.job in (None, "localhost") and not device.task and not device.replica:
        return ""
    return f"/job:{device.job or 'localhost'}/replica:{device.replica or 0}/task:{device.task or 0}"


class FunctionLowering:
    """Lowers some nodes of one scope, given in topological order, to one function."""

    def __init__(
        self,
        name: str,
        nodes: list[Node],
        arguments: Sequence[Tensor],
        effects: EffectAnalysis,
        place: Placement,
    ) -> None:
        self.chains = Chains(nodes, effects)
        self._nodes = nodes
        self._numbers = itertools.count()
        self._start = self._value(CHAIN)
        self._tensors = {tensor: self._value(TENSOR) for tensor in arguments}
        self._arguments = set(arguments)
        self._function = program.FuncOp(name.encode(), [self._start, *self._tensors.values()])
        self._chain_of: dict[Node, Value] = {}
        self._merges: dict[tuple[Value, ...], Value] = {}
        self._devices = {node: place(node) for node in nodes if _needs_handler(node)}
        self._handlers: dict[str, Value] = {}
        self._tasks: dict[str, Value] = {}

    def lower(self, results: Sequence[Tensor]) -> program.FuncOp:
        self._open_devices()
        for node in self._nodes:
            if node.op == "Const":
                self._bind(node, [self._constant(node)])
            elif node.op != "NoOp":
                self._lower_node(node)
        values = [self._tensors[tensor] for tensor in results]
        self._emit("tfrt.return", [self._merged(self.chains.last()), *values], [])
        return self._function

    def _open_devices(self) -> None:
        for name in dict.fromkeys(map(handler_name, self._devices.values())):
            attrs = {"op_handler_name": name.encode()}
            [self._handlers[name]] = self._emit(
                "corert.get_op_handler", [self._start], [program.HANDLER], attrs
            )
        if tasks := [
            name for name in dict.fromkeys(map(task_name, self._devices.values())) if name
        ]:
            context = self._emit("tfrt_dist.get_distributed_context", [], [program.CONTEXT])
            [self._manager] = self._emit(
                "tfrt_dist.test_create_remote_chain_manager", context, [program.MANAGER]
            )
            for name in tasks:
                attrs = {"task_name": name.encode()}
                [self._tasks[name]] = self._emit(
                    "tfrt_dist.get_task_handle", context, [program.TASK], attrs
                )

    def _lower_node(self, node: Node) -> None:
        operands = [self._tensors[tensor] for tensor in node.inputs]
        types = [TENSOR] * len(_ports(node))
        chain = self._merged(self.chains.waits.get(node, []))
        if node not in self._devices:
            name, attrs = _control_flow(node)
            operands.insert(node.op in IF_OPS, chain)
            results = self._emit(name, operands, [CHAIN, *types], attrs, node)
        else:
            plain, functions = attributes.convert_attrs(node)
            attrs = {
                "op_name": f"tf.{node.op}".encode(),
                "op_attrs": plain,
                "op_func_attrs": functions,
            }
            results = self._execute(node, chain, operands, types, attrs)
        self._chain_of[node] = results[0]
        self._bind(node, results[1:])

    def _execute(
        self,
        node: Node,
        chain: Value,
        operands: list[Value],
        types: list[str],
        attrs: dict[str, Any],
    ) -> list[Value]:
        """Emit one kernel's op. Returns the chain after it, and then its results."""
        device = self._devices[node]
        handler, task = self._handlers[handler_name(device)], self._tasks.get(task_name(device))
        if node not in self.chains.waits:
            return [
                chain,
                *self._emit("corert.executeop", [handler, *operands], types, attrs, node),
            ]
        if task is None:
            return self._emit(
                "corert.executeop.seq", [handler, chain, *operands], [CHAIN, *types], attrs, node
            )
        route = [chain, self._manager, task]
        [before] = self._emit("tfrt_dist.get_chain_for_task_handle", route, [program.REMOTE_CHAIN])
        after, *results = self._emit(
            "corert.executeop.seq",
            [handler, before, *operands],
            [program.REMOTE_CHAIN, *types],
            attrs,
            node,
        )
        return [
            *self._emit("tfrt_dist.set_chain_for_task_handle", [*route, after], [CHAIN]),
            *results,
        ]

    def _constant(self, node: Node) -> Value:
        proto = tensor_proto(node)
        assert proto
        if proto.dtype == DT_STRING:
            strings = attributes.decode(proto)
            attrs = {"shape": list(strings.shape), "value": list(strings.flat)}
            return self._emit("corert.const_string_tensor", [], [TENSOR], attrs, node)[0]
        dense = attributes.convert_dense(proto)
        [value] = self._emit("corert.const_dense_tensor", [], [TENSOR], {"value": dense}, node)
        if node not in self._devices:
            return value
        # MLIR has no dense tensor of a dialect's own type, so the integers are given theirs here.
        types = [[b"T", dense.type], [b"type", attributes.convert_type(proto.dtype)]]
        cast = {"op_name": b"tf.Bitcast", "op_attrs": types, "op_func_attrs": []}
        handler = self._handlers[handler_name(self._devices[node])]
        return self._emit("corert.executeop", [handler, value], [TENSOR], cast, node)[0]

    def _bind(self, node: Node, values: list[Value]) -> None:
        for port, value in zip(_ports(node), values, strict=True):
            if Tensor(node, port) not in self._arguments:
                self._tensors[Tensor(node, port)] = value

    def _merged(self, sources: list[Node]) -> Value:
        chains = tuple(self._chain_of[source] for source in sources)
        if len(chains) < 2:
            return chains[0] if chains else self._start
        if chains not in self._merges:
            [self._merges[chains]] = self._emit("tfrt.merge.chains", list(chains), [CHAIN])
        return self._merges[chains]

    def _emit(
        self,
        name: str,
        operands: list[Value],
        types: list[str],
        attrs: dict[str, Any] | None = None,
        node: Node | None = None,
    ) -> list[Value]:
        results = [self._value(kind) for kind in types]
        self._function.ops.append(
            Operation(name, operands, results, attrs or {}, node.label if node else "")
        )
        return results

    def _value(self, kind: str) -> Value:
        return Value(next(self._numbers), kind)


def _needs_handler(node: Node) -> bool:
    if node.op == "Const":
        return (
            attributes.DTYPES[attributes.convert_type(node.attr("value").dtype)]
            in attributes.STORAGE
        )
    return node.op != "NoOp" and (node.op.endswith("Case") or not calls_of(node))


def _ports(node: Node) -> range:
    """An unknown op has as many outputs as the graph shows."""
    count = output_count(node)
    if count is None:
        read = [use.tensor for use in node.uses] + node.scope.graph.outputs
        count = 1 + max((port for source, port in read if source is node), default=-1)
    return range(count)


def _control_flow(node: Node) -> tuple[str, dict[str, Any]]:
    call = calls_of(node)
    symbols = [
        SymbolRefAttr(function.name.encode()) for function in (call.functions if call else ())
    ]
    if node.op in IF_OPS:
        return "corert.cond", dict(zip(("a_true_fn", "b_false_fn"), symbols, strict=True))
    if node.op in WHILE_OPS:
        return "corert.while", dict(zip(("a_cond_fn", "b_body_fn"), symbols, strict=True))
    return "tfrt.call", {"callee": symbols[0]}
