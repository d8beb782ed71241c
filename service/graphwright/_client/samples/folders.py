"""A folder of files that are each one value for a string input, such as encoded images."""

from __future__ import annotations

from graphwright._files.disk import display_name, entries_under, read_file, size_of
from graphwright._files.urls import Place, name_in
from graphwright_protos.v1.rewriter_pb2 import Strings
from graphwright_rewriters.support.sample_messages import (
    SampleError,
    evenly_spread,
)

_MAX_FILES = 200
_MAX_BYTES = 128 << 20
# The first kind that a folder has is taken, since texts lie beside images as labels or licences.
_KINDS = ((".jpg", ".jpeg", ".jfif", ".png", ".gif", ".bmp", ".webp"), (".wav",), (".txt",))
_HIDDEN = (".", "__MACOSX", "@eaDir")


def files_in(folder: Place) -> Strings:
    """In the order of their names. Of too many, an even spread, so that every class has a share."""
    paths = {name_in(path, folder): path for path in entries_under(folder)}
    visible = sorted(n for n in paths if not any(p.startswith(_HIDDEN) for p in n.split("/")))
    kinds = ([name for name in visible if name.lower().endswith(kind)] for kind in _KINDS)
    if not (names := next(filter(None, kinds), None)):
        raise SampleError(
            "is a folder with no JPEG, PNG, GIF, BMP or WebP image, and no .wav or .txt file. "
            "Give files of other kinds one by one."
        )
    names = evenly_spread(names, _MAX_FILES)
    sizes = {name: size_of(paths[name]) for name in names}
    if empty := [name for name in names if not sizes[name]]:
        raise SampleError(f"has the empty file {display_name(empty[0])}. Remove it.")
    names = evenly_spread(names, max(len(names) * _MAX_BYTES // sum(sizes.values()), 1))
    values = [read_file(paths[name]) for name in names]
    return Strings(values=values, file_names=map(display_name, names))
