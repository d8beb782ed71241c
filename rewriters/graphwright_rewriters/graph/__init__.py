"""An editable GraphDef: TensorFlow's own messages, with an index of edges on top."""

from graphwright_rewriters.graph.ir import Function, Graph, Node, Scope, Tensor, Use

__all__ = ["Function", "Graph", "Node", "Scope", "Tensor", "Use"]
