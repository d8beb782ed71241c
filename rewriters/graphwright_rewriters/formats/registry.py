"""Finding the format that some files hold, and the converter for an output. None registers."""

from __future__ import annotations

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Form
from graphwright_rewriters import formats
from graphwright_rewriters.formats.files import folder
from graphwright_rewriters.formats.files.encoding import Source
from graphwright_rewriters.formats.files.folder import Files
from graphwright_rewriters.formats.files.foreign import refuse_foreign
from graphwright_rewriters.formats.graph_def import parse_graph_def
from graphwright_rewriters.formats.meta_graph import with_checkpoint
from graphwright_rewriters.formats.model import Converter, Model
from graphwright_rewriters.options import DEFAULT_OPTIONS, Options
from graphwright_rewriters.support.discovery import subclasses_in


def load(files: Files, options: Options = DEFAULT_OPTIONS) -> Model:
    """Read a model. The format of a single file is told from its content, never from its name."""
    if not files:
        raise InvalidInputError(ErrorReason.EMPTY_MODEL, "The model has no files.")
    main = next(iter(files)) if len(files) == 1 else folder.main_file(files)
    source = Source.open(main, files[main])
    others = {name: content for name, content in files.items() if name != main}
    if main not in folder.MAIN_FILES and folder.has_given_checkpoint(others):
        return with_checkpoint(_read(source, {}, options), others)
    return _read(source, others, options)


def converter_for(form: Form.ValueType) -> Converter | None:
    return next(
        (
            kind()
            for kind in subclasses_in(formats.__name__, Converter, "form")
            if kind.form == form
        ),
        None,
    )


def _read(source: Source, others: Files, options: Options) -> Model:
    refuse_foreign(source)
    for kind in sorted(
        subclasses_in(formats.__name__, Model, "precedence"), key=lambda kind: kind.precedence
    ):
        model: Model | None = kind.read(source, others, options)
        if model:
            return model
    if others:
        raise source.malformed(
            "not a valid SavedModel or MetaGraph. It is cut short, damaged, or another kind of "
            "file. Export or copy the model again."
        )
    # What no format claims is a text GraphDef, or is refused as a GraphDef would be.
    return parse_graph_def(source)
