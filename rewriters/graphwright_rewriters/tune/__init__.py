"""Profiling and autotuning, which are loops around the engine.

`profiler` and `tuner` are the two requests. Both find their inputs in `task`, and measure through
`timing/`. Tuning is a greedy `search` over a `search_space`, and then a `selection` among the
finalists in new processes. Both go by the finalists' `standings`.
"""

from graphwright_rewriters.tune.profiler import profile
from graphwright_rewriters.tune.tuner import tune

__all__ = ["profile", "tune"]
