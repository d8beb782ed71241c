"""For each seed, a graph, a request to rewrite it, and the runs that its user would make."""

import contextlib
import functools
import random
import re
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from graphwright_rewriters.targets import Target
from tests.fuzz.judge import Step
from tests.fuzz.rounding import ROUNDINGS
from tests.support.damage import damaged
from tests.support.graphs import build, v1
from tests.support.passes import EXACT_PASSES
from tests.support.random_graphs import draw_graph
from tests.support.random_loops import Loops
from tests.support.random_updates import gradient_descent, spelled_out_optimizer

_MAX_DRAWS = 8
_SETUP = re.compile(r"init$|v\d+/(Initializer|initial_value|Assign$)")
# A step moves a variable by so little that its own size would hide an error.
_MOVEMENT_GAIN = 50
LOOP_PASSES = ("simplify_loops", "hoist_invariants", "batch_across_time", "fuse_cells")
LOOP_PASSES += ("unroll_loops", "update_in_place", "push_slices", "pin_loops")
X86 = None if Target.named("x86").obstacle_here() else "x86"
"""The target for oneDNN's kernels, if this machine can run them."""


@dataclass
class Case:
    content: bytes
    pipeline: str
    outputs: list
    checkpoint: dict
    """The variables' values, if they are to be frozen. Otherwise `init` is among the outputs."""
    steps: list
    kinds: set
    """What it has, for counting."""
    job: bytes = b""
    """For a step that leaves its variables to a job: a graph that sets them up, and reads them."""
    converts: bool = False
    """Whether the output is a `.tflite` file."""
    rounding: str = ""
    """A lossy pass, which a second request adds to the pipeline."""
    target: str | None = None


def case_for(seed):
    rng, draw = random.Random(seed), _ROTA[seed % len(_ROTA)]
    for _ in range(_MAX_DRAWS):
        # TensorFlow refuses to build some layers on an empty tensor.
        with contextlib.suppress(ValueError):
            return draw(rng)
    return draw(rng)


def _exact(rng):
    variables, shape = rng.choice([None, "reference", "resource"]), _shape(rng)
    if variables and rng.random() < 0.25:
        update = rng.choice([gradient_descent, spelled_out_optimizer])
        graph = _draw(rng, shape, update, variables=variables, may_draw=True)
    else:
        allowed = {"may_write": bool(variables), "may_draw": True, "may_fail": True}
        graph = _draw(rng, shape, variables=variables, **allowed)
    pipeline = rng.choice(["inference", "inference", "serving", "serving", _random_pipeline(rng)])
    case = _case(rng, graph, shape, pipeline, freezes=not graph.trains and rng.random() < 0.8)
    if rng.random() < 0.15:
        sound, case.content = case.content, damaged(graph.graph_def, rng)
        case.kinds.add("damage")
        # The original is set up by its initializers, which must agree with the checkpoint.
        if case.checkpoint and _setup_of(case.content) != _setup_of(sound):
            case.checkpoint, case.outputs = {}, [*case.outputs, "init"]
    case.target = rng.choice([None, X86])
    return case


def _onednn(rng):
    """Its blocks are wide enough for oneDNN's products, and for rectifiers to be fused."""

    def network(layers, x):
        others = []
        for _ in range(rng.randint(1, 3)):
            x = layers.block(x) if rng.random() < 0.8 else layers.keeping_shape(x, 1, depth=1)
            others += [x] * (rng.random() < 0.15)
        return [layers.changing_shape(x) if rng.random() < 0.5 else x, *others]

    shape = (*_shape(rng)[:-1], 32)
    graph = draw_graph(rng, shape, network, variables=rng.choice([None, "reference", "resource"]))
    size = f"(input_elements={rng.choice([0, 1])})"
    pipeline = rng.choice([f"serving{size}", f"use_onednn{size} {_random_pipeline(rng)}"])
    case = _case(rng, graph, shape, pipeline, freezes=True)
    case.target = X86
    return case


def _loops(rng):
    """A sequence may have no steps, one, or enough for a loop that is partly unrolled."""

    def network(layers, x):
        others = []
        for _ in range(rng.randint(1, 2)):
            x, *states = Loops(layers).draw(x)
            others += (state for state in states if rng.random() < 0.5)
        ends = [tf.identity] * 3 + [lambda y: y[-1], lambda y: layers.keeping_shape(y, 2, 0)[:, -1]]
        results = [rng.choice(ends)(x), *others]
        return results[1:] if others and rng.random() < 0.3 else results

    shape = rng.choice([None, None, None, 1, 5, 12]), rng.choice([None, None, 1, 3]), 4
    graph = draw_graph(rng, shape, network, variables=rng.choice([None, "reference", "resource"]))
    some = " ".join(rng.choices(LOOP_PASSES, k=rng.randint(2, 6)))
    pipeline = rng.choice(["serving", "serving", f"inference upgrade_loops {some} guard_fusions"])
    case = _case(rng, graph, shape, pipeline, freezes=rng.random() < 0.85)
    if shape[0] is None:
        x = np.random.default_rng(0).normal(size=(11, shape[1] or 2, 4)).astype(np.float32)
        case.steps.append(case.steps[0]._replace(feeds=case.steps[0].feeds | {"x:0": x}))
    case.target = rng.choice([None, X86, X86])
    return case


