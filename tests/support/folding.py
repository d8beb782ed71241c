"""Helpers for the tests of passes that rewrite values."""

import contextlib
from collections import Counter

import numpy as np
import tensorflow as tf

from tests.support.graphs import switch_merge_control_flow, v1, with_serving


def weights(*shape, seed=0):
    """A constant with values of both signs, none of them near zero."""
    rng = np.random.default_rng([seed, *shape])
    return tf.constant(rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], shape), tf.float32)


def applied(graph_def, name, **options):
    """The result of one pass and `prune`, verified unless the options say otherwise."""
    return with_serving(
        graph_def, f"{name} prune", **{"outputs": ["y"], "verify": "require", **options}
    )


def ops(graph_def):
    """How often each op that computes something appears, in functions too."""
    bodies = [graph_def.node, *(function.node_def for function in graph_def.library.function)]
    found = Counter(node.op for body in bodies for node in body)
    return {op: n for op, n in found.items() if op not in ("Const", "Identity", "Placeholder")}


def _branch(body, x):
    return tf.cond(tf.reduce_sum(x) > 0, lambda: body(x), lambda: -x)


def _loop(body, x):
    return v1.while_loop(lambda i, _: i < 2, lambda i, v: (i + 1, body(v)), [0, x])[1]


def _call(body, x):
    return tf.function(body, autograph=False)(x)


def _place(wrap, control_flow=contextlib.nullcontext):
    def place(body):
        def function(x):
            with control_flow():
                return wrap(body, x)

        return function

    return place


PLACES = {
    "call": _place(_call),
    "If": _place(_branch),
    "While": _place(_loop),
    "Switch branch": _place(_branch, switch_merge_control_flow),
    "Switch loop": _place(_loop, switch_merge_control_flow),
}
"""Each puts a function of `x` that keeps its shape inside one kind of control flow."""
