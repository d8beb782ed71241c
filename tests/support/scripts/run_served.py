"""Hold rewritten models against their originals, in whichever TensorFlow runs this.

The arguments are pairs: an original SavedModel, and a SavedModel or frozen graph made from it.
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

from tests.support import c_loader


def made_up(name, spec, open_size):
    shape = [size or open_size for size in spec.shape]
    if spec.dtype.is_floating:
        return np.random.default_rng(0).normal(size=shape).astype(np.float32)
    return np.random.default_rng(0).integers(1, 2 if "mask" in name else 9000, shape, np.int32)


def from_frozen(path, signature, inputs):
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(path.read_bytes()), name="")
        session.run([op for op in graph.get_operations() if op.name == "graphwright_init"])
        feeds = {signature.inputs[name].name: value for name, value in inputs.items()}
        return session.run({name: info.name for name, info in signature.outputs.items()}, feeds)


def answers(original, result, inputs):
    if result.is_file():
        yield from_frozen(result, c_loader.Loaded(original).signatures["serving_default"], inputs)
        return
    model = tf.saved_model.load(str(result))
    yield model.signatures["serving_default"](**{k: tf.constant(v) for k, v in inputs.items()})
    protos = {name: tf.make_tensor_proto(value) for name, value in inputs.items()}
    yield c_loader.Loaded(result).run("serving_default", protos)


paths = list(map(Path, sys.argv[1:]))
for original, result in zip(paths[::2], paths[1::2], strict=True):
    print(result, flush=True)
    model = tf.saved_model.load(str(original))
    stock = model.signatures["serving_default"]
    specs = stock.structured_input_signature[1]
    # A recurrent layer has another form for a large batch.
    for size in (3, 19) if original.name == "recurrent" else (3,):
        inputs = {name: made_up(name, spec, size) for name, spec in specs.items()}
        expected = stock(**{name: tf.constant(value) for name, value in inputs.items()})
        for answer in answers(original, result, inputs):
            for name, value in expected.items():
                np.testing.assert_allclose(answer[name], value, atol=1e-4 * np.abs(value).max())
