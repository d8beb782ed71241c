"""File type detection for samples: by content, and by suffix only where that says nothing."""

from __future__ import annotations

import gzip
import io
import json
import math
import re
import zlib
from pathlib import PurePath

import charset_normalizer

from graphwright._client.samples import folders, records, rest
from graphwright._files.disk import display_name, read_file
from graphwright._files.urls import Place
from graphwright_protos.v1.rewriter_pb2 import Sample, Strings
from graphwright_rewriters.support import tfrecord
from graphwright_rewriters.support.sample_messages import (
    SampleError,
    errors_about,
    npz_members,
    pack_npz,
    unpack_npz,
)

_NPY, _ZIP, _GZIP = b"\x93NUMPY", (b"PK\x03\x04", b"PK\x05\x06"), b"\x1f\x8b\x08"
_MAX_UNPACKED_BYTES = 1 << 30
_HEAD_BYTES = 1 << 16

# Files of many values, which a string input would take for one: how each begins, and its suffixes.
_COLLECTIONS = {
    "a pickle, which is never opened": (rb"\x80[\x02-\x05]", ".pkl .pickle .joblib"),
    "a Parquet file": (rb"PAR1\x15", ".parquet"),
    "an Arrow file": (rb"ARROW1\0", ".arrow .feather"),
    "an Avro file": (rb"Obj\x01", ".avro"),
    "an HDF5 file": (rb"\x89HDF", ".h5 .hdf5"),
    "a safetensors file": (rb'.{4}\0{4}\{"', ".safetensors"),
    "a tar archive": (rb".{257}ustar[\0 ]", ".tar .tgz"),
    "compressed in another way than with gzip": (rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd", ".zst"),
}
_AS_ARRAYS = "Save it as CSV, or each input's array under its name with `numpy.savez`."
_REQUEST = re.compile(rb"""[^\0]*?[{,]\s*["'](instances|inputs|examples)["']\s*:\s*[\[{]""")
_TABLES = (".csv", ".tsv")
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_MAX_CHARACTERS = 8_000_000


def samples_in(path: Place, input_name: str = "") -> list[Sample]:
    """With an input's name, the file is that input's value, and so gives one sample."""
    name = display_name(path.name)
    with errors_about(f"The sample {name}"):
        if path.is_dir():
            samples = [Sample(strings={input_name: folders.files_in(path)})]
        else:
            samples = _read(read_file(path), PurePath(name.lower()), input_name)
    for sample in samples:
        sample.name = name + sample.name
    return samples


def _read(content: bytes, name: PurePath, input_name: str) -> list[Sample]:
    if not content:
        raise SampleError("is empty. Give a file that holds an input.")
    unpacked = _unpacked(content)
    name = name.with_suffix("") if name.suffix == ".gz" else name
    if samples := _understood(unpacked, name.suffix, input_name):
        return samples
    _refuse_collections(unpacked, name.suffix)
    if text := _text(unpacked, name.suffix):
        whole = content if input_name else unpacked
        return [Sample(strings={input_name: _text_file(whole, text, name.suffix)})]
    if unpacked is not content and not input_name:
        raise SampleError("is compressed. Unpack it, or give it as NAME=FILE to feed it so.")
    return [Sample(strings={input_name: Strings(values=[content])})]


def _text(content: bytes, suffix: str) -> str:
    """Nothing, if the file is binary."""
    fits = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=math.inf)
    # The library's own favourite may be a code page where the file is sound UTF-8.
    found = min(fits, key=lambda fit: _ENCODINGS.index(fit.encoding), default=None)
    if found is not None and "\0" not in (text := str(found)):
        return io.StringIO(text, newline=None).read(_MAX_CHARACTERS + 1)
    if suffix in (*_TABLES, ".txt"):
        raise SampleError("is not text in a known encoding. Save it as UTF-8.")
    return ""


