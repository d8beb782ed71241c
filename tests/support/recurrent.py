"""Recurrent layers by hand. A sequence has time as its first axis, and a cell gives new states."""

import contextlib
import functools
from collections import Counter

import numpy as np
import tensorflow as tf

from tests.support.graphs import (
    all_nodes,
    normal,
    of_x,
    rewrite,
    run,
    switch_merge_control_flow,
    weights,
)

DEPTH, WIDTH = 3, 4
SEQUENCES = (None, None, DEPTH)
STYLES = {"While": contextlib.nullcontext, "Switch": switch_merge_control_flow}


def _scaled(*shape, seed=0):
    return tf.constant(tf.get_static_value(weights(*shape, seed=seed)) / shape[0] ** 0.5)


def lstm(depth=DEPTH, width=WIDTH, *, spelling="two", peepholes=False, make=_scaled, squash=None):
    """With "two" products as Keras has, one of "joined" operands, or "eight", two for each gate."""
    squash, wide = squash or tf.sigmoid, 4 * width
    if spelling == "eight":
        shapes = (depth, width), (width, width), (width,)
        parts = [[make(*shape, seed=3 * n + m) for m, shape in enumerate(shapes)] for n in range(4)]
    elif spelling == "joined":
        parts = make(depth + width, wide), make(wide)
    else:
        parts = make(depth, wide), make(width, wide, seed=1), make(wide)
    peeps = [make(width, seed=20 + n) for n in range(3 * peepholes)]

    def cell(x, h, c):
        if spelling == "eight":
            i, f, g, o = (x @ w + b + h @ u for w, u, b in parts)
        elif spelling == "joined":  # As TensorFlow 1 has it, with another order of gates.
            i, g, f, o = tf.split(tf.nn.bias_add(tf.concat([x, h], 1) @ parts[0], parts[1]), 4, 1)
            f += 1.0
        else:
            i, f, g, o = tf.split(tf.nn.bias_add(x @ parts[0] + h @ parts[1], parts[2]), 4, 1)
        if peeps:
            i, f = i + peeps[0] * c, f + c * peeps[1]
        c = squash(f) * c + tf.tanh(g) * squash(i)
        return squash(o + peeps[2] * c if peeps else o) * tf.tanh(c), c

    cell.sizes = width, width
    return cell


def gru(depth=DEPTH, width=WIDTH, *, resets_after=True, make=_scaled):
    """Keras's by default, or else that of TensorFlow 1."""
    shapes = [(depth, 3 * width), (width, 3 * width), (3 * width,), (3 * width,)]
    if not resets_after:
        shapes = [(depth + width, 2 * width), (depth + width, width), (2 * width,), (width,)]
    w, u, b, d = (make(*shape, seed=n) for n, shape in enumerate(shapes))

    def cell(x, h):
        if resets_after:
            (xz, xr, xn), inner = tf.split(tf.nn.bias_add(x @ w, b), 3, 1), tf.nn.bias_add(h @ u, d)
            hz, hr, hn = (inner[:, n * width : (n + 1) * width] for n in range(3))
            z, new = tf.sigmoid(xz + hz), tf.tanh(xn + tf.sigmoid(xr + hr) * hn)
        else:
            r, z = tf.split(tf.sigmoid(tf.nn.bias_add(tf.concat([x, h], 1) @ w, b)), 2, 1)
            new = tf.tanh(tf.nn.bias_add(tf.concat([x, r * h], 1) @ u, d))
        return (z * h + (1 - z) * new,)

    cell.sizes = (width,)
    return cell


def simple(depth=DEPTH, width=WIDTH, *, make=_scaled):
    w, u, b = make(depth, width), make(width, width, seed=1), make(width)

    def cell(x, h):
        return (tf.tanh(tf.nn.bias_add(x @ w + h @ u, b)),)

    cell.sizes = (width,)
    return cell


def starts_for(cell, x):
    batch = tf.shape(x)[1] if x.shape[1] is None else x.shape[1]
    return [tf.fill([batch, size], (n + 1) / 4) for n, size in enumerate(cell.sizes)]


def recur(
    cell, x, *, starts=None, steps=None, keeps=None, filler=None, emit=None, read=None, goes_on=None
):
    """Gives the stacked outputs, and then the last states.

    Where `keeps(t)` is false a row's states stay, and its output is `filler` or else its state.
    """
    length = tf.shape(x)[0] if x.shape[0] is None else x.shape[0]
    limit = length if steps is None else steps
    read = read or tf.TensorArray(x.dtype, length, element_shape=x.shape[1:]).unstack(x).read

    def more(t, _, *states):
        return tf.logical_and(t < limit, goes_on(states[0])) if goes_on else t < limit

    def step(t, outputs, *old):
        new = cell(read(t), *old)
        output = new[0]
        if keeps:
            where = functools.partial(tf.where, keeps(t))
            output = where(output, old[0] if filler is None else filler)
            new = list(map(where, new, old))
        new = [
            tf.ensure_shape(n, o.shape) if n.shape != o.shape else n
            for n, o in zip(new, old, strict=True)
        ]
        return t + 1, outputs.write(t, emit(output) if emit else output), *new

    first = 0, tf.TensorArray(x.dtype, length), *(starts or starts_for(cell, x))
    _, outputs, *last = tf.compat.v1.while_loop(more, step, first)
    return outputs.stack(), *last


def unrolled(cell, x):
    states, outputs = starts_for(cell, x)[:1] * len(cell.sizes), []
    for row in tf.unstack(x):
        states = cell(row, *states)
        outputs.append(states[0])
    return tf.stack(outputs), *states


def joined(tensors):
    """All their values in one vector, after their shapes."""
    shapes = [tf.cast(tf.shape(tensor), tf.float32) for tensor in tensors]
    return tf.concat([*shapes, *(tf.reshape(tensor, [-1]) for tensor in tensors)], 0)


def loop_graph(function, shape=SEQUENCES, style="While"):
    with STYLES[style]():
        return of_x(function, shape)


def optimized(before, passes, **options):
    """After the passes that open a loop up, as `serving` has them."""
    opening = "repeat(upgrade_loops remove_identities fold_constants simplify_loops simplify prune)"
    return rewrite(before, f"{opening} {passes} prune", **{"outputs": ["y"], **options})


def assert_same_on(before, after, *shapes, depth=DEPTH):
    """By default on a long sequence, on one step, and on an empty batch."""
    for shape in shapes or ((11, 2), (1, 1), (3, 0)):
        x = normal(*shape, depth)
        expected, actual = (run(graph, "y:0", x=x) for graph in (before, after))
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def in_bodies(graph_def):
    """How often each op appears in the bodies of loops."""
    loops = (node for node in all_nodes(graph_def) if node.op.endswith("While"))
    names = {node.attr["body"].func.name for node in loops}
    bodies = (f for f in graph_def.library.function if f.signature.name in names)
    return Counter(node.op for body in bodies for node in body.node_def)


def variables_of(graph_def):
    """The number of each loop's variables."""
    return [len(n.attr["T"].list.type) for n in all_nodes(graph_def) if n.op.endswith("While")]
