import pytest
import tensorflow as tf

from graphwright_rewriters.analysis.iterations import Iterations
from graphwright_rewriters.analysis.loops import own_loops
from graphwright_rewriters.rewriting import Rewriter
from graphwright_rewriters.rewriting.preheader import Preheader
from tests.support.graphs import rewrite, v1, weights
from tests.support.passes import opened
from tests.support.recurrent import STYLES, loop_graph, optimized, recur, simple


def loops_in(graph_def):
    graph = opened(graph_def, outputs=["y"])
    return [Preheader(loop, Rewriter(graph)) for loop in own_loops(graph)]


@pytest.mark.parametrize("style", STYLES)
def test_a_recurrent_layer_scans_its_input_and_stacks_its_output(style):
    before = loop_graph(lambda x: recur(simple(), x)[0], (7, None, 3), style)
    [found] = loops_in(optimized(before, "").model)
    [(element, scan)], [stack] = found.scans.items(), found.stacks
    assert (found.known_count, found.facts.shape(element), scan.axis) == (7, (None, 3), 0)
    assert stack.element.node.op == "Tanh"
    assert found.is_in_order(stack)
    assert found.is_full(stack)


@pytest.mark.parametrize(
    ("start", "goes_on", "step", "count"),
    [
        (2, lambda t: t < 9, 1, 7),
        (2, lambda t: t <= 9, 1, 8),
        (9, lambda t: t > 2, -1, 7),
        (9, lambda t: tf.less_equal(0, t), -1, 10),
        (9, lambda t: t < 2, 1, 0),
        (0, lambda t: tf.logical_and(t < 9, t < 4), 1, 4),
        (0, lambda t: t < 9, 2, None),
        (0, lambda t: t * t < 9, 1, None),
        (0, lambda t: tf.logical_or(t < 9, t < 4), 1, None),
    ],
)
def test_trip_counts(start, goes_on, step, count):
    def function(x):
        return v1.while_loop(lambda t, _: goes_on(t), lambda t, y: (t + step, y * 2), [start, x])[1]

    [found] = loops_in(loop_graph(function))
    assert found.known_count == count


def test_what_is_invariant():
    def function(x):
        def step(t, y):
            return t + 1, tf.sin(y) + tf.cos(x) + tf.exp(tf.random.uniform([]))

        return v1.while_loop(lambda t, _: t < 3, step, [0, x])[1]

    [found] = loops_in(loop_graph(function))
    assert {node.op for node in found.invariants} & {"Sin", "Cos", "Exp"} == {"Cos"}


def test_a_training_step_pushes_in_its_forward_loop_and_pops_in_its_backward_one():
    def function(x):
        w = weights(3, 3)
        y = v1.while_loop(lambda t, _: t < 5, lambda t, h: (t + 1, tf.tanh(h @ w)), [0, x])[1]
        return tf.gradients(y, w)[0]

    before = rewrite(loop_graph(function, (2, 3)), "remove_identities prune", outputs=["y"]).model
    forward, backward = (Iterations(each.loop) for each in loops_in(before))
    pushed = {stack.element.node.op for stack in forward.stacks if stack.place is None}
    assert "Tanh" in pushed
    assert [scan.counter for scan in backward.scans.values()] == [None] * len(forward.stacks)
    assert backward.bounds
