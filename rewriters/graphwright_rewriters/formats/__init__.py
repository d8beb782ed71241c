"""From files to a model and back. Nothing else looks inside a file."""

from __future__ import annotations

from collections.abc import Mapping

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.formats import graphdef, hlo
from graphwright_rewriters.formats.encoding import Source
from graphwright_rewriters.formats.foreign import refuse_foreign
from graphwright_rewriters.formats.graphdef import GraphModel
from graphwright_rewriters.formats.hlo import HloModel

__all__ = ["Files", "GraphModel", "HloModel", "Model", "load"]

Model = GraphModel | HloModel

Files = Mapping[str, bytes]
"""A model's files, by name."""


def load(files: Files) -> Model:
    """Read a model. Its format is told from its content, never from its name."""
    if not files:
        raise InvalidInputError(ErrorReason.EMPTY_MODEL, "The model has no files.")
    if len(files) > 1:
        raise InvalidInputError(
            ErrorReason.UNSUPPORTED_FORMAT,
            f"The model has {len(files)} files, but a GraphDef is one file. Send that file alone.",
        )
    [(name, content)] = files.items()
    source = Source.open(name, content)
    refuse_foreign(source)
    if source.is_text:
        return hlo.load_text(source) or graphdef.load(source)
    try:
        return graphdef.load(source)
    except InvalidInputError:
        if module := hlo.load_binary(source):
            return module
        raise
