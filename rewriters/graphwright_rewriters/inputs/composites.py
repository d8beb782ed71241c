"""Sparse and ragged inputs: several tensors that make sense only together.

TensorFlow 2 flattens one into `ids`, `ids_1` and so on, and its signature does not say that they
belong together. They are known by their names, their types and what the model does with them.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.inputs.values import InputSpec

_PART_SUFFIX = re.compile(
    r"(?:_(\d+)|[/_](?:indices|(?:flat_)?values|(?:dense_)?shape|(row_splits)(?:_(\d+))?))$"
)
_ENTRIES_A_ROW = 3


@dataclass(frozen=True)
class Ragged:
    values: InputSpec
    splits: Sequence[InputSpec]
    """The outermost first."""

    @property
    def extent(self) -> InputSpec:
        """Stands for the number of rows, which is chosen as any input's shape is."""
        return InputSpec(f"{self.values.name}#extent", np.dtype(np.int64), (None,))

    def structure(self, extent: tuple[int, ...], rng: Generator, *, is_even: bool) -> Structure:
        """With `is_even`, the rows are equally long, and none is empty."""
        declared = _length(self.splits[0])
        rows, parts = declared - 1 if declared else extent[0], {}
        for splits, inner in itertools.pairwise([*self.splits, self.values]):
            declared = _length(inner)
            count = declared - (inner is not self.values) if declared else _ENTRIES_A_ROW * rows
            cuts = np.linspace(0, count, rows + 1)
            if not is_even:
                cuts[1:-1] = np.sort(rng.integers(0, count, max(rows - 1, 0), endpoint=True))
            parts[splits.name], rows = cuts.astype(splits.dtype), count
        return parts, rows


@dataclass(frozen=True)
class Sparse:
    values: InputSpec
    indices: InputSpec
    dense_shape: InputSpec

    @property
    def extent(self) -> InputSpec:
        """Stands for the dense shape, which is chosen as any input's shape is."""
        rank = _length(self.dense_shape) or (self.indices.shape or (None,))[-1] or 2
        return InputSpec(f"{self.values.name}#extent", np.dtype(np.int64), (None,) * rank)

    def structure(self, extent: tuple[int, ...], rng: Generator, *, is_even: bool) -> Structure:
        """With `is_even`, each row is filled from its start, and none is empty."""
        size, width = math.prod(extent), math.prod(extent[1:])
        filled = min(width, _ENTRIES_A_ROW)
        count = min(_length(self.values) or _length(self.indices) or extent[0] * filled, size)
        if is_even and count == extent[0] * filled:
            places = (np.arange(extent[0])[:, None] * width + np.arange(filled)).ravel()
        else:
            places = np.sort(rng.choice(size, count, replace=False))
        indices = np.stack(np.unravel_index(places, extent), axis=1).astype(np.int64)
        parts = {self.indices.name: indices, self.dense_shape.name: np.array(extent, np.int64)}
        return parts, count


Composite = Ragged | Sparse
Structure = tuple[dict[str, Array], int]
"""Every part but the values, and how many values they call for."""


def find_composites(
    inputs: Mapping[str, InputSpec], declared: Sequence[Sequence[str]], held: Collection[str]
) -> list[Composite]:
    """`declared` has the parts that a signature groups. Held inputs are left as they are."""
    grouped = {name for names in declared for name in names}
    free = {name: spec for name, spec in inputs.items() if name not in held}
    families = [[free[name] for name in names if name in free] for names in declared]
    families += _by_name([spec for name, spec in free.items() if name not in grouped])
    return [composite for family in families for composite in _composites_among(family)]


def _by_name(inputs: Sequence[InputSpec]) -> list[list[InputSpec]]:
    """The inputs whose names differ only in such a suffix, in the order of its number."""
    names = {spec.key for spec in inputs}
    families: defaultdict[str, list[tuple[tuple[bool, int], InputSpec]]] = defaultdict(list)
    for spec in inputs:
        name = spec.key
        # In `args_0` and `args_0_1`, the first is the family's own name.
        suffix = None if f"{name}_1" in names else _PART_SUFFIX.search(name)
        number, splits, level = suffix.groups() if suffix else (None, None, None)
        # TensorFlow 1 counts a ragged placeholder's row splits from the innermost.
        place = bool(splits), int(number or 0) - int(level or 0)
        families[name[: suffix.start()] if suffix else name].append((place, spec))
    ordered = (sorted(family, key=lambda member: member[0]) for family in families.values())
    return [[spec for _, spec in family] for family in ordered if len(family) > 1]


def _composites_among(family: list[InputSpec]) -> Iterator[Composite]:
    start = 0
    while start < len(family):
        found = _sparse(family[start : start + 3]) or _ragged(family[start], family[start + 1 :])
        if found:
            yield found
        start += 3 if isinstance(found, Sparse) else 1 + len(found.splits if found else ())


def _sparse(parts: list[InputSpec]) -> Sparse | None:
    for indices, values, dense_shape in itertools.permutations(parts, 3):
        rank = _length(dense_shape)
        if (
            _has_type(indices, "int64", 2)
            and _has_type(dense_shape, "int64", 1)
            and len(values.shape or ()) == 1
            and (indices.shape or ())[1:] in ((rank,), (None,))
            and (rank or not dense_shape.usage.splits_rows)
            and (rank or not _length(values))
            and "values" not in dense_shape.name.rpartition("/")[2]
        ):
            return Sparse(values, indices, dense_shape)
    return None


def _ragged(values: InputSpec, later: list[InputSpec]) -> Ragged | None:
    def may_split(part: InputSpec) -> bool:
        is_vector = _has_type(part, "int64", 1) or _has_type(part, "int32", 1)
        return is_vector and (part.usage.splits_rows or part.usage.is_only_passed_on)

    splits = list(itertools.takewhile(may_split, later))
    is_ragged = values.shape != () and any(part.usage.splits_rows for part in splits)
    return Ragged(values, splits) if is_ragged else None


def _has_type(spec: InputSpec, dtype: str, rank: int) -> bool:
    return spec.dtype == dtype and spec.shape is not None and len(spec.shape) == rank


def _length(spec: InputSpec) -> int | None:
    return spec.shape[0] if spec.shape else None
