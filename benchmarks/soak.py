"""Two replicas on loopback under mixed requests, while workers are killed and one replica restarts.

Each answer is held against that of an undisturbed local call. It exits with 1 if any differs.
"""

import argparse
import collections
import contextlib
import itertools
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import psutil
import tensorflow as tf

import graphwright
from benchmarks.server import MIB, memory_of, wait_until_settled
from graphwright._client.local import LocalBackend
from graphwright._client.remote import RemoteBackend
from graphwright_rewriters.options import Options
from tests.support.damage import damaged
from tests.support.graphs import of_x
from tests.support.random_graphs import random_graph
from tests.support.servers import server_process

CLIENTS, MODELS, DAMAGED_MODELS = 16, 20, 200
KILL_SECONDS = 4
RESTARTS = SAMPLES = 10
FLAGS = ("--workers", 1, "--cache", 16)
SHARES = {"rewrite": 45, "verified": 4, "inspect": 20, "diff": 20, "large": 1, "damaged": 10}
LOST = ("SERVER_UNAVAILABLE", "WORKER_CRASHED", "DEADLINE_EXCEEDED", "QUEUE_FULL")


class Request(NamedTuple):
    kind: str
    model: bytes
    pipeline: str = ""


def requests_by_kind():
    sound = [random_graph(seed).SerializeToString() for seed in range(MODELS)]
    broken = [
        damaged(random_graph(seed % MODELS), random.Random(seed)) for seed in range(DAMAGED_MODELS)
    ]
    large = of_x(lambda x: x + tf.reduce_sum(np.arange(1_500_000, dtype=np.float32)))
    models = dict.fromkeys(SHARES, sound) | {
        "damaged": broken,
        "large": [large.SerializeToString()],
    }
    return {
        kind: [Request(kind, m, p) for m in models[kind] for p in ("inference", "training")]
        for kind in SHARES
    }


def answer(backend, request, name="model", progress=None):
    """All of an answer that does not depend on the file's name or on the time."""
    files = {name: request.model}
    try:
        if request.kind == "inspect":
            return backend.inspect(files, Options()).totals
        if request.kind == "diff":
            return backend.diff(files, files, Options())
        verify = "require" if request.kind == "verified" else "off"
        options = Options(pipeline=request.pipeline, verify=verify)
        result, report = backend.rewrite(files, options, progress)
        return [bytes(content) for content in result.values()], report.verification.verdict
    except graphwright.GraphwrightError as error:
        if error.reason in LOST:
            print(error, flush=True)
        return error.reason


class Cluster:
    """One replica runs throughout, so that its memory can be followed."""

    def __init__(self, stack):
        self.steady = stack.enter_context(server_process(*FLAGS))
        self._restarts = stack.enter_context(contextlib.ExitStack())
        self.restarted = self._restarts.enter_context(server_process(*FLAGS))
        self.address = f"{self.steady.address},{self.restarted.address}"
        self.faults = collections.Counter()

    def disturb(self, share_done, ended):
        rng, signals = random.Random(0), itertools.cycle([signal.SIGTERM, signal.SIGKILL])
        restarts = 0
        while not ended.wait(KILL_SECONDS):
            if share_done() * RESTARTS > restarts + 0.5:
                self.restarted.process.send_signal(number := next(signals))
                self._restarts.close()
                again = server_process(*FLAGS, listen=self.restarted.address)
                self.restarted = self._restarts.enter_context(again)
                self.faults[f"restarts by {number.name}"] += 1
                restarts += 1
            for worker in rng.choice([self.steady, self.restarted]).workers():
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.kill()
                    self.faults["workers killed"] += 1


def main(count):
    requests, local = requests_by_kind(), LocalBackend(will_verify=True)
    expected = {request: answer(local, request) for kind in requests.values() for request in kind}
    outcomes, memory, ended = [], [], threading.Event()

    def send(client, indices):
        for index in indices:
            rng = random.Random(index)
            [kind] = rng.choices(list(SHARES), list(SHARES.values()))
            request = rng.choice(requests[kind])
            # A new name misses the cache, and a request for progress makes a stream.
            name = "model" if rng.random() < 0.1 else f"model {index}"
            got = answer(client, request, name, len if rng.random() < 0.3 else None)
            if got == expected[request]:
                outcomes.append("right, and an error" if isinstance(got, str) else "right")
            else:
                outcomes.append("lost" if got in LOST else "wrong")
                print(f"Request {index} ({kind}): {got!r:.200}", flush=True)

    def measure():
        server = psutil.Process(cluster.steady.process.pid)
        while not ended.wait(1):
            part = len(outcomes) * SAMPLES // (count + 1)
            own = server.memory_info().rss // MIB, server.num_fds()
            memory.append((part, memory_of(cluster.steady) // MIB, *own))

    with contextlib.ExitStack() as stack:
        cluster = Cluster(stack)
        wait_until_settled(cluster.steady)
        threads = stack.enter_context(ThreadPoolExecutor(CLIENTS + 2))
        stack.callback(ended.set)
        clients = [RemoteBackend(cluster.address) for _ in range(CLIENTS)]
        start = time.perf_counter()
        others = [
            threads.submit(cluster.disturb, lambda: len(outcomes) / count, ended),
            threads.submit(measure),
        ]
        list(threads.map(send, clients, (range(n, count, CLIENTS) for n in range(CLIENTS))))
        seconds = time.perf_counter() - start
        ended.set()
        for other in others:
            other.result()
        hits = cluster.steady.metric("cache_lookups_total", result="hit")
        lookups = cluster.steady.metric("cache_lookups_total")
    tally = collections.Counter(outcomes)
    print(f"{len(outcomes):,} requests in {seconds:.0f} s: {dict(tally)}; {dict(cluster.faults)}")
    print(f"The steady replica had {lookups:,.0f}, and its cache answered {hits / lookups:.1%}.")
    for column, title in enumerate(("All its processes, MiB", "Its server, MiB", "Descriptors"), 1):
        parts = itertools.groupby(memory, key=lambda sample: sample[0])
        print(f"{title}, most in each tenth:", [max(s[column] for s in p) for _, p in parts])
    return bool(tally["wrong"] or tally["lost"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    sys.exit(main(parser.parse_args().requests))
