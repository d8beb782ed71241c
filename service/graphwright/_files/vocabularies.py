"""The vocabulary files that a `.meta` reads, found without TensorFlow, which a client may lack."""

from __future__ import annotations

import os
import posixpath
import re
from collections import Counter
from pathlib import Path

from graphwright._files.disk import file_errors, occurs_in, read_file
from graphwright._files.urls import Place
from graphwright_rewriters.support import buffers
from graphwright_rewriters.support.buffers import Content

_TABLE_OP = re.compile(b"InitializeTableFromTextFile")
# A scalar string constant: in binary its dtype, empty shape and length, and in text its field.
_BINARY_STRING = re.compile(rb"\x08\x07\x12\x00\x42([\x01-\x7f]|[\x80-\xff][\x01-\x1f])")
_TEXT_STRING = re.compile(rb'string_val: *"([^"\n]{1,4096})"')


def vocabularies_beside(graph: Place, meta: Content) -> dict[str, bytes]:
    """The files that the graph names and that lie beside it, each as `assets/NAME`.

    A graph is untrusted, so no other folder's files go with it.
    """
    if not occurs_in(buffers.chunks(meta), _TABLE_OP):
        return {}
    paths = sorted({os.fsdecode(string) for string in _strings(bytes(meta)) if b"\0" not in string})
    counts = Counter(map(posixpath.basename, paths))
    with file_errors("read", graph.parent):
        siblings = {file.name: file for file in graph.parent.iterdir()}
    found = {}
    for path in paths:
        name = posixpath.basename(path)
        # One file cannot stand for two paths, nor for a path that leads to another.
        is_alone = name in siblings and name.isprintable() and counts[name] == 1
        content = read_file(siblings[name]) if is_alone and siblings[name].is_file() else None
        if content is not None and not _holds_other(Path(path), content):
            found[f"assets/{name}"] = content
    return found


def _strings(meta: bytes) -> list[bytes]:
    found = [
        match[1].decode("unicode_escape", "replace").encode("latin-1", "replace")
        for match in _TEXT_STRING.finditer(meta)
    ]
    for match in _BINARY_STRING.finditer(meta):
        length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(match[1]))
        found.append(meta[match.end() : match.end() + length])
    return found


def _holds_other(path: Path, content: bytes) -> bool:
    try:
        return path.is_file() and (
            path.stat().st_size != len(content) or path.read_bytes() != content
        )
    except OSError:
        return False  # TensorFlow could not read it either.
