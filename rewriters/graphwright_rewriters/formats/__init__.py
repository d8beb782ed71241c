"""From files to a model and back. Nothing else looks inside a file.

`model` says what every format can do. Each has a file or a folder here, and is found by `registry`.
"""

from graphwright_rewriters.formats.files.folder import Files, size_of
from graphwright_rewriters.formats.model import Artifact, Converter, IRKind, Model
from graphwright_rewriters.formats.registry import converter_for, load

__all__ = ["Artifact", "Converter", "Files", "IRKind", "Model", "converter_for", "load", "size_of"]
