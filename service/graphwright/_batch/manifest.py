"""The record of a batch: one JSON object a line, for each model.

Object stores cannot append. So whoever rewrites a model leaves a receipt beside the manifest, and
the driver gathers them in at its end, or at the next start if it was killed.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from google.protobuf import json_format

from graphwright._batch.threads import in_threads
from graphwright._files.disk import entries_under, file_errors, read_file, read_pieces
from graphwright._files.publishing import write_all, write_pieces
from graphwright._files.urls import Place
from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.batch_pb2 import BatchEntry
from graphwright_protos.v1.rewriter_pb2 import ErrorReason

NAME = "graphwright-manifest.jsonl"
FORMAT_VERSION = 1

_RECEIPTS = ".graphwright-receipts"


def write_receipt(store: Place, entry: BatchEntry) -> None:
    write_all({_receipt_of(store, entry.model): _to_line(entry)})


def read_receipt(store: Place, model: str) -> BatchEntry | None:
    receipt = _receipt_of(store, model)
    return _parse(read_file(receipt), str(receipt)) if receipt.is_file() else None


def entries(store: Place) -> Iterator[BatchEntry]:
    """One at a time, since each holds a whole report."""
    with file_errors("read", store / NAME):
        pieces = read_pieces(store / NAME) if (store / NAME).exists() else ()
    for number, line in enumerate(_lines(pieces), start=1):
        if line.strip():
            yield _parse(line, f"{NAME}, line {number},")


def gather_receipts(store: Place) -> None:
    folder = store / _RECEIPTS
    with file_errors("write", store / NAME):
        found = entries_under(folder) if folder.is_dir() else []
        receipts = dict.fromkeys(file for file in found if file.suffix == ".json")
        if not receipts:
            return

        def lines() -> Iterator[bytes]:
            kept = (e for e in entries(store) if _receipt_of(store, e.model) not in receipts)
            yield from map(_to_line, kept)
            yield from in_threads(read_file, receipts)

        write_pieces(store / NAME, lines())
        for _ in in_threads(lambda receipt: receipt.unlink(), receipts):
            pass
    if isinstance(folder, Path):
        with contextlib.suppress(OSError):  # A killed run has left a draft, which goes later.
            folder.rmdir()


def _receipt_of(store: Place, model: str) -> Place:
    return store / _RECEIPTS / f"{hashlib.sha256(os.fsencode(model)).hexdigest()}.json"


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
        problem = "is damaged. Remove it, and that model is redone"
    else:
        if entry.format_version == FORMAT_VERSION:
            return entry
        problem = f"has format version {entry.format_version}. Use a Graphwright that reads it"
    raise InvalidInputError(ErrorReason.FILE_ERROR, f"{place} {problem}.")
