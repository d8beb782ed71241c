"""Gathering a model's files from disk, and writing results whole or not at all."""

from __future__ import annotations

import contextlib
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from graphwright._vocabularies import vocabularies
from graphwright._wire import Files
from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Form

_TEXT_SUFFIXES = (".pbtxt", ".txt", ".textproto", ".txtpb", ".prototxt", ".hlo")
SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_SAVED_MODEL_ENTRIES = (
    *SAVED_MODEL_FILES,
    "variables",
    "assets",
    "assets.extra",
    "fingerprint.pb",
    "keras_metadata.pb",
)
CHECKPOINT_SUFFIX = r"(\.index|\.data-\d{5}-of-\d{5}|-\d{5}-of-\d{5})?"
_BINARY_SUFFIXES = (".pb", ".bin", ".binpb")


def read_model(path: Path) -> Files:
    """The files of the model at a path: a file, a SavedModel, or a MetaGraph and its checkpoint."""
    root, paths = model_paths(path)
    files = {display_name(file.relative_to(root)): read_file(file) for file in paths}
    if paths[0].suffix == ".meta":
        files |= _vocabularies_beside(paths[0], next(iter(files.values())))
    return files


def _vocabularies_beside(path: Path, content: bytes) -> dict[str, bytes]:
    with _file_errors("read", path.parent):
        siblings = {file.name: file for file in path.parent.iterdir()}

    def read_beside(name: str) -> bytes | None:
        return read_file(siblings[name]) if name in siblings and siblings[name].is_file() else None

    return vocabularies(content, read_beside)


def model_paths(path: Path) -> tuple[Path, list[Path]]:
    """The folder that a model's file names start from, and its files."""
    with _file_errors("read", path):
        if path.name in SAVED_MODEL_FILES and any(
            (path.parent / name).is_dir() for name in ("variables", "assets")
        ):
            path = path.parent
        if path.is_dir():
            if not _is_saved_model(path):
                raise InvalidInputError(
                    ErrorReason.UNSUPPORTED_FORMAT,
                    f"The folder {path} has no saved_model.pb. Name the folder that has, or for "
                    "a checkpoint, its .meta file.",
                )
            return path, sorted(file for file in path.rglob("*") if file.is_file())
        if not path.exists() and (meta := Path(f"{path}.meta")).exists():
            path = meta
        if path.suffix != ".meta":
            return path.parent, [path]
        pattern = re.compile(re.escape(path.stem) + CHECKPOINT_SUFFIX)
        found = (file for file in path.parent.iterdir() if pattern.fullmatch(file.name))
        return path.parent, [path, *sorted(file for file in found if file.is_file())]


def _is_saved_model(folder: Path) -> bool:
    return any((folder / name).is_file() for name in SAVED_MODEL_FILES)


def read_file(path: Path) -> bytes:
    with _file_errors("read", path):
        return path.read_bytes()


def display_name(path: Path) -> str:
    """A path, in a form that a message can carry whatever bytes it has."""
    return path.as_posix().encode(errors="replace").decode()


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
    """Refuse, before any work, outputs that cannot be written or would harm another file."""
    taken: set[Path] = set()
    for path in inputs:
        root, files = model_paths(path)
        if files[0].suffix == ".meta":
            names = _vocabularies_beside(files[0], read_file(files[0]))
            files += (root / Path(name).name for name in names)
        taken.update(file.resolve() for file in files)
        taken.update([root.resolve()] if _is_saved_model(root) and len(files) > 1 else ())
    for path in outputs:
        with _file_errors("write", path):
            place = path.resolve()
            if any(place.is_relative_to(other) or other.is_relative_to(place) for other in taken):
                problem = "the same command reads or writes there. Choose another name"
            elif not path.parent.is_dir():
                problem = f"there is no folder {path.parent}. Create it first"
            elif path.exists() and not path.is_file() and not _is_replaceable_folder(path):
                problem = "it is neither a file nor a SavedModel to replace. Choose another name"
            else:
                taken.add(place)
                continue
        raise InvalidInputError(ErrorReason.FILE_ERROR, f"Cannot write {path}: {problem}.")


def _is_replaceable_folder(path: Path) -> bool:
    """Only a folder that holds nothing but what a SavedModel does may be replaced."""
    if not path.is_dir():
        return False
    names = {entry.name for entry in path.iterdir()}
    return not names or (_is_saved_model(path) and names.issubset(_SAVED_MODEL_ENTRIES))


def lay_out(files: Files, output: Path) -> dict[Path, bytes | Files]:
    """What to write where, for a result that is asked for at this path."""
    for name in files:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise InvalidInputError(
                ErrorReason.FILE_ERROR, f"The result's file {name!r} is outside its folder."
            )
    if any(name in files for name in SAVED_MODEL_FILES) and not form_for(output):
        return {output: files}
    main = next(iter(files))
    prefix, new_prefix = main.removesuffix(".meta"), output.name.removesuffix(".meta")
    return {
        output
        if name == main
        else output.with_name(new_prefix + name.removeprefix(prefix)): content
        for name, content in files.items()
    }


def write_all(contents: Mapping[Path, bytes | Files]) -> None:
    """Write every file and folder under a temporary name, and only then give them their own."""
    drafts = {path: path.with_name(f".graphwright-{secrets.token_hex(8)}") for path in contents}
    try:
        for path, content in contents.items():
            with _file_errors("write", path):
                drafts[path].mkdir()
                parts = {"": content} if isinstance(content, bytes) else content
                for name, part in parts.items():
                    file = drafts[path] / "new" / name
                    file.parent.mkdir(parents=True, exist_ok=True)
                    file.write_bytes(part)
        for path, draft in drafts.items():
            with _file_errors("write", path):
                if not isinstance(contents[path], bytes) and _is_replaceable_folder(path):
                    path.rename(draft / "old")
                (draft / "new").replace(path)
    finally:
        for draft in drafts.values():
            shutil.rmtree(draft, ignore_errors=True)


@contextlib.contextmanager
def _file_errors(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInputError(
            ErrorReason.FILE_ERROR, f"Cannot {action} {path}: {error.strerror}."
        ) from None
