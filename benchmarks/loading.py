"""Loads and runs one model as its user would. `benchmarks.serving` starts it, and drives it.

Each line on its input asks for one step, and each answer is a line of JSON.
"""

import json
import sys
import time

import numpy as np
import psutil
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from benchmarks.timing import take_turn

TOKENS = 32


def made_up(name, spec):
    shape = [size or (TOKENS if axis else 1) for axis, size in enumerate(spec.shape)]
    rng = np.random.default_rng(0)
    if spec.dtype.is_floating:
        return tf.constant(rng.normal(size=shape), spec.dtype)
    return tf.constant(
        np.ones(shape) if "mask" in name else rng.integers(1000, 20000, shape), spec.dtype
    )


def answer(value):
    """Gives whether another step is asked for."""
    print(json.dumps(value), flush=True)
    return bool(sys.stdin.readline())


def load_saved_model(path):
    model = tf.saved_model.load(path)
    specs = model.signatures["serving_default"].structured_input_signature[1]
    inputs = {key: made_up(key, spec) for key, spec in specs.items()}
    return lambda **given: model.signatures["serving_default"](**given), inputs


def load_tflite(path):
    runner = Interpreter(path).get_signature_runner("serving_default")
    specs = {
        key: tf.TensorSpec(
            [size if size > 0 else None for size in port["shape_signature"]], port["dtype"]
        )
        for key, port in runner.get_input_details().items()
    }
    return runner, {key: made_up(key, spec).numpy() for key, spec in specs.items()}


def main(path):
    tf.add(1, 1)  # The first op starts TensorFlow itself, whatever the model.
    idle = psutil.Process().memory_info().rss
    answer("ready")
    start = time.perf_counter()
    signature, inputs = (load_tflite if path.endswith(".tflite") else load_saved_model)(path)
    [first] = map(np.asarray, signature(**inputs).values())
    started = time.perf_counter() - start
    for _ in range(5):
        signature(**inputs)
    memory = psutil.Process().memory_info().rss - idle
    is_asked = answer([started, memory, first.ravel()[:1000].tolist()])
    while is_asked:
        is_asked = answer(take_turn(lambda: signature(**inputs), least_calls=3))


if __name__ == "__main__":
    main(sys.argv[1])