def _text_file(content: bytes, text: str, suffix: str) -> Strings:
    if len(text) > _MAX_CHARACTERS and "\n" in text:
        text = text[: text.rindex("\n")]
        content = text.encode()
    return Strings(values=[content], text=text, is_table=suffix in _TABLES)


def _unpacked(content: bytes) -> bytes:
    """Without the compression that TensorFlow's writers offer: gzip, and zlib for records."""
    if tfrecord.has_header(content):
        return content
    try:
        if content.startswith(_GZIP):
            unpacked = gzip.GzipFile(fileobj=io.BytesIO(content)).read(_MAX_UNPACKED_BYTES + 1)
        elif tfrecord.has_header(_inflated_head(content)):
            unpacked = zlib.decompressobj().decompress(content, _MAX_UNPACKED_BYTES + 1)
        else:
            return content
    except (OSError, EOFError, zlib.error) as error:
        raise SampleError(f"cannot be unpacked ({error}). Write it again.") from None
    if len(unpacked) > _MAX_UNPACKED_BYTES:
        raise SampleError("unpacks to more than 1 GiB. Give a part of it.")
    return unpacked


def _inflated_head(content: bytes) -> bytes:
    try:
        return zlib.decompressobj().decompress(content, tfrecord.HEADER_BYTES)
    except zlib.error:
        return b""


def _understood(content: bytes, suffix: str, input_name: str) -> list[Sample] | None:
    if content.startswith(_NPY):
        return [Sample(npz=pack_npz({input_name: content}))]
    if tfrecord.has_header(content):
        return records.samples_of(content, input_name)
    if content.startswith(_ZIP) or suffix == ".npz":
        return [_from_archive(content, input_name)]
    if suffix in (".npy", ".tfrecord", ".tfrecords"):
        raise SampleError(f"does not begin as a {suffix} file does. Write it again.")
    sample = _from_json(content, suffix, input_name)
    return [sample] if sample else None


def _from_archive(content: bytes, input_name: str) -> Sample:
    names = npz_members(content)
    if not all(name.endswith(".npy") for name in names):
        raise SampleError(f"is a zip archive of other files than arrays. {_AS_ARRAYS}")
    if not input_name:
        return Sample(npz=content)
    if len(names) != 1:
        raise SampleError(f"holds {len(names)} arrays. Give it without `{input_name}=`.")
    [array] = unpack_npz(content).values()
    return Sample(npz=pack_npz({input_name: array}))


def _from_json(content: bytes, suffix: str, input_name: str) -> Sample | None:
    """Only an object that is given for one input may be a document for the model to parse."""
    is_meant = suffix in (".json", ".jsonl", ".ndjson") or _REQUEST.match(content, 0, _HEAD_BYTES)
    try:
        document = json.loads(content)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and (is_meant or error.doc[error.pos] in "{["):
            raise SampleError(f"holds JSON lines. {rest.ADVICE}") from None
        if not is_meant:
            return None
        raise SampleError(f"is not valid JSON ({error}). Correct it there.") from None
    except (ValueError, RecursionError) as error:
        if not is_meant:
            return None
        raise SampleError(f"is not valid JSON ({error}). Save it as UTF-8.") from None
    if rest.is_request(document):
        return rest.sample_of(document, input_name)
    if isinstance(document, dict) and not input_name:
        as_text = "If the model parses this very text, give it as NAME=FILE."
        raise SampleError(f"is JSON, but not a request. {rest.ADVICE} {as_text}")
    if isinstance(document, list) or (is_meant and not isinstance(document, dict)):
        raise SampleError(f"is JSON, but not a request. {rest.ADVICE}")
    return None


def _refuse_collections(content: bytes, suffix: str) -> None:
    for kind, (start, suffixes) in _COLLECTIONS.items():
        if re.match(start, content, re.DOTALL) or suffix in suffixes.split():
            raise SampleError(f"is {kind}. {_AS_ARRAYS}")
