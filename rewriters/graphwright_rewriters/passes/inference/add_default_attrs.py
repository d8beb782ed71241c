from __future__ import annotations

import functools
from dataclasses import dataclass

from tensorflow.core.framework.attr_value_pb2 import AttrValue

from graphwright_rewriters.analysis.host_needs import needs_of_op
from graphwright_rewriters.graph.ops import find_op
from graphwright_rewriters.graph.traits import effect_of
from graphwright_rewriters.rewriting import GraphPass, Rewriter, option

# TensorFlow 2.13 does not know these attributes, of any op or of one.
_RECENT = frozenset(
    {
        *("grad_a", "grad_b", "grad_x", "grad_y", "bad_indices_policy", "sparse_gradient"),
        *("debug_name", "TensorListGetItem.Tshape", "ConcatOffset.shape_type"),
    }
)


@dataclass(frozen=True)
class AddDefaultAttrs(GraphPass):
    """Spell out the attributes that have their default values, for readers other than TensorFlow.

    OpenCV, for one, takes a `LeakyRelu` without `alpha` to have another slope. The pass leaves out
    attributes that TensorFlow 2.13 lacks, and those of unknown ops and of oneDNN's. It
    does nothing to a frozen SavedModel, which only TensorFlow loads.
    """

    name = "add_default_attrs"

    all: bool = option(False, "Leave out none that this TensorFlow knows, in any model.")

    def apply(self, rewriter: Rewriter) -> None:
        graph = rewriter.graph
        for scope in () if graph.gets_checkpoint and not self.all else graph.scopes():
            ops = [op for op in scope.ops() if op not in graph.functions and self._added(op)]
            for node in scope.with_op(*ops):
                for name, value in self._added(node.op).items():
                    if name not in node.proto.attr:
                        node.edit_attrs()[name].CopyFrom(value)
                        rewriter.changed("attributes added")

    def _added(self, op: str) -> dict[str, AttrValue]:
        return _defaults(op, is_portable=not self.all)


@functools.lru_cache(maxsize=4096)
def _defaults(name: str, *, is_portable: bool) -> dict[str, AttrValue]:
    is_known = effect_of(name) and not needs_of_op(name)
    op = find_op(name) if is_known or not is_portable else None
    left_out = _RECENT if is_portable else frozenset[str]()
    return {
        attr.name: attr.default_value
        for attr in (op.definition.attr if op else ())
        if attr.HasField("default_value")
        and left_out.isdisjoint((attr.name, f"{name}.{attr.name}"))
    }
