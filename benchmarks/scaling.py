"""How time and memory grow with the size of a graph. Each run has a process of its own."""

import multiprocessing
import os
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

SIZES = (10_000, 100_000, 1_000_000)
REPEATS = 5
PIPELINE = "prune clone_constants"


def chain(size: int) -> bytes:
    """One chain, in which every fifth node shares a constant and every tenth is dead."""
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        tf.compat.v1.placeholder(tf.float32, [4], name="n0")
        tf.constant(0.5, name="half")
    graph_def = graph.as_graph_def()
    last = "n0"
    for index in range(1, size):
        op, inputs = ("AddV2", [last, "half"]) if index % 5 == 0 else ("Tanh", [last])
        node = graph_def.node.add(name=f"n{index}", op=op, input=inputs)
        node.attr["T"].type = tf.float32.as_datatype_enum
        last = last if index % 10 == 1 else node.name
    return graph_def.SerializeToString()


def measure(model: bytes, warm_up: bytes, output: str) -> tuple[float, float]:
    """Seconds, and peak megabytes above idle."""
    import graphwright

    graphwright.rewrite(warm_up, PIPELINE, verify="off")
    idle = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start = time.perf_counter()
    graphwright.rewrite(model, PIPELINE, outputs=[output], verify="off")
    seconds = time.perf_counter() - start
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - idle) / 1024


def main() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        models = {size: pool.submit(chain, size).result() for size in (10, *SIZES)}
        runs = {size: [] for size in SIZES}
        for size in SIZES * REPEATS:
            job = pool.submit(measure, models[size], models[10], f"n{size - 1}")
            runs[size].append(job.result())
    previous = None
    for size in SIZES:
        seconds, megabytes = map(statistics.median, zip(*runs[size], strict=True))
        line = f"{size:>9,} nodes  {seconds:6.2f} s  {megabytes:7.0f} MB"
        if previous:
            line += f"  x{seconds / previous[0]:.1f} time  x{megabytes / previous[1]:.1f} memory"
        print(line)
        previous = seconds, megabytes


if __name__ == "__main__":
    main()
