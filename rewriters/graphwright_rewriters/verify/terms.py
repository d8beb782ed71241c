"""What a request allows the second model of a check."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple


class Terms(NamedTuple):
    is_written: bool = True
    """False for a model on its way to a runtime that sets it up by itself."""
    may_drop_nan: bool = False
    """Whether, under default settings, it may give a number where the first gives NaN."""
    may_widen: bool = False
    """Whether it may compute in float32 what the first computes in half precision."""
    foreign_ops: Collection[str] = ()
    """Ops for another runtime, which it may have though TensorFlow lacks them."""


STRICT = Terms()
