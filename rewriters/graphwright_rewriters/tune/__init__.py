"""Loops around the engine: timing models, searching for the best, and `reducing` a bad one.

`profiling` and `searching` are the two requests. A search is `racing` through its `ideas`, then
`deciding`, then `accounting`. Both measure through `timing/`.
"""

from graphwright_rewriters.tune.profiler import profile
from graphwright_rewriters.tune.search import tune

__all__ = ["profile", "tune"]
