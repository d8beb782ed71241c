"""Start a server, send it a small model, and show what changed. `make demo` runs this."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

GRAPHWRIGHT = [sys.executable, "-m", "graphwright"]


def example_model() -> bytes:
    """Three dense layers that share their small constants, with a loss left over from training."""
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 64], name="features")
        floor, scale = tf.constant(0.0, name="floor"), tf.constant(0.125, name="scale")
        for layer in range(3):
            weights = tf.sin(tf.reshape(tf.range(64.0 * 64) + layer, [64, 64]))
            x = tf.maximum(x @ weights * scale, floor)
        scores = tf.nn.softmax(x, name="scores")
        labels = tf.compat.v1.placeholder(tf.float32, [None, 64], name="labels")
        tf.reduce_mean(tf.square(scores - labels), name="loss")
    return graph.as_graph_def().SerializeToString()


def main() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    serve = [*GRAPHWRIGHT, "serve", "--listen", "127.0.0.1:0"]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            Path(folder, "model.pb").write_bytes(example_model())
            address = server.stdout.readline().split()[2]
            rewrite = ["rewrite", "model.pb", "-o", "out.pb", "--outputs", "scores"]
            for command in (
                [*rewrite, "-p", "prune,clone_constants", "--server", address],
                ["diff", "model.pb", "out.pb", "--server", address],
            ):
                print("\n$ graphwright", *command, end="\n\n", flush=True)
                status = subprocess.run([*GRAPHWRIGHT, *command], cwd=folder).returncode
                if status > 1:
                    sys.exit(status)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
