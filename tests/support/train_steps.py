"""Helpers that train one model twice: in plain `tf.function`, and rewritten."""

import collections
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

import graphwright
from tests.support.graphs import EQUIVALENT, OBSERVED, all_nodes


class Trained(NamedTuple):
    report: object
    ops: collections.Counter
    """Those of the graph that ran."""

    def changes(self, name):
        return {
            c.name: c.count for run in self.report.passes if run.name == name for c in run.changes
        }

    def refusals(self, name):
        reasons = [d.reason for run in self.report.passes if run.name == name for d in run.declined]
        OBSERVED.update([name] if reasons else [])
        return " ".join(reasons)


def ops_of(concrete):
    return collections.Counter(node.op for node in all_nodes(concrete.graph.as_graph_def()))


def trains_alike(make, batches, pipeline=None, *, verify="off", tolerance=1e-4, **tracing):
    """`make` gives a step and its variables, which must end as they do in plain TensorFlow."""
    rewriting = graphwright.rewrite_function(None, pipeline, verify=verify, on_error="raise")
    ends = []
    for decorate in (lambda step: step, rewriting):
        keras.utils.set_random_seed(1)
        step, variables = make()
        starts = [variable.numpy() for variable in variables]
        step = decorate(tf.function(step, **tracing))
        results = [step(*batch) for batch in batches]
        ends.append((results, [variable.numpy() for variable in variables]))
    (expected_results, expected), (results, actual) = ends
    for old, new in zip(*map(tf.nest.flatten, (expected_results, results)), strict=True):
        if old is not None:
            np.testing.assert_allclose(new, old, rtol=tolerance, atol=tolerance / 10)
    assert any(not np.array_equal(old, start) for old, start in zip(expected, starts, strict=True))
    for start, old, new in zip(starts, expected, actual, strict=True):
        moved = np.max(np.abs(old.astype(float) - start), initial=0, where=np.isfinite(old))
        np.testing.assert_allclose(new, old, rtol=1e-6, atol=tolerance * moved)
    report = step.reports[0]
    assert verify == "off" or report.verification.verdict == EQUIVALENT, report.verification.reason
    OBSERVED.update(run.name for run in report.passes if run.changes)
    return Trained(report, ops_of(step.get_concrete_function(*batches[0])))


def keras_step(model, optimizer):
    """A step that makes the model's output small, and all its variables."""
    optimizer.build(model.trainable_variables)

    def step(x):
        with tf.GradientTape() as tape:
            y = tf.cast(model(x, training=True), tf.float32)
            loss = tf.reduce_mean(tf.square(y - 1)) + sum(model.losses)
            scaled = optimizer.scale_loss(loss)
        optimizer.apply(tape.gradient(scaled, model.trainable_variables), model.trainable_variables)
        return loss

    return step, [*model.variables, *optimizer.variables]


def normal_batches(*shape, count=4, scale=1):
    values = scale * np.random.default_rng(0).normal(size=(count, *shape))
    return [(batch,) for batch in values.astype(np.float32)]
