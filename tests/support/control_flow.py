"""A function of `x` inside each kind of control flow."""

import contextlib

import tensorflow as tf

from tests.support.graphs import switch_merge_control_flow, v1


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
