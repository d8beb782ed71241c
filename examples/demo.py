"""Have a server rewrite a model for this machine, and time the gain. `make demo` runs this."""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

GRAPHWRIGHT = [sys.executable, "-m", "graphwright"]
SHAPE = (8, 128, 128, 3)
REWRITES = {
    "exact": ["-p", "serving", "--shape", f"image={','.join(map(str, SHAPE))}"],
    "lowered": ["-p", "lower_precision", "--sample", "images.npz", "--max-error", "2%"],
}
MEASURE = f"""
import sys, time, timeit
import numpy as np, tensorflow as tf

image = tf.constant(np.random.default_rng(1).uniform(0, 255, {SHAPE}), tf.float32)
start = time.perf_counter()
model = tf.saved_model.load(sys.argv[1])
call = lambda: model.signatures["serving_default"](image)
[output] = call().values()
first = time.perf_counter() - start
print(first, np.median(timeit.repeat(call, number=1, repeat=100)), *output.numpy().ravel())
"""


def export_model(folder: Path) -> None:
    """EfficientNetB0 with random weights, as a SavedModel, and a sample for it."""
    import keras

    keras.utils.set_random_seed(0)
    model = keras.applications.EfficientNetB0(input_shape=SHAPE[1:], weights=None)
    # Without real batch statistics, the outputs would barely respond to the inputs.
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    images = np.random.default_rng(0).uniform(0, 255, (16, *SHAPE[1:])).astype(np.float32)
    model(images, training=True)
    np.savez(folder / "images.npz", image=images)
    spec = keras.InputSpec(shape=model.input_shape, dtype="float32", name="image")
    model.export(folder / "stock", input_signature=[spec], verbose=False)


def measure(model: Path) -> tuple[float, float, np.ndarray]:
    """The seconds to the first result, those of a steady call, and the output."""
    printed = subprocess.run(
        [sys.executable, "-c", MEASURE, model], capture_output=True, check=True
    )
    first, steady, *output = map(float, printed.stdout.split())
    return first, steady, np.array(output)


def show_gains(folder: Path) -> None:
    print(f"\n{SHAPE[0]} new images, each model in a new process, with default settings:\n")
    print(f"{'First result':>25}{'Steady call':>20}{'RMS error':>12}")
    found = {name: measure(folder / name) for name in ("stock", *REWRITES)}
    stock_first, stock_steady, expected = found["stock"]
    for name, (first, steady, output) in found.items():
        error = np.linalg.norm(output - expected) / np.linalg.norm(expected)
        print(
            f"  {name:8}{first:6.2f} s {stock_first / first:5.1f}x"
            f"{1000 * steady:10.2f} ms {stock_steady / steady:5.1f}x{error:12.2%}"
        )


def main() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    serve = [*GRAPHWRIGHT, "serve", "--listen", "127.0.0.1:0", "--workers", "1"]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            export_model(Path(folder))
            address = server.stdout.readline().split()[2]
            for name, options in REWRITES.items():
                command = ["rewrite", "stock", "-o", name, *options, "--target", "host"]
                command += ["--server", address]
                print("\n$ graphwright", shlex.join(command), end="\n\n", flush=True)
                if status := subprocess.run([*GRAPHWRIGHT, *command], cwd=folder).returncode:
                    sys.exit(status)
        finally:
            server.terminate()
        server.wait()
        show_gains(Path(folder))


if __name__ == "__main__":
    main()
