"""What the training passes change: XLA's clusters, the number of writes, and the time of a step."""

import contextlib
import os
from collections.abc import Iterator

# TensorFlow reads this once, as it starts. Without it, it forms no clusters on a CPU.
os.environ["TF_XLA_FLAGS"] = "--tf_xla_cpu_global_jit"

import numpy as np
import tensorflow as tf

import graphwright
from benchmarks import steps
from benchmarks.timing import interleaved, show_speedups
from tests.support import corpus
from tests.support.graphs import build, of_x, placeholder, v1
from tests.support.replicas import graph_of, keras_step, writes

TOWERS = 8
REPLICAS = 8
READERS = 512


def rewritten(graph_def, pipeline):
    return graphwright.rewrite(graph_def, pipeline, verify="off").model


@contextlib.contextmanager
def session_on(graph_def, *, stock=False, jit=False, threads=2) -> Iterator[v1.Session]:
    config = v1.ConfigProto(intra_op_parallelism_threads=1, use_per_session_threads=True)
    config.inter_op_parallelism_threads = threads
    config.graph_options.rewrite_options.disable_meta_optimizer = not stock
    options = config.graph_options.optimizer_options
    options.opt_level = options.L1 if stock else options.L0
    options.global_jit_level = options.ON_1 if jit else options.OFF
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    with contextlib.closing(v1.Session(graph=graph, config=config)) as session:
        yield session


def towers_sharing_a_constant():
    """Separate towers, each cut in two by an op that XLA cannot compile."""
    scale = tf.constant(0.5)
    for index in range(TOWERS):
        value = placeholder(f"x{index}", (64,))
        for _ in range(2):
            for _ in range(4):
                value = tf.tanh(value) * scale
            value = tf.strings.to_number(tf.as_string(value))
        tf.identity(value, name=f"y{index}")


def clusters() -> None:
    feeds = {f"x{index}:0": np.ones(64) for index in range(TOWERS)}
    subjects = {
        "towers": (build(towers_sharing_a_constant), [f"y{i}:0" for i in range(TOWERS)], feeds)
    }
    if corpus.ROOT:
        content = (corpus.ROOT / "onnx__tensorflow-onnx/lstm.pb").read_bytes()
        feeds = {"X:0": np.ones((2, 784)), "keep_prob:0": 1}
        subjects["LSTM"] = v1.GraphDef.FromString(content), "output:0", feeds
    print("XLA clusters, without and with clone_constants")
    for name, (graph_def, fetches, feeds) in subjects.items():
        for stock in (True, False):
            counts = []
            for version in (graph_def, rewritten(graph_def, "clone_constants")):
                with session_on(version, stock=stock, jit=True) as session:
                    run = v1.RunMetadata()
                    session.run(fetches, feeds, v1.RunOptions(output_partition_graphs=True), run)
                counts.append(sum(n.op == "_XlaRun" for g in run.partition_graphs for n in g.node))
            print(f"  {name}, TensorFlow's optimizers {'on' if stock else 'off'}: {counts}")


def write_counts() -> None:
    before = graph_of(keras_step(REPLICAS))
    counts = [
        REPLICAS * len(writes(version, inside=True)) + len(writes(version, inside=False))
        for version in (before, rewritten(before, "training"))
    ]
    print(f"Writes in an Adam step on {REPLICAS} replicas, before and after hoisting: {counts}")


def time_steps(versions, shape, rounds) -> None:
    """`versions` gives each one's graph and number of threads."""
    x = np.ones(shape, np.float32)
    with contextlib.ExitStack() as stack:
        runs = {}
        for name, (graph_def, threads) in versions.items():
            session = stack.enter_context(session_on(graph_def, threads=threads))
            step = session.make_callable("y:0", ["x:0"])
            runs[name] = lambda step=step: step(x)
        show_speedups(interleaved(runs, rounds))


def break_even() -> None:
    """`cost_threshold` defaults to the least work for which a second thread gains a quarter."""
    for elements in (2**11, 2**13, 2**15, 2**17, 2**19):
        graph_def = of_x(lambda x: tf.stack([tf.tanh(x)[0] for _ in range(64)]), (elements,))
        print(f"64 independent ops of {elements:,} elements")
        time_steps({"1 thread": (graph_def, 1), "2 threads": (graph_def, 2)}, elements, 200)


def copies() -> None:
    before = of_x(lambda x: tf.add_n([tf.tanh(x * (i + 1.0)) for i in range(READERS)]), (64,))
    after = rewritten(before, "insert_tensor_copies(cost_threshold=1)")
    print(f"A step in which {READERS} ops read one tensor")
    time_steps({"As it was": (before, 2), "With copies": (after, 2)}, 64, 1000)


if __name__ == "__main__":
    clusters()
    write_counts()
    break_even()
    copies()
    del os.environ["TF_XLA_FLAGS"]  # The jobs run with default settings.
    steps.main()
