"""The one generator of random graphs, for the fuzzer, the tests and the benchmarks."""

import contextlib
import random
from typing import NamedTuple

import tensorflow as tf

from tests.support.graphs import placeholder, switch_merge_control_flow, v1
from tests.support.random_layers import Layers


class RandomGraph(NamedTuple):
    graph_def: object
    """From `x` and the flag `training` to `y`. It may have `train`, and `init` for variables."""
    outputs: list
    """`y`, and any other results."""
    trains: bool
    needs_flag: bool
    values: dict
    """What each variable starts as, by its name."""
    kinds: set
    """What it has, for counting."""


def draw_graph(rng, shape, network, update=None, **allowed):
    """`network(layers, x)` gives the results, and `update(layers, y)` the writes of `train`.

    Half the graphs have Switch/Merge control flow. `allowed` is for `Layers`.
    """
    style = rng.choice(["Switch and Merge", "If and While"])
    control_flow = switch_merge_control_flow if "Switch" in style else contextlib.nullcontext
    with tf.Graph().as_default() as graph, control_flow():
        x, flag = placeholder("x", shape), placeholder("training", (), tf.bool)
        layers = Layers(rng, flag, **allowed)
        results = [tf.identity(y, name=f"y{n or ''}") for n, y in enumerate(network(layers, x))]
        if writes := update and update(layers, results[0]):
            tf.group(writes, name="train")
        if layers.values:
            v1.variables_initializer(v1.global_variables(), name="init")
    kinds = layers.kinds
    kinds |= {style} if kinds & {"branches", "loops", "writes in a branch"} else set()
    kinds |= {"training steps"} if writes else set()
    kinds |= {"unknown sizes"} if None in shape else set()
    graph_def = graph.as_graph_def(add_shapes=rng.random() < 0.2)
    names = [y.op.name for y in results]
    needs_flag = _is_needed(flag.op, results)
    return RandomGraph(graph_def, names, bool(writes), needs_flag, layers.values, kinds)


def random_graph(seed, *, stateful=False):
    """A GraphDef in which `x` and `y` are [?, 4]. If stateful, it also has `train` and `init`."""
    rng = random.Random(seed)

    def network(layers, x):
        y = layers.keeping_shape(x, rng.randint(3, 5), depth=2, nesting=2)
        return [y * layers.variable(layers.value(4)) if stateful else y]

    variables = rng.choice(["reference", "resource"]) if stateful else None
    update = _running_totals if stateful else None
    return draw_graph(
        rng, (None, 4), network, update, variables=variables, as_variables=0
    ).graph_def


def _running_totals(layers, y):
    [gain], total = v1.trainable_variables(), layers.variable(layers.value(4))
    with tf.control_dependencies([y]):
        return [gain.assign_sub(tf.reduce_mean(tf.tanh(y), 0) / 8), total.assign_add(y[0])]


def _is_needed(op, tensors):
    seen, pending = set(), [tensor.op for tensor in tensors]
    while pending:
        if (last := pending.pop()) not in seen:
            seen.add(last)
            pending += [*(tensor.op for tensor in last.inputs), *last.control_inputs]
    return op in seen
