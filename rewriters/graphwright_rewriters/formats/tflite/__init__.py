"""TFLite files: `model` reads one, and `converter` writes one."""

from graphwright_rewriters.formats.tflite.converter import LiteConverter
from graphwright_rewriters.formats.tflite.model import LiteModel

__all__ = ["LiteConverter", "LiteModel"]
