"""Loops around the engine: timing models, searching for the best, and `reducing` a bad one.

`profiling` and `searching` are the two requests. A search is `racing` through its `ideas`, then
`deciding`, then `accounting`. Both measure through `timing/`.
"""

from graphwright_rewriters.tuning.profiling import profile
from graphwright_rewriters.tuning.searching import tune

__all__ = ["profile", "tune"]
