"""Ways in which a graph's file goes wrong."""

import numpy as np
import tensorflow as tf


def damaged(graph_def, rng):
    """The bytes of the graph with one fault, which TensorFlow may or may not put up with."""
    content = graph_def.SerializeToString()
    if rng.random() < 0.1:
        place = rng.randrange(len(content))
        rest = bytes([content[place] ^ 1 << rng.randrange(8)]) + content[place + 1 :]
        return content[:place] + rng.choice([b"", rest, rest])
    bodies = [graph_def.node] * 3 + [f.node_def for f in graph_def.library.function if f.node_def]
    while graph_def.SerializeToString() == content:
        nodes = rng.choice(bodies)
        rng.choice(_FAULTS)(rng.choice(nodes), nodes, rng)
    return graph_def.SerializeToString()


def _remove(node, nodes, rng):
    nodes.remove(node)


def _rename(node, nodes, rng):
    node.name = rng.choice([rng.choice(nodes).name, "", "a b"])


def _change_op(node, nodes, rng):
    node.op = rng.choice([rng.choice(nodes).op, "Merge", "Switch", "Identity", "NoSuchOp"])


def _change_inputs(node, nodes, rng):
    other, inputs = rng.choice(nodes), list(node.input)
    stray = rng.choice([other.name, f"^{other.name}", f"{other.name}:1", *other.input])
    start = rng.randint(0, len(inputs))
    inputs[start : start + rng.randint(0, 1)] = [stray] * rng.randint(0, 1)
    node.input[:] = inputs


def _change_attribute(node, nodes, rng):
    if not node.attr:
        return
    name = rng.choice(sorted(node.attr))
    value = node.attr[name]
    rng.choice(
        [
            lambda: node.attr.pop(name),
            lambda: setattr(value, "i", rng.choice([-1, 0, 7])),
            lambda: setattr(value, "type", rng.choice([0, 2, 3, 7, 20, 101])),
            lambda: setattr(value, "s", b"other"),
            lambda: value.list.i.extend([0, -1][: rng.randint(1, 2)]),
            lambda: setattr(value.func, "name", "missing"),
        ]
    )()


def _change_constant(node, nodes, rng):
    if node.op != "Const":
        return
    tensor = node.attr["value"].tensor
    value = tf.make_ndarray(tensor)
    if value.dtype.kind not in "if" or rng.random() < 0.25:
        tensor.tensor_shape.dim.add(size=rng.choice([-1, 0, 3]))
    else:
        others = [value[None], value.ravel()[:0], value.ravel()[:1], -value - 1, value * 0]
        tensor.CopyFrom(tf.make_tensor_proto(np.asarray(rng.choice(others), value.dtype)))


_FAULTS = (
    _remove,
    _rename,
    _change_op,
    *[_change_inputs, _change_attribute] * 3,
    *[_change_constant] * 12,
)
