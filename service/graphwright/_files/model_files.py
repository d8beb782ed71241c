"""Gathering the files that make up a model."""

from __future__ import annotations

from collections.abc import Sequence

from graphwright._files import keras
from graphwright._files.checkpoints import checkpoint_of, checkpoint_paths, unused_checkpoint
from graphwright._files.disk import (
    display_name,
    entries_under,
    file_errors,
    is_link,
    open_files,
    open_files_under,
    refuse_broken_link,
)
from graphwright._files.drafts import is_draft
from graphwright._files.forms import holds_saved_model
from graphwright._files.ownership import COPIES, RECEIPTS, RECORD
from graphwright._files.urls import Place, name_in
from graphwright._files.vocabularies import vocabularies_beside
from graphwright._transport.wire import Files
from graphwright_protos.errors import InvalidInputError, invalid_option
from graphwright_protos.v1.report_pb2 import Report
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.support.phrases import quoted
from graphwright_rewriters.support.plugins import Plugin
from graphwright_rewriters.support.saved_files import GRAPH_FILES, LOADED_FOLDERS, is_loaded

_GIT = ".git"


def gather(
    model: Place | Files, checkpoint: Place | None = None, plugins: Sequence[Plugin] = ()
) -> Files:
    """The files to send for a model. A Keras model is exported, and goes as a SavedModel."""
    files = read_model(model, checkpoint) if isinstance(model, Place) else model
    parts = checkpoint_paths(checkpoint)
    if keras.is_keras(files) or holds_saved_model(files):
        refuse_checkpoint(checkpoint)
    if keras.is_keras(files):
        title = str(model) if isinstance(model, Place) else keras.UNNAMED
        return keras.export_file(files, title, plugins)
    return {**files, **open_files({f"checkpoint/{display_name(p.name)}": p for p in parts})}


def refuse_checkpoint(checkpoint: Place | None) -> None:
    if checkpoint:
        raise invalid_option(
            "A SavedModel or a Keras file has its own weights. Leave out `checkpoint`."
        )


def read_model(path: Place, checkpoint: Place | None = None) -> Files:
    """The files at a path: one, a folder's, or a `.meta` and, unless given one, its checkpoint."""
    root, paths = model_paths(path)
    is_graph = len(paths) == 1 or paths[0].suffix == ".meta"
    paths = paths[:1] if checkpoint and is_graph else paths
    files = open_files_under(root, paths)
    if paths[0].suffix == ".meta" or (checkpoint and is_graph):
        files |= vocabularies_beside(paths[0], next(iter(files.values())))
    return files


def model_paths(path: Place) -> tuple[Place, list[Place]]:
    """The folder that a model's file names start from, and its files."""
    with file_errors("read", path):
        refuse_broken_link(path)
        folders = (path.parent / name for name in LOADED_FOLDERS)
        if path.name in GRAPH_FILES and any(f.is_dir() or is_link(f) for f in folders):
            path = path.parent
        if path.is_dir():
            return path, _folder_paths(path)
        if not path.exists() and (meta := path.parent / f"{path.name}.meta").exists():
            path = meta
        return path.parent, [path, *checkpoint_of(path)]


def is_saved_model(folder: Place) -> bool:
    return any((folder / name).is_file() for name in GRAPH_FILES)


def is_content(name: str) -> bool:
    """Git's records would not describe a result, and nor would Graphwright's own."""
    return not any(
        part in (_GIT, COPIES, RECEIPTS) or part.endswith(RECORD) or is_draft(part)
        for part in name.split("/")
    )


def unread_beside(model: Place, checkpoint: Place | None, report: Report) -> list[str]:
    """Warnings for what lies with a model, and was not sent with it."""
    folder = model.parent if model.name in GRAPH_FILES else model
    if not is_saved_model(folder):
        return [] if checkpoint else unused_checkpoint(model, report.diff.before)
    unread = (name_in(e, folder) for e in entries_under(folder) if not e.is_file())
    names = [_GIT] * (folder / _GIT).exists() + list(map(display_name, filter(is_content, unread)))
    warning = f"Left out {quoted(names)}: Git's records, broken links and devices are not carried."
    return [warning] if names else []


def _folder_paths(folder: Place) -> list[Place]:
    for name in (*GRAPH_FILES, *keras.FOLDER_FILES):
        refuse_broken_link(folder / name)
    if is_saved_model(folder):
        entries = [e for e in entries_under(folder) if is_content(name_in(e, folder))]
        for entry in entries:
            if is_loaded(name_in(entry, folder)):
                refuse_broken_link(entry)
        return [entry for entry in entries if entry.is_file()]
    if all((folder / name).is_file() for name in keras.FOLDER_FILES):
        assets = entries_under(folder / "assets") if (folder / "assets").is_dir() else []
        return [
            *(folder / name for name in keras.FOLDER_FILES),
            *(a for a in assets if a.is_file()),
        ]
    raise InvalidInputError(
        ErrorReason.UNSUPPORTED_FORMAT,
        f"The folder {folder} has no saved_model.pb. Name the folder that has, or for a "
        "checkpoint, its .meta file, or its graph with `checkpoint`.",
    )
