"""The pattern language, on the kinds of fusion that it is for."""

from dataclasses import dataclass

import numpy as np
import pytest
import tensorflow as tf

from graphwright_rewriters.rewriting import Declined, DeclinedError, Facts, GraphView, PatternPass
from graphwright_rewriters.rewriting.patterns import (
    PREVIOUS,
    chain,
    constant,
    edge,
    op,
    optional,
    region,
    repeated,
)
from tests.support.graphs import assert_same_answers, declined, of_x, ops
from tests.support.passes import opened, run_passes_on

W, B = np.eye(4, dtype=np.float32), np.ones(4, np.float32)
SWISH = op("Mul", PREVIOUS, op("Sigmoid", PREVIOUS), name="swish")
LAYER = chain(
    op("MatMul", "x", "w"),
    op("BiasAdd", PREVIOUS, "bias"),
    optional(region(SWISH)),
    optional(op("AddV2", PREVIOUS, "residual")),
)


def matches(pattern, function, outputs=("y",), inputs=()):
    graph = opened(of_x(function), inputs, outputs)
    view = GraphView(Facts(graph))
    return [match for node in graph.main for match in view.matches(pattern, node)]


def dense(x):
    return tf.nn.bias_add(x @ W, B, name="biased")


def swish(x):
    return tf.sigmoid(x, name="gate") * x


def test_a_chain_takes_the_most_nodes_first():
    found = matches(LAYER, lambda x: x + swish(dense(x)))
    assert [match.root.op for match in found] == ["AddV2", "Mul", "BiasAdd"]
    assert [node.op for node in found[0].nodes] == ["MatMul", "BiasAdd", "Sigmoid", "Mul", "AddV2"]
    assert (found[0].residual, found[1].residual, found[2].swish) == (found[0].x, None, None)


@pytest.mark.parametrize("fetched", ["biased", "gate"])
def test_a_chain_ends_where_something_else_needs_a_node(fetched):
    [match] = matches(LAYER, lambda x: x + swish(dense(x)), outputs=["y", fetched])
    assert match.root.op == "BiasAdd"


def test_a_region_is_not_one_that_is_read_from_outside():
    [match] = matches(LAYER, lambda x: tf.concat([swish(y := dense(x)), y, x], 0))
    assert match.root.op == "BiasAdd"


def test_a_chain_stays_on_one_device():
    def layer(x):
        y = dense(x)
        with tf.device("/cpu:0"):
            return y + x

    assert [match.root.op for match in matches(LAYER, layer)] == ["BiasAdd"]


@pytest.mark.parametrize("fed", ["matmul", "biased"])
def test_a_chain_holds_no_node_that_is_fed(fed):
    assert not matches(LAYER, dense, inputs=[fed])


@pytest.mark.parametrize(("count", "is_found"), [(0, True), (2, True), (3, False)])
def test_a_repeated_node_is_seen_through_up_to_its_limit(count, is_found):
    def function(x):
        x = tf.sin(x)
        for _ in range(count):
            x = -x
        return tf.cos(x)

    backwards = op("Cos", repeated(op("Neg", op("Sin", "x")), at_most=2))
    forwards = chain(op("Sin", "x"), repeated(op("Neg", PREVIOUS), at_most=2), op("Cos", ...))
    assert len(matches(backwards, function)) == len(matches(forwards, function)) == is_found


def test_operands_commute_when_asked_and_an_edge_says_which_matched():
    def function(x):
        return tf.maximum(x, tf.sin(x))

    operands = edge("sine", op("Sin", "x")), "x"
    assert not matches(op("Maximum", *operands), function)
    [match] = matches(op("Maximum", *operands, commutes=True), function)
    assert match.sine == (match.root, 1)


def test_predicates_choose_among_nodes_and_constants():
    def function(x):
        return tf.reduce_sum(x * 2.0 * -3.0) * 5.0

    def is_matrix(node, facts):
        return facts.shape(node.inputs[0])

    pattern = op("Mul", "x", constant("c", lambda c: c > 0), where=is_matrix)
    assert [match.c for match in matches(pattern, function)] == [2]


def test_a_number_is_refused_as_an_operand():
    with pytest.raises(TypeError, match="is not a pattern"):
        op("Mul", "x", 2.0)


@dataclass(frozen=True)
class DropNegations(PatternPass):
    """-(-(x * c)) = x * c."""

    name = "drop_negations"
    pattern = chain(op("Mul", "x", constant("c")), repeated(op("Neg", PREVIOUS), at_most=3))

    def check_match(self, match):
        if match.c == 0:
            raise DeclinedError("it is zero")
        return Declined("it is negative") if match.c < 0 else len(match.nodes) == 3

    def rewrite(self, match, build):
        return build.like(match.nodes[0], *match.nodes[0].inputs)


def negated_thrice(scale):
    return of_x(lambda x: tf.negative(tf.negative(tf.negative(x * scale))))


def test_a_failed_check_falls_back_on_a_shorter_chain():
    before = negated_thrice(2.0)
    after = run_passes_on(before, DropNegations(), outputs=["y"]).model
    assert ops(after)["Neg"] == 1
    assert_same_answers(before, after, "y:0", x=[[1, -2, 3, 0]])


@pytest.mark.parametrize(("scale", "reason"), [(0.0, "it is zero"), (-1.0, "it is negative")])
def test_a_chain_is_declined_at_its_first_node(scale, reason):
    result = run_passes_on(negated_thrice(scale), DropNegations(), outputs=["y"])
    assert declined(result) == {"mul": reason}
