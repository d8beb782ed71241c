"""Gathering a model's files from disk, and writing results whole or not at all."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from graphwright._wire import Files
from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Form

_TEXT_SUFFIXES = (".pbtxt", ".txt", ".textproto", ".txtpb", ".prototxt", ".hlo")
_BINARY_SUFFIXES = (".pb", ".bin", ".binpb")


def read_model(path: Path) -> Files:
    return {display_name(path): read_file(path)}


def read_file(path: Path) -> bytes:
    with _file_errors("read", path):
        return path.read_bytes()


def display_name(path: Path) -> str:
    """A file's name, in a form that a message can carry whatever bytes it has."""
    return path.name.encode(errors="replace").decode()


def form_for(path: Path) -> Form.ValueType:
    """The form that an output's suffix asks for. With any other suffix, a model keeps its form."""
    name = path.name.lower()
    is_text = name.removesuffix(".gz").endswith(_TEXT_SUFFIXES)
    if name.endswith(".gz"):
        return Form.FORM_TEXT_GZIP if is_text else Form.FORM_BINARY_GZIP
    if name.endswith(".mlir"):
        return Form.FORM_MLIR
    if is_text:
        return Form.FORM_TEXT
    return Form.FORM_BINARY if name.endswith(_BINARY_SUFFIXES) else Form.FORM_UNSPECIFIED


def check_outputs(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Refuse, before any work, outputs that cannot be written or would replace another file."""
    taken = {path.resolve() for path in inputs}
    for path in outputs:
        with _file_errors("write", path):
            if path.resolve() in taken:
                problem = "the same command reads or writes it. Choose another name"
            elif not path.parent.is_dir():
                problem = f"there is no folder {path.parent}. Create it first"
            elif path.exists() and not path.is_file():
                problem = "it is not a regular file. Give a file's name"
            else:
                taken.add(path.resolve())
                continue
        raise InvalidInputError(ErrorReason.FILE_ERROR, f"Cannot write {path}: {problem}.")


def write_all(contents: Mapping[Path, bytes]) -> None:
    """Write every file under a temporary name, and only then give them their own."""
    drafts = {path: path.with_name(f".graphwright-{secrets.token_hex(8)}") for path in contents}
    try:
        for path, draft in drafts.items():
            with _file_errors("write", path):
                draft.write_bytes(contents[path])
        for path, draft in drafts.items():
            with _file_errors("write", path):
                draft.replace(path)
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()


@contextlib.contextmanager
def _file_errors(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInputError(
            ErrorReason.FILE_ERROR, f"Cannot {action} {path}: {error.strerror}."
        ) from None
