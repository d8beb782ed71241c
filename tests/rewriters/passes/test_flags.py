"""Inputs such as `is_training`: the advice to pin them, and what follows from doing so."""

import contextlib
import re

import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import (
    build,
    ops,
    placeholder,
    rewrite,
    run,
    switch_merge_control_flow,
    v1,
    weights,
    write_checkpoint,
)

X = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)
MEAN = np.arange(4, dtype=np.float32)


def centred(x, flag, resource=True):
    mean = v1.Variable(tf.zeros(4), name="mean", use_resource=resource)

    def training():
        with tf.control_dependencies([mean.assign(tf.reduce_mean(x, 0))]):
            return x - tf.reduce_mean(x, 0)

    return tf.cond(flag, training, lambda: x - mean)


@pytest.mark.parametrize(
    ("control_flow", "resource"),
    [(contextlib.nullcontext, True), *((switch_merge_control_flow, r) for r in (True, False))],
)
@pytest.mark.parametrize(
    "derive",
    [
        lambda flag: flag,
        lambda flag: tf.equal(tf.cast(flag, tf.int32), 1),
        lambda flag: tf.cond(flag, lambda: tf.constant(True), lambda: tf.logical_and(flag, flag)),
    ],
)
def test_a_variable_written_only_in_a_dead_branch_is_frozen(
    tmp_path, control_flow, resource, derive
):
    def make():
        flag = derive(placeholder("training", (), tf.bool))
        tf.identity(centred(placeholder("x", (None, 4)), flag, resource), name="y")

    with control_flow():
        graph = build(make)
    write_checkpoint(tmp_path / "m", {"mean": MEAN})
    pipeline = "pin_inputs(training=false) inference"
    result = rewrite(graph, pipeline, outputs="y", checkpoint=tmp_path / "m", verify="require")
    assert ops(result.model) == {"Sub": 1}
    np.testing.assert_allclose(run(result.model, "y:0", x=X), X - MEAN)


def test_a_frozen_variable_decides_a_branch_that_frees_another(tmp_path):
    def make():
        flag = v1.Variable(True, name="flag")
        tf.identity(centred(placeholder("x", (None, 4)), flag), name="y")

    write_checkpoint(tmp_path / "m", {"mean": MEAN, "flag": False})
    result = rewrite(build(make), "inference", outputs="y", checkpoint=tmp_path / "m")
    assert ops(result.model) == {"Sub": 1}
    assert rewrite(result.model, "inference", outputs="y").report.diff.identical


@pytest.mark.parametrize("control_flow", [contextlib.nullcontext, switch_merge_control_flow])
@pytest.mark.parametrize("name", ["is_training", "bn/keras_learning_phase", "shape"])
def test_the_advice_on_a_live_flag_can_be_pasted(control_flow, name):
    def make():
        x, flag = placeholder("x", (None, 4)), v1.placeholder_with_default(False, (), name)
        tf.identity(tf.cond(flag, lambda: x * weights(4), lambda: tf.tanh(x)), name="y")

    with control_flow():
        graph = build(make)
    [advice] = rewrite(graph, "inference", outputs="y").report.warnings
    pinned = rewrite(graph, re.search(r"pin_inputs\(.*\)", advice)[0] + " inference", outputs="y")
    assert (ops(pinned.model), list(pinned.report.warnings)) == ({"Tanh": 1}, [])


@pytest.mark.may_not_fire
def test_a_mask_gets_no_advice():
    def make():
        x = placeholder("x", (None, 4))
        tf.where(placeholder("mask", (None, 4), tf.bool), x, -x, name="y")

    assert not rewrite(build(make), "inference").report.warnings
