"""From files to a model and back. Nothing else looks inside a file.

`model` says what every format can do. Each has a file or a folder here, and is found by `reader`.
"""

from graphwright_rewriters.formats.files.folder import Files, size_of
from graphwright_rewriters.formats.model import IRKind, Model, Result
from graphwright_rewriters.formats.reader import load

__all__ = ["Files", "IRKind", "Model", "Result", "load", "size_of"]
