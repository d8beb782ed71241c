"""A batch of 1,000 small models, verified, on one worker and on two, on a disk and on MinIO."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import tensorflow as tf

from tests.support.minio import running_minio
from tests.support.model_stores import files_in, save

MODELS = 1_000
MIB = 1 << 20


def measure(store: Path | str, output: Path | str, workers: int) -> float:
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
        f"--workers {workers}: exit status {driver.returncode} after {seconds:.1f} s, "
        "driver's peak MiB by each quarter: "
        f"{[max(memory[: len(memory) * quarter // 4]) for quarter in range(1, 5)]}",
        flush=True,
    )
    return seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as name, running_minio(scratch := Path(name)) as minio:
        for index in range(MODELS):
            save(
                scratch / f"in/{index}.pb",
                lambda x, n=index: tf.tanh(tf.identity(x) * tf.sqrt(1.0 + n)),
            )
        one, two = (measure(scratch / "in", scratch / f"out{count}", count) for count in (1, 2))
        print(f"Two workers are {one / two:.2f} times as fast as one.")
        os.environ.update(minio.environment())
        minio.fs.mkdir("store")
        minio.put("store/in", files_in(scratch / "in"))
        first, again = (measure("s3://store/in", "s3://store/out", 2) for _ in range(2))
    print(
        f"MinIO takes {first / two:.2f} times as long as a disk, and {again / two:.2f} to skip all."
    )


if __name__ == "__main__":
    main()
