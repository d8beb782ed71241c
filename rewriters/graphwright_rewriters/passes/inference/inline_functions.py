from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tensorflow.python.framework import op_def_registry

from graphwright_rewriters.analysis.frames import after_control_flow
from graphwright_rewriters.analysis.regions import region_name
from graphwright_rewriters.graph import Function, Graph, Node, Scope
from graphwright_rewriters.graph.calls import callees_first, calls_of, is_call
from graphwright_rewriters.graph.marks import has_flag, is_compiled
from graphwright_rewriters.graph.traits import CALL_OPS, IN_PLACE_OPS, Effect, effect_of
from graphwright_rewriters.passes.inference._call_paths import CallPaths
from graphwright_rewriters.passes.inference._inline import InlinableBody
from graphwright_rewriters.rewriting import GraphPass, Rewriter, Skip, option
from graphwright_rewriters.targets import Feature

_CONVERTERS_MARKS = ("api_implements", "_implements")
_GROWTH_FACTOR = 4
_GROWTH_ALLOWANCE = 64 << 20
# A node costs far more to hold and to run than its few stored bytes.
_NODE_BYTES = 256


@dataclass(frozen=True)
class InlineFunctions(GraphPass):
    """Replace calls with the bodies of their functions, so that other passes see through them.

    It inlines `PartitionedCall`, `StatefulPartitionedCall` and direct calls at any depth, also in
    the bodies of `If` and `While`. A copied node is named `<call>/<node>`, and takes the call's
    device if it has none. The call stays as an `Identity`, `IdentityN` or `NoOp` that waits for
    the function's effects. Follow the pass with `remove_identities` and `prune`.

    It leaves calls that are recursive, marked `_noinline`, compiled by XLA or replicated, and
    those whose functions leave their types open or read the outputs of unknown ops. A function
    that is called more than once stays if its weights would have to be copied into several branches
    or loops. If it draws from a seed, it stays with its callers and its calls, since each copy
    would start the stream again. Other copies share their weights, and may add up to four times the
    size of the library, plus 64 MiB. A function's custom gradient does not carry over to its
    copies. Keras compiles each grouped convolution by itself, and those are inlined, so that scales
    can be folded into them.

    By default it also leaves a function that is marked `api_implements` or `_implements`, as the
    LSTM of Keras 2 is. Converters replace such a call with a kernel of their own. Otherwise a
    SavedModel is taken to be for TensorFlow, whose loader pays for each node. A function with
    several calls then stays if its copies would outnumber the nodes that freezing removes.
    """

    name = "inline_functions"
    skips = Skip.DIFFERENTIATED

    for_converters: bool = option(True, "Leave the calls that a converter knows by their marks.")

    def applies_to(self, graph: Graph) -> bool:
        return graph.has_op(*CALL_OPS, *graph.functions)

    def apply(self, rewriter: Rewriter) -> None:
        graph = rewriter.graph
        inliner, editable = _Inliner(rewriter, self.for_converters), set(rewriter.scopes)
        # Callers go first, so that no work is spent on functions that end up unused.
        pending = [graph.main] if len(graph.main) else graph.scopes()
        seen = {scope.name for scope in pending}
        for scope in pending:
            if scope not in editable:
                continue
            seen |= inliner.inline_all(scope)
            for name in graph.callees(scope):
                if name not in seen:
                    seen.add(name)
                    pending.append(graph.functions[name])


class _Size(NamedTuple):
    nodes: int
    bytes: int


