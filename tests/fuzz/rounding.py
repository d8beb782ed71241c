"""The reference for a lossy result: the exact result, with the same rounded weights as constants.

Plain TensorFlow widens each weight, and none may have moved by more than its pass promises.
"""

import numpy as np
import tensorflow as tf

from tests.support.graphs import v1

ROUNDINGS = {
    # Zero is on the grid, which costs one of its 255 steps.
    "quantize_weights(minimum_size=4)": lambda old: np.ptp(old) / 254 / 2,
    "quantize_weights(minimum_size=4, per_channel=false)": lambda old: np.ptp(old) / 254 / 2,
    "quantize_weights(minimum_size=4, dtype=float16)": lambda old: abs(old) * 2**-11,
    "round_weights(num_steps=16)": lambda old: np.ptp(old) / 16 / 2,
}
"""Each pass, and how far it may move the elements of a weight."""


class TooFarError(Exception):
    pass


def with_rounding_of(exact, lossy, rounding):
    reference = v1.GraphDef.FromString(exact)
    rounded = _bodies(v1.GraphDef.FromString(lossy))
    for scope, nodes in _bodies(reference).items():
        for name, node in nodes.items():
            if node.op != "Const" or node.attr["dtype"].type != tf.float32:
                continue
            old, new = _value(name, nodes), _value(name, rounded[scope])
            if np.array_equal(old, new, equal_nan=True):
                continue
            allowed = ROUNDINGS[rounding](old) + abs(old).max() * 2**-16
            if new.shape != old.shape or not np.all(abs(new - old) <= allowed):
                raise TooFarError(f"the weight {name} has moved by more than half a step")
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(new))
    return reference.SerializeToString()


def _bodies(graph_def):
    bodies = {function.signature.name: function.node_def for function in graph_def.library.function}
    bodies[""] = graph_def.node
    return {scope: {node.name: node for node in nodes} for scope, nodes in bodies.items()}


def _value(name, nodes):
    node = nodes[name.partition(":")[0]]
    if node.op == "Const":
        return tf.make_ndarray(node.attr["value"].tensor)
    stored, *ends = (_value(source, nodes) for source in node.input if source[0] != "^")
    if node.op == "Cast":
        return stored.astype(np.float32)
    axis = node.attr["axis"].i if "axis" in node.attr else None
    quantized, mode = tf.bitcast(stored.view(np.uint8), tf.quint8), node.attr["mode"].s
    return tf.quantization.dequantize(quantized, *ends, mode, axis=axis).numpy()
