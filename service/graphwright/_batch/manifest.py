"""The record of a batch: one JSON object a line, for each model.

Object stores cannot append. So whoever rewrites a model leaves a receipt beside the manifest, and
the driver gathers them in at its end, or at the next start if it was killed.
"""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Iterator

from google.protobuf import json_format

from graphwright._batch.store import Store
from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.batch_pb2 import BatchEntry
from graphwright_protos.v1.rewriter_pb2 import ErrorReason

NAME = "graphwright-manifest.jsonl"
FORMAT_VERSION = 1

_RECEIPTS = ".graphwright-receipts"


def write_receipt(store: Store, entry: BatchEntry) -> None:
    store.write({_receipt_name(entry.model): _to_line(entry)})


def read_receipt(store: Store, model: str) -> BatchEntry | None:
    name = _receipt_name(model)
    return _parse(store.read(name), name) if store.fs.exists(store.path(name)) else None


def entries(store: Store) -> Iterator[BatchEntry]:
    """One at a time, since each holds a whole report."""
    with store.errors("read", NAME):
        if store.fs.exists(store.path(NAME)):
            with store.fs.open(store.path(NAME)) as lines:
                for number, line in enumerate(lines, start=1):
                    if line.strip():
                        yield _parse(line, f"{NAME}, line {number},")


def gather_receipts(store: Store) -> None:
    fs, folder = store.fs, store.path(_RECEIPTS)
    with store.errors("write", NAME):
        fs.invalidate_cache()
        receipts = dict.fromkeys(path for path in sorted(fs.find(folder)) if path.endswith(".json"))
        if not receipts:
            return
        draft = f"{folder}/{secrets.token_hex(8)}.draft"
        with fs.open(draft, "wb") as manifest:
            for entry in entries(store):
                if store.path(_receipt_name(entry.model)) not in receipts:
                    manifest.write(_to_line(entry))
            for receipt in receipts:
                manifest.write(fs.cat_file(receipt))
        fs.mv(draft, store.path(NAME))
        fs.rm(folder, recursive=True)


def _receipt_name(model: str) -> str:
    return f"{_RECEIPTS}/{hashlib.sha256(model.encode()).hexdigest()}.json"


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
