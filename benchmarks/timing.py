"""Timing several things in turns, so that a noisy machine slows them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping


def interleaved(runs: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """The seconds that each run took in each round, after one round to warm up."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: times[1:] for name, times in seconds.items()}


def show_speedups(seconds: Mapping[str, list[float]]) -> None:
    """Print each median with its quartiles, and how many times faster it is than the first."""
    baseline = statistics.median(next(iter(seconds.values())))
    for name, times in seconds.items():
        low, median, high = (1000 * value for value in statistics.quantiles(times))
        spread = f"({low:.2f} to {high:.2f})"
        print(f"  {name:34} {median:9.2f} ms {spread:22} x{1000 * baseline / median:.2f}")
