"""How the time and the memory of `inference` grow with a graph. Each run has a new process."""

import gc
import itertools
import multiprocessing
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import models
from benchmarks.timing import show_header, show_row, speedup, spread
from graphwright_rewriters import engine
from graphwright_rewriters.options import Options
from graphwright_rewriters.support import memory

SIZES = (10_000, 100_000, 1_000_000)
# At the largest size the peers are left out: Grappler's time grows faster than the graph.
PEER_SIZES = SIZES[:2]
ROUNDS = 3
MIB = 1 << 20


def ours(model):
    """What a worker does, but here, where its peak can be read."""
    options = Options(pipeline="inference", outputs=model.outputs, verify="off")

    def run():
        files, _ = engine.rewrite({"model.pb": model.graph_def.SerializeToString()}, options)
        return type(model.graph_def).FromString(bytes(files["model.pb"]))

    return run


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(prepare, model):
    """The seconds of a warm run, and its peak memory above that of the idle process."""
    prepare(models.generated(100))()
    run = prepare(model)
    gc.collect()
    memory.give_back()  # Or the run would use free memory that counts as idle.
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    idle, start = resident_bytes("VmRSS"), time.perf_counter()
    run()
    return time.perf_counter() - start, resident_bytes("VmHWM") - idle


def memory_cells(model, peak):
    allowance = 4 * model.graph_def.ByteSize() + 2048 * len(model.graph_def.node)
    return f"{peak / MIB:,.0f}", peak / allowance


def show_growth(pool):
    graphs = {size: models.generated(size) for size in SIZES}
    peers = models.grappler, models.optimize_for_inference
    cases = [(tool, size) for size in SIZES for tool in (ours, *peers * (size in PEER_SIZES))]
    seconds, peaks = ({case: [] for case in cases} for _ in range(2))
    for tool, size in cases * ROUNDS:
        taken, peak = pool.submit(measure, tool, graphs[size]).result()
        seconds[tool, size].append(taken)
        peaks[tool, size].append(peak)
    show_header(
        *("Nodes", "Grappler, ms", "`optimize_for_inference`, ms", "Ours, ms", "Times faster"),
        *("Grappler's peak, MiB", "Our peak, MiB", "Share of the allowance"),
    )
    for size in SIZES:
        times = [spread(seconds[tool, size]) if size in PEER_SIZES else "" for tool in peers]
        ratio = stock_peak = ""
        if size in PEER_SIZES:
            ratio = speedup(seconds[models.grappler, size], seconds[ours, size])
            stock_peak = f"{statistics.median(peaks[models.grappler, size]) / MIB:,.0f}"
        cells = memory_cells(graphs[size], statistics.median(peaks[ours, size]))
        show_row(f"{size:,}", *times, spread(seconds[ours, size]), ratio, stock_peak, *cells)
    for small, large in itertools.pairwise(SIZES):
        more_time, more_memory = (
            speedup(found[ours, large], found[ours, small]) for found in (seconds, peaks)
        )
        print(f"To {large:,} nodes: {more_time:.1f} times the time, {more_memory:.1f} the memory")


def show_weights(pool):
    show_header("Model", "MiB", "Grappler's peak, MiB", "Our peak, MiB", "Share of the allowance")
    for model in models.all_models():
        if (size := model.graph_def.ByteSize()) > 10 * MIB:
            stock, peak = (
                pool.submit(measure, f, model).result()[1] for f in (models.grappler, ours)
            )
            show_row(model.name, round(size / MIB), round(stock / MIB), *memory_cells(model, peak))


def main():
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        show_growth(pool)
        show_weights(pool)


if __name__ == "__main__":
    main()
