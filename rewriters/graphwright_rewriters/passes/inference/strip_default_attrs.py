from __future__ import annotations

from graphwright_rewriters.rewriting import GraphPass, Rewriter


class StripDefaultAttrs(GraphPass):
    """Remove attributes that have their default values, so that older runtimes load the graph.

    A runtime refuses a node with an attribute that was added to its op later, even if the value
    asks for the old behaviour. TensorFlow fills the defaults in again on loading. Other readers
    of graphs may not, so the presets do the opposite. Unknown ops are left as they are.
    """

    name = "strip_default_attrs"

    def apply(self, rewriter: Rewriter) -> None:
        graph = rewriter.graph
        for scope in graph.scopes():
            for node in scope:
                stored, op_def = node.proto.attr, node.op_def
                for attr in op_def.attr if op_def else ():
                    if (
                        attr.HasField("default_value")
                        and attr.name in stored
                        # As messages, 0.0 and -0.0 would be equal.
                        and stored[attr.name].SerializeToString()
                        == attr.default_value.SerializeToString()
                    ):
                        del node.edit_attrs()[attr.name]
                        rewriter.changed("attributes removed")
