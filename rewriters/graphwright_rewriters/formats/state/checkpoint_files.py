"""The reader and the writer of a checkpoint's files, which TensorFlow needs on a disk."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.formats.bundle import Bundle
from graphwright_rewriters.formats.files.folder import Files
from graphwright_rewriters.formats.state.checkpoint_index import locate_values
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.graph.weights import MIN_WEIGHT_BYTES, Weight
from graphwright_rewriters.support import buffers
from graphwright_rewriters.support.buffers import Content

OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
# TensorFlow needs its own copy of what it writes, and so is given this much at a time.
_SHARD_BYTES = 64 << 20
_DATA_SUFFIX = re.compile(r"\.data-\d{5}-of-\d{5}")


class Checkpoint:
    """A value is read only when it is asked for. With no files, it is empty."""

    def __init__(self, model: Bundle, prefix: Path) -> None:
        self._model, self._prefix = model, prefix
        self.shapes: dict[str, list[int]] = {}
        self.object_numbers: dict[str, int] = {}
        """For each of TensorFlow 2's keys, the number of its owner in the object graph."""
        self._keys: dict[str, str] = {}
        self._last: tuple[str, Array] | None = None
        suffixes = model.checkpoint_files.keys()
        if ".index" not in suffixes and any(map(_DATA_SUFFIX.fullmatch, suffixes)):
            raise self._unreadable(f"{model.checkpoint_title}.index is missing")
        if suffixes:
            with self._errors():
                pattern = str(prefix) + "*" * (".index" not in suffixes)
                self._reader = tf.compat.v1.train.NewCheckpointReader(pattern)
                self.shapes = self._reader.get_variable_to_shape_map()
                if OBJECT_GRAPH_KEY in self.shapes:
                    self._read_object_graph()

    def key_for(self, variable: str) -> str | None:
        return variable if variable in self.shapes else self._keys.get(variable)

    def read(self, key: str, part: str) -> Array:
        """A value or one partition of it. `part` ends in the spans of its axes, as in `0,5:-`."""
        with self._errors():
            # The partitions of a variable come one after another.
            if self._last is None or self._last[0] != key:
                self._last = key, self._read_whole(key)
            whole = self._last[1]
            if not part:
                return whole
            spans = (span.partition(",") for span in part.split()[-1].split(":"))
            index = tuple(
                slice(int(start), int(start) + int(size)) if size else slice(None)
                for start, _, size in spans
            )
            return _read_only(np.asarray(whole[index], order="C"))

    def _read_whole(self, key: str) -> Array:
        """TensorFlow tests the checksum. Its copy of a large value gives way to the file's."""
        found = self._reader.get_tensor(key)
        value = np.asarray(found, object if isinstance(found, bytes) else None)
        if value.nbytes >= MIN_WEIGHT_BYTES and value.dtype.kind != "O":
            stored = self._located.get(key.encode())
            if stored and stored.equals(Weight.of_array(value)):
                return stored.array(value.dtype, value.shape)
        return _read_only(value)

    @functools.cached_property
    def _located(self) -> dict[bytes, Weight]:
        return locate_values(self._model.checkpoint_files)

    def _read_object_graph(self) -> None:
        content = bytes(self._reader.get_tensor(OBJECT_GRAPH_KEY))
        objects = TrackableObjectGraph.FromString(content).nodes
        saved = [
            (n, attribute) for n, owner in enumerate(objects) for attribute in owner.attributes
        ]
        self.object_numbers = {attribute.checkpoint_key: number for number, attribute in saved}
        counts = Counter(attribute.full_name for _, attribute in saved)
        self._keys = {
            a.full_name: a.checkpoint_key
            for _, a in saved
            if a.full_name and counts[a.full_name] == 1
        }

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (tf.errors.OpError, RuntimeError, ValueError, IndexError, DecodeError) as error:
            detail = str(getattr(error, "message", error))
            raise self._unreadable(
                detail.replace(str(self._prefix), self._model.checkpoint_title)
            ) from None

    def _unreadable(self, detail: str) -> InvalidInputError:
        return InvalidInputError(
            ErrorReason.MALFORMED_MODEL,
            f"{self._model.name}: its checkpoint cannot be read ({self._model.checkpoint_title}: "
            f"{detail:.300}). Copy all its files again; if they are Git LFS pointers, run "
            "`git lfs pull`.",
        )


@contextlib.contextmanager
def open_checkpoint(model: Bundle) -> Iterator[Checkpoint]:
    with tempfile.TemporaryDirectory() as folder:
        for suffix, content in model.checkpoint_files.items():
            _put_at(Path(folder, f"checkpoint{suffix}"), content)
        yield Checkpoint(model, Path(folder, "checkpoint"))


def write_checkpoint(values: Mapping[str, Array]) -> Files:
    """The files of a checkpoint that holds these values, by suffix."""
    with tempfile.TemporaryDirectory() as folder, tf.init_scope(), tf.device("/cpu:0"):
        shards: list[str] = []
        for keys in _shards(values):
            shards.append(str(Path(folder, "parts", str(len(shards)))))
            tensors = [tf.constant(values[key]) for key in keys]
            tf.raw_ops.SaveV2(
                prefix=shards[-1],
                tensor_names=keys,
                shape_and_slices=[""] * len(keys),
                tensors=tensors,
            )
            del tensors
        tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=shards, destination_prefix=str(Path(folder, "checkpoint"))
        )
        written = sorted(Path(folder).glob("checkpoint.*"))
        return {path.name.removeprefix("checkpoint"): buffers.open_file(path) for path in written}


def _shards(values: Mapping[str, Array]) -> list[list[str]]:
    shards: list[list[str]] = [[]]
    size = 0
    for key, value in values.items():
        if size >= _SHARD_BYTES:
            shards.append([])
            size = 0
        shards[-1].append(key)
        size += value.nbytes
    return shards


def _put_at(path: Path, content: Content) -> None:
    """Contents that are a whole file already are linked to, and not copied."""
    for file, _, size in buffers.spans(content)[:1]:
        link = Path(f"/proc/self/fd/{file.descriptor}")
        if size == len(content) == os.fstat(file.descriptor).st_size and os.access(link, os.R_OK):
            path.symlink_to(link)
            return
    with path.open("wb") as copy:
        copy.writelines(buffers.chunks(content))


def _read_only(value: Array) -> Array:
    value.flags.writeable = False
    return value
