"""A batch of 1,000 small models, verified, on one worker and on two."""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import tensorflow as tf

from tests.graphs import of_x

MODELS = 1_000
MIB = 1 << 20


def measure(store: Path, output: Path, workers: int) -> float:
    command = [sys.executable, "-m", "graphwright", "batch", store, "-o", output]
    command += ["-p", "inference", "--verify", "require", "--workers", str(workers)]
    memory = []
    start = time.perf_counter()
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as driver:
        while driver.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                memory.append(driver.memory_info().rss // MIB)
            time.sleep(0.25)
    seconds = time.perf_counter() - start
    print(
        f"--workers {workers}: {len(list(output.glob('*.pb')))} models in {seconds:.1f} s, "
        "driver's peak MiB by each quarter: "
        f"{[max(memory[: len(memory) * quarter // 4]) for quarter in range(1, 5)]}",
        flush=True,
    )
    return seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        store = Path(scratch, "store")
        store.mkdir()
        for index in range(MODELS):
            model = of_x(lambda x, index=index: tf.tanh(tf.identity(x) * tf.sqrt(1.0 + index)))
            (store / f"{index}.pb").write_bytes(model.SerializeToString())
        one, two = (measure(store, Path(scratch, f"out{count}"), count) for count in (1, 2))
    print(f"Two workers are {one / two:.2f} times as fast as one.")


if __name__ == "__main__":
    main()
