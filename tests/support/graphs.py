"""Helpers that keep a test of a graph to a few lines."""

import contextlib
from collections import Counter

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format

import graphwright
from graphwright_protos.v1.report_pb2 import Verification
from graphwright_rewriters import engine
from graphwright_rewriters.options import Options

v1 = tf.compat.v1

EQUIVALENT = Verification.VERDICT_EQUIVALENT
DIFFERENT = Verification.VERDICT_DIFFERENT
NOT_VERIFIED = Verification.VERDICT_NOT_VERIFIED
APPROXIMATE = Verification.VERDICT_APPROXIMATE

OBSERVED = set()
"""The passes that the present test has seen fire, or whose refusals it has read."""


def build(make, add_shapes=False):
    """The GraphDef of whatever `make` builds."""
    with tf.Graph().as_default() as graph:
        make()
    return graph.as_graph_def(add_shapes=add_shapes)


def parse(text):
    return text_format.Parse(text, v1.GraphDef())


def sketch(**nodes):
    """A graph from `name="Op input input ^control"`, for tests of structure alone."""
    graph_def = v1.GraphDef()
    for name, definition in nodes.items():
        op, *inputs = definition.split()
        graph_def.node.add(name=name, op=op, input=inputs)
    return graph_def


def placeholder(name="x", shape=(2,), dtype=tf.float32):
    return v1.placeholder(dtype, shape, name=name)


def of_x(function, shape=(None, 4), dtype=tf.float32):
    """The graph of `y = function(x)`."""
    return build(lambda: tf.identity(function(placeholder("x", shape, dtype)), name="y"))


def compare(first, second, shape=(None, 4), dtype=tf.float32, **options):
    """The verdict on two functions of `x`."""
    return graphwright.verify(of_x(first, shape, dtype), of_x(second, shape, dtype), **options)


def write_checkpoint(prefix, values):
    names, slices = list(values), [""] * len(values)
    tensors = [tf.constant(value) for value in values.values()]
    tf.raw_ops.SaveV2(
        prefix=str(prefix), tensor_names=names, shape_and_slices=slices, tensors=tensors
    )


@contextlib.contextmanager
def switch_merge_control_flow():
    v1.disable_control_flow_v2()
    try:
        yield
    finally:
        v1.enable_control_flow_v2()


@contextlib.contextmanager
def session_for(graph_def):
    """A session on the graph, with TensorFlow's optimizers off."""
    config = v1.ConfigProto(allow_soft_placement=True)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    with tf.Graph().as_default():
        tf.import_graph_def(graph_def, name="")
        with v1.Session(config=config) as session:
            yield session


def run(graph_def, fetches, **feeds):
    with session_for(graph_def) as session:
        return session.run(fetches, {f"{name}:0": value for name, value in feeds.items()})


def assert_same_answers(before, after, fetches, **feeds):
    np.testing.assert_equal(run(after, fetches, **feeds), run(before, fetches, **feeds))


def rewrite(graph_def, pipeline, **options):
    result = graphwright.rewrite(graph_def, pipeline, **{"verify": "off", **options})
    assert has_settled(result.report)
    OBSERVED.update(run.name for run in result.report.passes if run.changes)
    return result


def has_settled(report):
    return not any("may be more to do" in note for run in report.passes for note in run.notes)


def rewrite_here(content, pipeline):
    """The engine in this process, for a test that changes its limits or its passes."""
    return engine.rewrite({"m.pb": content}, Options(pipeline=pipeline))


def with_serving(graph_def, pipeline, **options):
    """`rewrite`, after a check that `serving` does not fall into the same pitfall."""
    earlier = set(OBSERVED)
    rewrite(graph_def, "serving", **options)
    OBSERVED.intersection_update(earlier)
    return rewrite(graph_def, pipeline, **options)


def nodes(graph_or_function):
    stored = getattr(graph_or_function, "node", None) or graph_or_function.node_def
    return {node.name: node for node in stored}


def declined(result):
    """The reason for each candidate that a pass left alone."""
    OBSERVED.update(run.name for run in result.report.passes if run.declined)
    groups = [group for step in result.report.passes for group in step.declined]
    return {name: group.reason for group in groups for name in group.nodes}


@contextlib.contextmanager
def refused(reason, match):
    with pytest.raises(graphwright.InvalidInputError, match=match) as caught:
        yield
    assert caught.value.reason == reason


def checked(graph_def, pipeline, **options):
    """`rewrite` with the output `y`, which has to be verified."""
    return rewrite(graph_def, pipeline, **{"outputs": ["y"], "verify": "require", **options})


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def assert_close_answers(before, after, **feeds):
    expected, actual = run(before, "y:0", **feeds), run(after, "y:0", **feeds)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def endless(x):
    return v1.while_loop(
        lambda v: tf.size(v) > 0, lambda v: v + 1, [x], return_same_structure=True
    )[0]


def weights(*shape, seed=0):
    """A constant with values of both signs, none of them near zero."""
    rng = np.random.default_rng([seed, *shape])
    return tf.constant(rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], shape), tf.float32)


def all_nodes(graph_def):
    """Those of the top level, and of every function."""
    return [*graph_def.node, *(n for body in graph_def.library.function for n in body.node_def)]


def ops(graph_def):
    """How often each op that computes something appears, in functions too."""
    found = Counter(node.op for node in all_nodes(graph_def))
    return {op: n for op, n in found.items() if op not in ("Const", "Identity", "Placeholder")}


def applied(graph_def, name, **options):
    """The result of one pass and `prune`, verified unless the options say otherwise."""
    return with_serving(
        graph_def, f"{name} prune", **{"outputs": ["y"], "verify": "require", **options}
    )
