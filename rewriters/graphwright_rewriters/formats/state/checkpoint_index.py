"""Where each value lies in a checkpoint's data files, which TensorFlow's reader does not tell.

The index is a LevelDB table, from each key to a `BundleEntryProto`.
"""

from __future__ import annotations

from collections.abc import Iterator

from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.tensor_bundle_pb2 import BundleEntryProto, BundleHeaderProto

from graphwright_rewriters.formats.files.folder import Files
from graphwright_rewriters.graph.protowire import DamagedError, read_varint
from graphwright_rewriters.graph.weights import Weight

_FOOTER_BYTES = 48
_UNCOMPRESSED = b"\0"


def locate_values(files: Files) -> dict[bytes, Weight]:
    """The bytes of each value that is stored in one piece. The files are given by suffix."""
    index = bytes(files.get(".index", b""))
    data = {suffix: Weight.of_file(files[suffix]) for suffix in files if suffix != ".index"}
    located = {}
    try:
        entries = dict(_table(index))
        shards = BundleHeaderProto.FromString(entries.pop(b"", b"")).num_shards
        for key, content in entries.items():
            entry = BundleEntryProto.FromString(content)
            file = data.get(f".data-{entry.shard_id:05}-of-{shards:05}")
            if file and 0 <= entry.offset < entry.offset + entry.size <= file.size:
                located[key] = file.part(entry.offset, entry.size)
    except (DamagedError, DecodeError):
        return {}
    return located


def _table(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    footer = content[-_FOOTER_BYTES:]
    _, at = _numbers(footer, 0, 2)
    for _, place in _block(content, footer[at:]):
        yield from _block(content, place)


def _block(content: bytes, place: bytes) -> Iterator[tuple[bytes, bytes]]:
    (start, size), _ = _numbers(place, 0, 2)
    if content[start + size : start + size + 1] != _UNCOMPRESSED:
        raise DamagedError
    block, key, at = content[start : start + size], b"", 0
    restarts = int.from_bytes(block[-4:], "little")
    while at < size - 4 * (restarts + 1):
        (shared, own, value_size), at = _numbers(block, at, 3)
        key = key[:shared] + block[at : at + own]
        at += own + value_size
        yield key, block[at - value_size : at]


def _numbers(content: bytes, at: int, count: int) -> tuple[list[int], int]:
    numbers = []
    for _ in range(count):
        number, at = read_varint(content, at, len(content))
        numbers.append(number)
    return numbers, at
