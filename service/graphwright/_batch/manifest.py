"""The record of a batch: one JSON object a line, for each model.

Object stores cannot append. So whoever rewrites a model leaves a receipt beside the manifest, and
the driver gathers them in at its end, or at the next start if it was killed.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from google.protobuf import json_format

from graphwright._batch.threads import in_threads
from graphwright._files.atomic import write_all
from graphwright._files.disk import entries_under, file_errors, read_file, read_pieces
from graphwright._files.ownership import RECEIPTS, Written
from graphwright._files.urls import Place
from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.batch_pb2 import BatchEntry
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.support import buffers

NAME = "graphwright-manifest.jsonl"
FORMAT_VERSION = 1


def written_of(entry: BatchEntry | None) -> Written:
    return frozenset((file.name, file.sha256) for file in (entry.written if entry else ()))


def set_written(entry: BatchEntry, written: Written) -> None:
    for name, digest in sorted(written):
        entry.written.add(name=name, sha256=digest)


def write(store: Place, lines: Iterable[BatchEntry]) -> None:
    """The lines may come from the manifest that they replace."""
    content = buffers.spool(map(_to_line, lines))
    write_all({store / NAME: content})


def write_receipt(store: Place, entry: BatchEntry) -> None:
    write_all({_receipt_of(store, entry.model): _to_line(entry)})


def read_receipt(store: Place, model: str) -> BatchEntry | None:
    receipt = _receipt_of(store, model)
    return _read_receipt(receipt) if receipt.is_file() else None


def entries(store: Place) -> Iterator[BatchEntry]:
    """One at a time, since each holds a whole report."""
    with file_errors("read", store / NAME):
        pieces = read_pieces(store / NAME) if (store / NAME).exists() else ()
    for number, line in enumerate(_lines(pieces), start=1):
        if line.strip():
            yield _parse(line, f"{NAME}, line {number},")


def gather_receipts(store: Place) -> None:
    folder = store / RECEIPTS
    with file_errors("write", store / NAME):
        found = entries_under(folder) if folder.is_dir() else []
        receipts = dict.fromkeys(file for file in found if file.suffix == ".json")
        if not receipts:
            return
        kept = (e for e in entries(store) if _receipt_of(store, e.model) not in receipts)
        write(store, itertools.chain(kept, in_threads(_read_receipt, receipts)))
        for _ in in_threads(lambda receipt: receipt.unlink(), receipts):
            pass
    if isinstance(folder, Path):
        with contextlib.suppress(OSError):  # A killed run has left a draft, which goes later.
            folder.rmdir()


def _receipt_of(store: Place, model: str) -> Place:
    return store / RECEIPTS / f"{hashlib.sha256(os.fsencode(model)).hexdigest()}.json"


def _read_receipt(receipt: Place) -> BatchEntry:
    return _parse(read_file(receipt), str(receipt))


def _lines(pieces: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for piece in pieces:
        *lines, rest = (rest + piece).split(b"\n")
        yield from lines
    yield rest


def _to_line(entry: BatchEntry) -> bytes:
    text = json_format.MessageToJson(entry, preserving_proto_field_name=True, indent=None)
    return f"{text}\n".encode()


def _parse(line: bytes, place: str) -> BatchEntry:
    try:
        entry = json_format.Parse(
            line.decode("utf-8-sig"), BatchEntry(), ignore_unknown_fields=True
        )
    except (json_format.ParseError, UnicodeDecodeError):
        problem = "is damaged. Remove it and that model's result, and the model is redone"
    else:
        if entry.format_version == FORMAT_VERSION:
            return entry
        problem = f"has format version {entry.format_version}. Use a Graphwright that reads it"
    raise InvalidInputError(ErrorReason.FILE_ERROR, f"{place} {problem}.")
