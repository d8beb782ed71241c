"""Real inputs, from arrays or files to the messages that carry them."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from graphwright._client.samples.files import samples_in
from graphwright._files.urls import Place, place_of
from graphwright_protos.v1.report_pb2 import Verification
from graphwright_protos.v1.rewriter_pb2 import Sample
from graphwright_rewriters.support.data_sets import GIVEN, BatchReader, is_batch
from graphwright_rewriters.support.sample_messages import merged, pack

Given = Mapping[str, Any] | str | os.PathLike[str] | Sample
"""Values or paths by input name, a file or a folder, "NAME=FILE", or a batch that has been read."""


class _File(NamedTuple):
    input_name: str
    path: Place


def listed(samples: Any) -> list[Given]:
    """`Check.samples` as a list. A mapping is one request, and whatever else has values a batch."""
    batches = BatchReader()
    items = [samples] if isinstance(samples, GIVEN) or is_batch(samples) else samples
    return [item if isinstance(item, GIVEN) else batches.read(item) for item in items]


def read_samples(given: Iterable[Given], folder: Path | None = None) -> list[Sample]:
    """The first file of each named input goes into one sample, the second into the next."""
    groups: list[list[Sample]] = []
    named: list[list[Sample]] = []
    counts = Counter[str]()
    for item in given:
        if isinstance(item, Sample):
            groups.append([item])
        elif isinstance(item, Mapping):
            groups.append(_parts_of(item))
        elif not (file := _file(item, folder)).input_name:
            groups += ([sample] for sample in samples_in(file.path))
        else:
            if counts[file.input_name] == len(named):
                named.append([])
                groups.append(named[-1])
            named[counts[file.input_name]] += samples_in(file.path, file.input_name)
            counts[file.input_name] += 1
    return list(map(merged, groups))


def sample_paths(given: Iterable[Given], folder: Path | None = None) -> list[Place]:
    """The files that `read_samples` reads."""
    paths = []
    for item in given:
        if not isinstance(item, Sample):
            files = _files_of(item) if isinstance(item, Mapping) else [_file(item, folder)]
            paths += [file.path for file in files]
    return paths


def difference_file(verification: Verification, path: Place | None) -> dict[Place, bytes]:
    """Take the failing input out of a verdict, as the file to write, so that no report holds it."""
    sample = verification.difference.sample
    if not (path and sample):
        return {}
    verification.difference.ClearField("sample")
    return {path: sample}


def _file(item: str | os.PathLike[str], folder: Path | None) -> _File:
    name = ""
    if isinstance(item, str):
        before, equals, after = item.partition("=")
        if equals and "://" not in before and not Path(folder or "", item).exists():
            name, item = before, after
    path = place_of(item)
    return _File(name, folder / path if folder and isinstance(path, Path) else path)


def _files_of(values: Mapping[str, Any]) -> list[_File]:
    """A string is a value for a string input, so only a path object stands for a file."""
    paths = {name: value for name, value in values.items() if isinstance(value, os.PathLike)}
    return [_File(name, place_of(path)) for name, path in paths.items()]


def _parts_of(values: Mapping[str, Any]) -> list[Sample]:
    arrays = {name: value for name, value in values.items() if not isinstance(value, os.PathLike)}
    files = (sample for name, path in _files_of(values) for sample in samples_in(path, name))
    return [pack(arrays), *files]
