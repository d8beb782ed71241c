"""A real server on loopback: a bounded load of mixed requests, and one model of 1 GB."""

import contextlib
import itertools
import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import tensorflow as tf

import graphwright
from benchmarks.memory import memory_of as summed_memory
from tests.support.graphs import EQUIVALENT, of_x
from tests.support.keras_models import node_count
from tests.support.random_graphs import random_graph
from tests.support.servers import server_process

REQUESTS = 2_000
CLIENTS = 32
MODELS = 20
MAX_NODES = 200
MIB = 1 << 20


def memory_of(server) -> int:
    """The server's own, its workers' and theirs. What they share counts once."""
    root = psutil.Process(server.process.pid)
    _, held = summed_memory([root, *root.children(recursive=True)])
    return held


def wait_until_settled(server) -> int:
    """Workers go on to start their checkers after the server listens."""
    previous = 0
    while (now := memory_of(server)) > previous + MIB:
        previous = now
        time.sleep(2)
    return now


def small_models():
    """They have about 110 nodes on average. TensorFlow itself fails on a few that are drawn."""
    for graph_def in map(random_graph, itertools.count()):
        is_small = node_count(graph_def) <= MAX_NODES
        if is_small and graphwright.verify(graph_def, graph_def).verdict == EQUIVALENT:
            yield graph_def.SerializeToString()


def load() -> None:
    models = list(itertools.islice(small_models(), MODELS))
    pipelines = ("inference", "training")
    graphwright.rewrite(models[0], "inference", verify="off")
    start = time.perf_counter()
    expected = {
        (m, p): graphwright.rewrite(m, p, verify="off").model for m in models for p in pipelines
    }
    local_seconds = (time.perf_counter() - start) / len(expected)

    def call(client, rng) -> bool:
        model, pipeline, kind = rng.choice(models), rng.choice(pipelines), rng.random()
        if kind < 0.7:
            verify = "require" if kind < 0.1 else "off"
            return client.rewrite(model, pipeline, verify=verify).model == expected[model, pipeline]
        if kind < 0.8:
            return client.inspect(model).totals.bytes == len(model)
        if kind < 0.9:
            return client.diff(model, model).identical
        try:
            client.rewrite(model, outputs="absent")
        except graphwright.InvalidInputError as error:
            return error.reason == "UNKNOWN_OUTPUT"
        return False

    def timed(index: int) -> tuple[float, bool]:
        begun = time.perf_counter()
        is_right = call(clients[index % CLIENTS], random.Random(index))
        if index % (REQUESTS // 4) == REQUESTS // 4 - 1:
            memory.append(memory_of(server) // MIB)
        return time.perf_counter() - begun, is_right

    # With the cache off, every request is worked out, but for equal ones that arrive together.
    with server_process("--workers", 2, "--cache", 0) as server, contextlib.ExitStack() as stack:
        clients = [stack.enter_context(graphwright.Client(server.address)) for _ in range(CLIENTS)]
        memory = [wait_until_settled(server) // MIB]
        start = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as threads:
            latencies, outcomes = zip(*threads.map(timed, range(REQUESTS)), strict=True)
        seconds = time.perf_counter() - start
    cuts = statistics.quantiles(latencies, n=100)
    print(f"{sum(outcomes):,} of {REQUESTS:,} answers right, {REQUESTS / seconds:.0f} a second")
    print(f"  local calls, one at a time, rewrite {1 / local_seconds:.0f} a second")
    print("  latency:", ", ".join(f"p{p} {1000 * cuts[p - 1]:.0f} ms" for p in (50, 90, 99)))
    print(f"  memory in MiB, idle and after each quarter: {memory}")


def large_model() -> None:
    def layers(x):
        for seed in range(10):
            x = x @ tf.constant(np.full((5_000, 5_000), seed, np.float32))
        return x

    model = of_x(layers, (None, 5_000)).SerializeToString(deterministic=True)
    with server_process() as server, graphwright.Client(server.address) as client:
        idle = peak = wait_until_settled(server)
        done = threading.Event()

        def watch() -> None:
            nonlocal peak
            while not done.wait(0.02):
                peak = max(peak, memory_of(server))

        (watcher := threading.Thread(target=watch)).start()
        start = time.perf_counter()
        try:
            assert client.rewrite(model, verify="off").model == model
        finally:
            done.set()
            watcher.join()
    print(f"{len(model):,} bytes there and back in {time.perf_counter() - start:.0f} s")
    print(f"  peak memory above idle: {(peak - idle) / len(model):.1f} times the model")


if __name__ == "__main__":
    load()
    large_model()
