"""Static shapes: by rules of our own for common ops, and by TensorFlow's inference for the rest."""

from graphwright_rewriters.analysis.shapes.inference import Shapes

__all__ = ["Shapes"]
