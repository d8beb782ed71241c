"""Telling which kind of model some files hold."""

from __future__ import annotations

import functools
import importlib
import pkgutil

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import Choice, ErrorReason
from graphwright_rewriters import formats
from graphwright_rewriters.formats.files import folder
from graphwright_rewriters.formats.files.encoding import Source
from graphwright_rewriters.formats.files.folder import Files
from graphwright_rewriters.formats.files.foreign import refuse_foreign
from graphwright_rewriters.formats.graph_def import parse_graph_def
from graphwright_rewriters.formats.meta_graph import with_checkpoint
from graphwright_rewriters.formats.model import Model


def load(files: Files, choice: Choice | None = None) -> Model:
    """Read a model. The kind of a single file is told from its content, never from its name."""
    if not files:
        raise InvalidInputError(ErrorReason.EMPTY_MODEL, "The model has no files.")
    choice = choice or Choice()
    main = next(iter(files)) if len(files) == 1 else folder.main_file(files)
    source = Source.open(main, files[main])
    others = {name: content for name, content in files.items() if name != main}
    if main not in folder.MAIN_FILES and folder.has_given_checkpoint(others):
        return with_checkpoint(_read(source, {}, choice), others)
    return _read(source, others, choice)


def _read(source: Source, others: Files, choice: Choice) -> Model:
    refuse_foreign(source)
    for kind in _all_kinds():
        if model := kind.read(source, others, choice):
            return model
    if others:
        raise source.malformed(
            "not a valid SavedModel or MetaGraph. It is cut short, damaged, or another kind of "
            "file. Export or copy the model again."
        )
    # What no kind claims is a text GraphDef, or is refused as a GraphDef would be.
    return parse_graph_def(source)


@functools.cache
def _all_kinds() -> list[type[Model]]:
    found = {
        value: None
        for module in pkgutil.iter_modules(formats.__path__, f"{formats.__name__}.")
        for value in vars(importlib.import_module(module.name)).values()
        if isinstance(value, type) and issubclass(value, Model) and "precedence" in vars(value)
    }
    return sorted(found, key=lambda kind: kind.precedence)
