from __future__ import annotations

from dataclasses import dataclass

from tensorflow.core.framework.types_pb2 import DT_VARIANT

from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.attrs import is_handle
from graphwright_rewriters.graph.calls import runs_in_parts
from graphwright_rewriters.graph.devices import host_of
from graphwright_rewriters.graph.marks import is_compiled
from graphwright_rewriters.graph.traits import FLOW_OPS, REPLICATION_OPS
from graphwright_rewriters.rewriting import Builder, Facts, GraphPass, Rewriter, Skip, option

_SUFFIX = "__print__"


@dataclass(frozen=True)
class InsertLogging(GraphPass):
    """Have nodes print their values to standard error each time that they run.

    A `Print` named `NODE__print__` goes between a node and its readers. So nothing is printed for
    an output that no node reads. It leaves handles, lists, compiled nodes, and the nodes that make
    up a Switch/Merge branch or loop, though not those inside one.
    """

    name = "insert_logging"
    skips = Skip.DIFFERENTIATED | Skip.COMPILED
    is_unproven = True

    op: tuple[str, ...] = option((), "Only the nodes with this op. By default, all.")
    prefix: tuple[str, ...] = option((), "Only the nodes whose names start so. By default, all.")
    show_op: bool = option(False, "Start each line with the op.")
    show_name: bool = option(False, "Start each line with the name.")
    message: str = option("", "Text to put before the values.")
    first_n: int = option(-1, "How many times each node prints. -1 is always.", minimum=-1)
    summarize: int = option(1024, "How many elements of a tensor are printed.", minimum=-1)

    def apply(self, rewriter: Rewriter) -> None:
        for scope in rewriter.scopes:
            for node in scope.with_op(*self.op) if self.op else scope:
                is_asked = node.name.startswith(self.prefix or "")
                if not is_asked or node.op == "_Retval" or node.name.endswith(_SUFFIX):
                    continue
                read = sorted({use.tensor.port for use in node.uses})
                if refusal := _refusal(node, read, rewriter.facts):
                    rewriter.declined(node, refusal)
                else:
                    self._log(node, read[:1] if runs_in_parts(node) else read, rewriter)

    def _log(self, node: Node, ports: list[int], rewriter: Rewriter) -> None:
        name, tensors = node.name + _SUFFIX, [Tensor(node, port) for port in ports]
        message = f";{node.op};" * self.show_op + f";{name};" * self.show_name + self.message
        printing = Builder(node).op(
            "Print",
            tensors[0],
            *tensors,
            message=message,
            first_n=self.first_n,
            summarize=self.summarize,
        )
        rewriter.reroute(tensors[0].uses, printing.named(name).on(host_of(node.device)))
        rewriter.changed("nodes logged")


def _refusal(node: Node, ports: list[int], facts: Facts) -> str | None:
    if not ports:
        return "no node reads it, so a Print after it would never run"
    if node.op in FLOW_OPS or node.op == "LoopCond":
        return "it is part of the structure of a branch or a loop"
    if is_compiled(node.proto) or node.op in REPLICATION_OPS:
        return "it belongs to a compiled or replicated cluster"
    dtypes = node.output_dtypes or ()
    if not all(0 <= port < len(dtypes) for port in ports):
        return "its dtype is not known"
    if any(dtypes[port] == DT_VARIANT or is_handle(dtypes[port]) for port in ports):
        return "it gives a handle or a list"
    value = facts.constant(Tensor(node), 1)
    if value is not None and not value.ndim and value.dtype.kind == "i" and value == -1:
        return "it is a constant -1, which TensorFlow has to see where it means an unknown shape"
    return None
