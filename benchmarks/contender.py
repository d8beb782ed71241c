"""One model in one runtime: RUNTIME MODEL. `benchmarks.peers` starts it, and drives it.

Each line on its input is a request's file, and the file for its output or else null, to have it
timed. Each answer is a line of JSON. A peer's environment has none of our packages.
"""

import functools
import json
import os
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.timing import take_turn

# By default the peers count physical cores, and TensorFlow takes every thread.
THREADS = len(os.sched_getaffinity(0))


def tensorflow():
    import tensorflow as tf

    tf.add(1, 1)  # The first op starts TensorFlow itself, whatever the model.

    def load_graph(path):
        """Its output is the one node that nothing reads."""
        graph_def = tf.compat.v1.GraphDef.FromString(Path(path).read_bytes())
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(graph_def, name="")
        used = {source.strip("^").partition(":")[0] for n in graph_def.node for source in n.input}
        ends = (n for n in graph_def.node if n.input and n.name not in used)
        session, output = tf.compat.v1.Session(graph=graph), f"{next(ends).name}:0"
        return lambda inputs: session.run(output, {f"{k}:0": v for k, v in inputs.items()})

    def load(path):
        if path.endswith(".pb"):
            return load_graph(path)
        model = tf.saved_model.load(path)

        def call(inputs):
            tensors = {key: tf.constant(value) for key, value in inputs.items()}
            return _first(model.signatures["serving_default"](**tensors)).numpy()

        return call

    return load


def litert():
    from ai_edge_litert.interpreter import Interpreter

    def load(path):
        run = Interpreter(path, num_threads=THREADS).get_signature_runner("serving_default")
        return lambda inputs: _first(run(**inputs))

    return load


def _first(outputs):
    return outputs[min(outputs)]


def onnx_runtime():
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS

    def load(path):
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        return lambda inputs: session.run(None, inputs)[0]

    return load


def open_vino(**settings):
    import openvino

    core = openvino.Core()
    settings |= {"INFERENCE_NUM_THREADS": THREADS, "ENABLE_HYPER_THREADING": True}

    def load(path):
        model = core.compile_model(path, "CPU", settings | {"ENABLE_CPU_PINNING": False})
        return lambda inputs: model(inputs)[0]

    return load


RUNTIMES = {
    "tensorflow": tensorflow,
    "litert": litert,
    "onnxruntime": onnx_runtime,
    "openvino-float32": functools.partial(open_vino, INFERENCE_PRECISION_HINT="f32"),
    "openvino": open_vino,
}


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def main(runtime, path):
    load = functools.cache(RUNTIMES[runtime]())
    idle = resident_bytes()
    print(json.dumps("ready"), flush=True)
    for request, output in map(json.loads, sys.stdin):
        inputs, start = dict(np.load(request)), time.perf_counter()
        call = functools.partial(load(path), inputs)
        if output:
            result = call()
            seconds = time.perf_counter() - start
            np.save(output, result)
        else:
            seconds = take_turn(call)
        print(json.dumps([seconds, resident_bytes() - idle]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
