"""An editable GraphDef: TensorFlow's own messages, with an index of edges on top."""

from graphwright_rewriters.graph.function import Function
from graphwright_rewriters.graph.graph import Graph
from graphwright_rewriters.graph.node import Node, Tensor, Use
from graphwright_rewriters.graph.scope import Scope

__all__ = ["Function", "Graph", "Node", "Scope", "Tensor", "Use"]