def _train_step(rng):
    """Like a traced step, it has no initializers, which no write could be ordered against."""
    shape = _shape(rng)
    graph = _draw(rng, shape, spelled_out_optimizer, variables="resource", may_draw=True)
    case = _case(rng, graph, shape, "train_step(min_elements=0)", freezes=False)
    case.outputs = [name for name in case.outputs if name != "init"]
    step = v1.GraphDef(versions=graph.graph_def.versions, library=graph.graph_def.library)
    step.node.extend(node for node in graph.graph_def.node if not _SETUP.match(node.name))
    case.content = step.SerializeToString()
    case.job = build(functools.partial(_job, graph.values)).SerializeToString()
    if moved := [f"job/{name}_moved:0" for name in graph.values]:
        case.steps += [Step(moved, last.feeds) for last in case.steps[-1:]]
    return case


def _job(values):
    writes = []
    for name, value in values.items():
        handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=value.shape, shared_name=name)
        writes.append(tf.raw_ops.AssignVariableOp(resource=handle, value=value))
        movement = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32) - value
        tf.multiply(movement, _MOVEMENT_GAIN, name=f"{name}_moved")
    tf.group(writes, name="init")


def _frozen(rng, pipeline, shape, **allowed):
    graph = _draw(rng, shape, variables=rng.choice([None, "reference", "resource"]), **allowed)
    return _case(rng, graph, shape, pipeline, freezes=True)


def _compiled(rng):
    ending = rng.choice(["compile_with_xla", "clone_constants compile_with_xla(clustering=true)"])
    return _frozen(rng, f"inference {ending}", _shape(rng), may_draw=True)


def _lossy(rng, rounding):
    case = _frozen(rng, rng.choice(["inference", "serving"]), (*_shape(rng)[:-1], 4))
    case.rounding = rounding
    return case


def _converted(rng):
    """LiteRT has no seeded draws of TensorFlow's, and is not held to empty inputs."""
    case = _frozen(rng, "tflite", tuple(size or None for size in _shape(rng)))
    case.steps = [step for step in case.steps if step.feeds["x:0"].size]
    case.converts = True
    return case


_RARE = [_converted, _compiled, _compiled, *[_train_step] * 6]
_RARE += [functools.partial(_lossy, rounding=rounding) for rounding in ROUNDINGS]
_ROTA = [*_RARE, *[_exact] * (53 - len(_RARE)), *[_onednn] * 8, *[_loops] * 22]
"""Seeds take these in turn, so any 83 in a row have each. Converting and compiling are slow."""


def _shape(rng):
    sizes = [
        rng.choice([None, None, None, 1, 3, 5, 0][: 6 + (rng.random() < 0.2)])
        for _ in range(rng.choice([1, 1, 2, 3, 3]))
    ]
    return (*sizes, rng.choice([2, 4, 4]))


def _draw(rng, shape, update=None, **allowed):
    def network(layers, x):
        others = []
        for _ in range(rng.randint(1, 3)):
            x = layers.keeping_shape(x, rng.randint(1, 2), depth=0 if update else 2)
            x = layers.batch_norm(x) if update and rng.random() < 0.4 else x
            if rng.random() < 0.3:
                others.append(rng.choice([tf.identity, layers.reshaped, layers.reshaped])(x))
            # A window may be too wide for its image.
            with contextlib.suppress(ValueError):
                x = layers.changing_shape(x) if rng.random() < 0.6 else x
        return [x, *others]

    return draw_graph(rng, shape, network, update, **allowed)


def _case(rng, graph, shape, pipeline, *, freezes):
    pinned = rng.choice([None, False, False, True]) if graph.needs_flag else None
    if pinned is not None:
        pipeline = f"pin_inputs(training={pinned}) {pipeline}"
    steps, content = [], graph.graph_def.SerializeToString()
    for x in _inputs(shape, np.random.default_rng(rng.getrandbits(32))):
        feeds = {"x:0": x, "training:0": rng.random() < 0.5 if pinned is None else pinned}
        # The gradient of an empty convolution is memory that was never written.
        if graph.trains and (x.size > 0 or b"BackpropFilter" not in content):
            steps.append(Step(["train"], feeds))
        steps.append(Step([f"{name}:0" for name in graph.outputs], feeds))
    outputs = graph.outputs + ["train"] * any(step.fetches == ["train"] for step in steps)
    outputs += ["init"] * bool(graph.values and not freezes)
    return Case(content, pipeline, outputs, graph.values if freezes else {}, steps, graph.kinds)


def _setup_of(content):
    with contextlib.suppress(DecodeError):
        return [node for node in v1.GraphDef.FromString(content).node if _SETUP.match(node.name)]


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
