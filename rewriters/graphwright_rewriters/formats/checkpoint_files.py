"""A checkpoint's files, which TensorFlow reads and writes only on a disk."""

from __future__ import annotations

import contextlib
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.formats.metagraph import MetaGraphModel
from graphwright_rewriters.graph.values import Array

_OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
_DATA_SUFFIX = re.compile(r"\.data-\d{5}-of-\d{5}")


class Checkpoint:
    """A value is read only when it is asked for. With no files, it is empty."""

    def __init__(self, model: MetaGraphModel, prefix: Path) -> None:
        self._model, self._prefix = model, prefix
        self.shapes: dict[str, list[int]] = {}
        self.object_numbers: dict[str, int] = {}
        """For each of TensorFlow 2's keys, the number of its owner in the object graph."""
        self._keys: dict[str, str] = {}
        self._last: tuple[str, Any] | None = None
        suffixes = model.checkpoint_files.keys()
        if ".index" not in suffixes and any(map(_DATA_SUFFIX.fullmatch, suffixes)):
            raise self._unreadable(f"{model.checkpoint_title}.index is missing")
        if suffixes:
            with self._errors():
                pattern = str(prefix) + "*" * (".index" not in suffixes)
                self._reader = tf.compat.v1.train.NewCheckpointReader(pattern)
                self.shapes = self._reader.get_variable_to_shape_map()
                if _OBJECT_GRAPH_KEY in self.shapes:
                    self._read_object_graph()

    def key_for(self, variable: str) -> str | None:
        return variable if variable in self.shapes else self._keys.get(variable)

    def read(self, key: str, part: str) -> Array:
        """A value or one partition of it. `part` ends in the spans of its axes, as in `0,5:-`."""
        with self._errors():
            # The partitions of a variable come one after another.
            if self._last is None or self._last[0] != key:
                self._last = key, self._reader.get_tensor(key)
            value = self._last[1]
            whole = np.asarray(value, object if isinstance(value, bytes) else None)
            if not part:
                return whole
            spans = (span.partition(",") for span in part.split()[-1].split(":"))
            index = tuple(
                slice(int(start), int(start) + int(size)) if size else slice(None)
                for start, _, size in spans
            )
            return np.array(whole[index])

    def _read_object_graph(self) -> None:
        content = bytes(self._reader.get_tensor(_OBJECT_GRAPH_KEY))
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
def open_checkpoint(model: MetaGraphModel) -> Iterator[Checkpoint]:
    with tempfile.TemporaryDirectory() as folder:
        for suffix, content in model.checkpoint_files.items():
            Path(folder, f"checkpoint{suffix}").write_bytes(content)
        yield Checkpoint(model, Path(folder, "checkpoint"))


def write_checkpoint(values: Mapping[str, Array]) -> dict[str, bytes]:
    """The files of a checkpoint that holds these values, by suffix."""
    with tempfile.TemporaryDirectory() as folder, tf.init_scope(), tf.device("/cpu:0"):
        tf.raw_ops.SaveV2(
            prefix=str(Path(folder, "checkpoint")),
            tensor_names=list(values),
            shape_and_slices=[""] * len(values),
            tensors=[tf.constant(value) for value in values.values()],
        )
        written = sorted(Path(folder).iterdir())
        return {path.name.removeprefix("checkpoint"): path.read_bytes() for path in written}
