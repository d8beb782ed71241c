"""For each seed, a graph, a request to rewrite it, and the runs that its user would make."""

import contextlib
import random
import re
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from tests.fuzz.damage import damaged
from tests.fuzz.judge import Step
from tests.fuzz.layers import Layers
from tests.support.graphs import placeholder, switch_merge_control_flow, v1
from tests.support.passes import EXACT_PASSES

_MAX_DRAWS = 8
_SETUP = re.compile(r"init$|v\d+/(Initializer|initial_value|Assign$)")


@dataclass
class Case:
    content: bytes
    pipeline: str
    outputs: list
    checkpoint: dict
    """The variables' values, if they are to be frozen. Otherwise `init` is among the outputs."""
    pinned: bool | None
    steps: list
    kinds: set
    """What it has, for counting."""


def case_for(seed):
    rng = random.Random(seed)
    for _ in range(_MAX_DRAWS):
        # TensorFlow refuses to build some layers on an empty tensor.
        with contextlib.suppress(ValueError):
            return _draw(rng)
    return _draw(rng)


def _draw(rng):
    style = rng.choice(["Switch and Merge", "If and While"])
    variables = rng.choice([None, "reference", "resource"])
    trains = bool(variables) and rng.random() < 0.25
    sizes = [
        rng.choice([None, None, None, 1, 3, 5, 0][: 6 + (rng.random() < 0.2)])
        for _ in range(rng.choice([1, 1, 2, 3, 3]))
    ]
    shape = (*sizes, rng.choice([2, 4, 4]))
    control_flow = switch_merge_control_flow if "Switch" in style else contextlib.nullcontext
    with tf.Graph().as_default() as graph, control_flow():
        flag = placeholder("training", (), tf.bool)
        layers = Layers(rng, flag, variables, may_write=bool(variables) and not trains)
        fetched = _network(layers, placeholder("x", shape), depth=0 if trains else 2)
        trains = trains and _add_training(fetched[0])
        v1.variables_initializer(v1.global_variables(), name="init")
    graph_def, kinds = graph.as_graph_def(add_shapes=rng.random() < 0.2), layers.kinds
    kinds |= {style} if kinds & {"branches", "loops", "writes in a branch"} else set()
    kinds |= {"training steps"} if trains else set()
    kinds |= {"unknown sizes"} if None in shape else set()

    outputs = [tensor.op.name for tensor in fetched]
    checkpoint = layers.values if not trains and rng.random() < 0.8 else {}
    pinned = rng.choice([None, False, False, True]) if _is_needed(flag.op, fetched) else None
    pipeline = rng.choice(["inference", "inference", "serving", "serving", _random_pipeline(rng)])
    if pinned is not None:
        pipeline = f"pin_inputs(training={pinned}) {pipeline}"
    steps, content = [], (sound := graph_def.SerializeToString())
    for x in _inputs(shape, np.random.default_rng(rng.getrandbits(32))):
        feeds = {"x:0": x, "training:0": rng.random() < 0.5 if pinned is None else pinned}
        # The gradient of an empty convolution is memory that was never written.
        may_train = trains and (x.size > 0 or b"BackpropFilter" not in content)
        steps += [Step(["train"], feeds)] * may_train + [Step([t.name for t in fetched], feeds)]
    if rng.random() < 0.12:
        content = damaged(graph_def, rng)
        # The original is set up by its initializers, which must agree with the checkpoint.
        checkpoint = checkpoint if _setup_of(content) == _setup_of(sound) else {}
        kinds.add("damage")
    outputs += ["train"] * any(step.fetches == ["train"] for step in steps)
    outputs += ["init"] * bool(layers.values and not checkpoint)
    return Case(content, pipeline, outputs, checkpoint, pinned, steps, kinds)


def _network(layers, x, depth):
    rng, others = layers.rng, []
    for _ in range(rng.randint(1, 3)):
        x = layers.keeping_shape(x, rng.randint(1, 2), depth)
        if rng.random() < 0.3:
            others.append(rng.choice([tf.identity, layers.reshaped, layers.reshaped])(x))
        # A window may be too wide for its image.
        with contextlib.suppress(ValueError):
            x = layers.changing_shape(x) if rng.random() < 0.6 else x
    return [tf.identity(y, name=f"y{number}") for number, y in enumerate([x, *others])]


def _setup_of(content):
    with contextlib.suppress(DecodeError):
        return [node for node in v1.GraphDef.FromString(content).node if _SETUP.match(node.name)]


def _add_training(y):
    optimizer = v1.train.GradientDescentOptimizer(0.02)
    # There may be no variable that the loss has a gradient for.
    with contextlib.suppress(ValueError):
        return bool(optimizer.minimize(tf.reduce_sum(tf.sin(y)) / 16, name="train"))
    return False


def _is_needed(op, tensors):
    seen, pending = set(), [tensor.op for tensor in tensors]
    while pending:
        if (last := pending.pop()) not in seen:
            seen.add(last)
            pending += [*(tensor.op for tensor in last.inputs), *last.control_inputs]
    return op in seen


def _random_pipeline(rng):
    names = rng.choices([*EXACT_PASSES, "training", "inference"], k=rng.randint(1, 8))
    return " ".join([*names, "guard_fusions"])


def _inputs(shape, numbers):
    """Two with elements, and an empty one for each size that is unknown."""
    layouts = [
        [size if size is not None else guess for size, guess in zip(shape, guesses, strict=False)]
        for guesses in ((3, 5, 6, 0), (1, 4, 3, 0))
    ]
    for axis in (axis for axis, size in enumerate(shape) if size is None):
        layouts.append([*layouts[0][:axis], 0, *layouts[0][axis + 1 :]])
    return [numbers.normal(size=layout).astype(np.float32) for layout in layouts]