class _Inliner:
    def __init__(self, rewriter: Rewriter, for_converters: bool) -> None:
        self._kept_marks = _CONVERTERS_MARKS if for_converters else ()
        self._rewriter, graph = rewriter, rewriter.graph
        self._added = graph.added_bytes
        is_loaded = graph.gets_checkpoint and graph.context.target.has(Feature.TENSORFLOW)
        self._paths = CallPaths(graph, limits_nodes=is_loaded and not for_converters)
        self._refusals: dict[Function, str | None] = {}
        self._bodies: dict[Scope, tuple[InlinableBody, str | None]] = {}
        self._pure: set[str] = set()
        self._sizes: dict[str, _Size] = {}
        """The size of each function with its calls inlined. Recursion has none."""
        self._budget = _GROWTH_ALLOWANCE
        for function in callees_first(graph):
            stored = graph.weights.byte_size(function.proto)
            size = _Size(len(function), stored + _NODE_BYTES * len(function))
            self._budget += _GROWTH_FACTOR * size.bytes
            if all(name in self._sizes for name in graph.callees(function)):
                parts = [size, *map(self._growth, filter(is_call, function))]
                self._sizes[function.name] = _Size(*map(sum, zip(*parts, strict=True)))
                if not any(map(self._has_effect, function)):
                    self._pure.add(function.name)

    def inline_all(self, scope: Scope) -> set[str]:
        """Inline the calls in a scope. Returns the functions that were too large."""
        oversized, facts = set(), self._rewriter.facts
        nested = after_control_flow(scope)
        for call in list(scope.with_op(*CALL_OPS, *scope.graph.functions)):
            growth = self._growth(call).bytes
            if growth > self._budget - self._added[InlineFunctions.name]:
                self._rewriter.declined(call, "the graph would grow too much")
                oversized.update(call.called_functions())
            elif self._inline(call, must_wait=call in nested or facts.reads_reference(call)):
                self._added[InlineFunctions.name] += growth
        self._bodies.pop(scope, None)
        return oversized

    def _inline(self, outermost: Node, *, must_wait: bool) -> bool:
        """Inline a call and the calls that this brings in. Returns whether anything changed."""
        pending = [(outermost, must_wait)]
        for call, is_nested in pending:
            body = self._body_for(call)
            if isinstance(body, str):
                self._rewriter.declined(call, body)
                continue
            copies = body.inline(call, self._rewriter, must_wait=is_nested)
            pending += [(node, is_nested or body.has_switches) for node in copies if is_call(node)]
            self._rewriter.changed("calls inlined")
        return not is_call(outermost)

    def _body_for(self, call: Node) -> InlinableBody | str:
        """What to replace a call with, or the reason not to."""
        function = _callee(call)
        if function is None:
            return "its function is not in the library"
        if function.is_template:
            return "its function leaves types or edges for the caller to fill in"
        if not _fits(call, function):
            return "it does not match its function's signature"
        if function.name not in self._sizes:
            return "it leads to recursion"
        if self._paths.repeats_stream(call.scope):
            return "its caller draws from a seed, and is called more than once"
        if any(mark in function.proto.attr for mark in self._kept_marks):
            return "a converter looks for its function's mark"
        is_exempt = _only_convolves(function) and not region_name(call)
        if not is_exempt and (refusal := _marked(call, function)):
            return refusal
        if function not in self._refusals:
            self._refusals[function] = self._paths.refusal(function)
        if refusal := self._refusals[function]:
            return refusal
        if function not in self._bodies:
            body = InlinableBody(function, self._has_effect)
            self._bodies[function] = body, body.refusal()
        body, problem = self._bodies[function]
        return problem or body

    def _growth(self, call: Node) -> _Size:
        function = _callee(call)
        size = self._sizes.get(function.name if function else "", _Size(0, 0))
        # Each copy's name starts with the call's.
        return _Size(size.nodes, size.bytes + size.nodes * len(call.name))

    def _has_effect(self, node: Node) -> bool:
        """Whether it matters if or when the node runs. A random draw matters only by its value."""
        if call := calls_of(node):
            return any(function.name not in self._pure for function in call.functions)
        if node.op in ("_Arg", "_Retval", "VarHandleOp"):
            return False
        kind = effect_of(node.op)
        if kind == Effect.PURE:
            return node.op in IN_PLACE_OPS

        if kind == Effect.CONTROL_FLOW:
            return any(name not in self._pure for name in node.called_functions())
        return kind != Effect.RANDOM


def _callee(node: Node) -> Function | None:
    call = calls_of(node)
    return call.functions[0] if call else None


def _fits(call: Node, function: Function) -> bool:
    signature = function.proto.signature
    return (
        call.is_well_formed
        and op_def_registry.get(function.name) is None
        and call.input_dtypes == [arg.type for arg in signature.input_arg]
        and call.output_dtypes == [arg.type for arg in signature.output_arg]
        and not any(arg.is_ref for arg in (*signature.input_arg, *signature.output_arg))
    )


def _marked(call: Node, function: Function) -> str | None:
    if has_flag(call.proto, "_noinline") or has_flag(function.proto, "_noinline"):
        return "it is marked _noinline"
    if is_compiled(call.proto) or is_compiled(function.proto):
        return "it is compiled by XLA or replicated as one unit"
    return None


def _only_convolves(function: Function) -> bool:
    work = [node for node in function if node.op not in ("_Arg", "_Retval", "Identity", "Const")]
    is_compiled_alone = has_flag(function.proto, "_XlaMustCompile") and len(work) == 1
    return is_compiled_alone and work[0].op == "Conv2D" and work[0].attr("data_format") == b"NHWC"
