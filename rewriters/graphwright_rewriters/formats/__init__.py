"""From files to a model and back. Nothing else looks inside a file."""

from __future__ import annotations

from collections.abc import Mapping

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import Choice, ErrorReason
from graphwright_rewriters.formats import graphdef, hlo, metagraph
from graphwright_rewriters.formats.encoding import Source
from graphwright_rewriters.formats.foreign import refuse_foreign
from graphwright_rewriters.formats.graphdef import GraphModel
from graphwright_rewriters.formats.hlo import HloModel
from graphwright_rewriters.support.buffers import Content

__all__ = ["Files", "GraphModel", "HloModel", "Model", "load"]

Model = GraphModel | HloModel

Files = Mapping[str, Content]
"""A model's files, by name."""


def load(given: Files, choice: Choice | None = None) -> Model:
    """Read a model. The format of a single file is told from its content, never from its name."""
    files = {name: bytes(content) for name, content in given.items()}
    if not files:
        raise InvalidInputError(ErrorReason.EMPTY_MODEL, "The model has no files.")
    choice = choice or Choice()
    main = next(iter(files)) if len(files) == 1 else metagraph.main_file(files)
    others = {name: content for name, content in files.items() if name != main}
    folder = metagraph.CHECKPOINT_FOLDER
    if main in metagraph.MAIN_FILES or not any(name.startswith(folder) for name in others):
        return _load(Source.open(main, files[main]), others, choice)
    model = _load(Source.open(main, files[main]), {}, choice)
    if isinstance(model, HloModel) or getattr(model, "saved_model", None) is not None:
        raise InvalidInputError(
            ErrorReason.INVALID_OPTION,
            f"{main} ({model.description}) takes no checkpoint. Leave out --checkpoint.",
        )
    return metagraph.with_checkpoint(model, others)


def _load(source: Source, others: Mapping[str, bytes], choice: Choice) -> Model:
    refuse_foreign(source)
    if (source.is_text or others) and (model := metagraph.load(source, others, choice)):
        return model
    if source.is_text:
        return hlo.load_text(source) or graphdef.load(source)
    try:
        return graphdef.load(source)
    except InvalidInputError:
        if other := hlo.load_binary(source) or metagraph.load(source, others, choice):
            return other
        raise
