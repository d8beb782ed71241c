"""Timing several things in turns, so that a noisy machine slows them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping

TURN_SECONDS = 0.15


def take_turn(run: Callable[[], object], least_calls: int = 1) -> float:
    """The median seconds of the calls that fill one turn."""
    times: list[float] = []
    while len(times) < least_calls or sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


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


def spread(seconds: list[float]) -> str:
    """The median in milliseconds, and half the distance between the quartiles as a share of it."""
    low, median, high = statistics.quantiles(seconds, method="inclusive")
    digits = 0 if median >= 0.1 else 1 if median >= 0.01 else 2
    return f"{1000 * median:,.{digits}f} ±{(high - low) / 2 / median:.0%}"


def speedup(baseline: list[float], seconds: list[float]) -> float:
    """The median of the ratios within each round, which a slow spell leaves alone."""
    return statistics.median(old / new for old, new in zip(baseline, seconds, strict=True))


def show_row(*cells: object) -> None:
    """Print one row of a Markdown table."""
    shown = (f"{cell:.2f}" if isinstance(cell, float) else cell for cell in cells)
    print("|", " | ".join(map(str, shown)), "|", flush=True)


def show_header(*titles: str) -> None:
    print()
    show_row(*titles)
    show_row(*["---"] * len(titles))
