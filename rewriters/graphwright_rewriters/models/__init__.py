"""From files to a model and back. Nothing else looks inside a file.

`protocol` says what every kind of model can do, and `kinds/` has one file for each.
"""

from graphwright_rewriters.models.files.folder import Files, size_of
from graphwright_rewriters.models.loading import load
from graphwright_rewriters.models.protocol import Family, Model, Result

__all__ = ["Family", "Files", "Model", "Result", "load", "size_of"]
