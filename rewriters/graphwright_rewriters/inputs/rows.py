"""The rows of one run's values: the first axis of those that are longest along it."""

from __future__ import annotations

from collections.abc import Mapping

from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.inputs.supplied import Inputs


def count_rows(values: Mapping[str, Array], inputs: Inputs) -> int:
    """0 if an input's shape fixes their number."""
    count, batched = _batched(values)
    return count * all((inputs[name].shape or [None])[0] is None for name in batched)


def take_rows(values: Mapping[str, Array], chosen: Array | slice) -> dict[str, Array]:
    return {**values, **{name: values[name][chosen] for name in _batched(values)[1]}}


def _batched(values: Mapping[str, Array]) -> tuple[int, list[str]]:
    count = max((len(value) for value in values.values() if value.ndim), default=0)
    return count, [name for name, value in values.items() if value.shape[:1] == (count,)]
