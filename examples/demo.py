"""Have a server rewrite and verify a model, and time both. `make demo` runs this."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

GRAPHWRIGHT = [sys.executable, "-m", "graphwright"]
FIRST_RESULT = """
import sys, time
import tensorflow as tf

image = tf.random.normal([1, 96, 96, 3])
start = time.perf_counter()
model = tf.saved_model.load(sys.argv[1])
model.signatures["serving_default"](image)
print(time.perf_counter() - start)
"""


def export_model(folder: Path) -> None:
    """MobileNetV2 with random weights, as a SavedModel."""
    import keras
    import numpy as np

    keras.utils.set_random_seed(0)
    model = keras.applications.MobileNetV2(input_shape=(96, 96, 3), weights=None)
    # Without real batch statistics, the outputs would barely respond to the inputs.
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(np.random.default_rng(0).normal(size=(16, 96, 96, 3)), training=True)
    model.export(folder, verbose=False)


def seconds_to_first_result(model: Path) -> float:
    """In a new process, with default settings."""
    command = [sys.executable, "-c", FIRST_RESULT, model]
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


def main() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    serve = [*GRAPHWRIGHT, "serve", "--listen", "127.0.0.1:0", "--workers", "1"]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            export_model(Path(folder, "mobilenet"))
            address = server.stdout.readline().split()[2]
            command = f"rewrite mobilenet -o served -p serving --server {address}".split()
            print("\n$ graphwright", *command, end="\n\n", flush=True)
            if status := subprocess.run([*GRAPHWRIGHT, *command], cwd=folder).returncode:
                sys.exit(status)
        finally:
            server.terminate()
        server.wait()
        print("\nFrom tf.saved_model.load to the first result, in a new process:")
        for name in ("mobilenet", "served"):
            print(f"  {name:10} {seconds_to_first_result(Path(folder, name)):.2f} s", flush=True)


if __name__ == "__main__":
    main()
