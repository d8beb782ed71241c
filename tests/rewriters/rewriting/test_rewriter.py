"""What the rewriter looks after, for a rule that knows nothing of it."""

from dataclasses import dataclass

import numpy as np
import pytest
import tensorflow as tf

from graphwright_rewriters.analysis.shapes import Shapes
from graphwright_rewriters.graph import Tensor
from graphwright_rewriters.rewriting import (
    Builder,
    Declined,
    GraphPass,
    PatternPass,
    Rewriter,
    constant,
    either,
    op,
    single_use,
)
from tests.support.control_flow import PLACES
from tests.support.graphs import build, declined, nodes, of_x, ops, placeholder, run, v1
from tests.support.passes import changes, opened, run_passes_on


@dataclass(frozen=True)
class JoinScales(PatternPass):
    """(x * a) * b = x * (a * b)."""

    name = "join_scales"
    pattern = op("Mul", single_use(op("Mul", "x", constant("a"))), constant("b"))

    def rewrite(self, match, build):
        if not (match.a * match.b).all():
            return Declined("a scale is zero")
        scale = build.constant(match.a * match.b)
        return build.like(match.root, match.x, scale)


@dataclass(frozen=True)
class SpellSquares(PatternPass):
    """x * x = x ** 2, which needs a constant where there was none."""

    name = "spell_squares"
    pattern = op("Mul", "x", "x")

    def rewrite(self, match, build):
        return build.op("Pow", match.x, build.constant(np.float32(2)))


@dataclass(frozen=True)
class DropNegations(PatternPass):
    name = "drop_negations"
    pattern = op("Neg", either(op("Identity", op("Neg", "x")), op("Neg", "x")))

    def rewrite(self, match, build):
        return match.x


@dataclass(frozen=True)
class DropUnitScales(PatternPass):
    name = "drop_unit_scales"
    pattern = op("Mul", "x", constant("scale"))

    def rewrite(self, match, build):
        return match.x if match.scale.tolist() == 1 else None


X = np.float32([[1, -2, 3, 0.5]])


def assert_same_y(before, result):
    np.testing.assert_array_equal(run(result.model, "y:0", x=X), run(before, "y:0", x=X))


def test_a_replacement_keeps_the_name_and_the_device_and_leaves_nothing_dead():
    def model():
        with tf.device("/cpu:0"):
            tf.multiply(4.0, placeholder("x", [1, 4]) * 2.0, name="y")

    before = build(model)
    result = run_passes_on(before, JoinScales())
    assert {node.name: node.device for node in result.model.node} == dict.fromkeys(
        ["x", "y", "y/constant"], "/device:CPU:0"
    )
    assert_same_y(before, result)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("rule", "body"), [(JoinScales(), lambda x: x * 2.0 * 4.0), (SpellSquares(), lambda x: x * x)]
)
def test_new_nodes_stay_in_their_loop_branch_or_function(place, rule, body):
    before = of_x(PLACES[place](body))
    result = run_passes_on(before, rule, outputs=["y"])
    assert changes(result) == {"nodes rewritten": 1}
    assert_same_y(before, result)
    np.testing.assert_array_equal(run(result.model, "y:0", x=-X), run(before, "y:0", x=-X))


@pytest.mark.parametrize("waiting", ["the inner constant", "the inner node", "the root"])
@pytest.mark.parametrize("extra_steps", [0, 40])
def test_an_effect_that_any_matched_node_waited_for_still_runs(waiting, extra_steps):
    def function(x):
        check = tf.Assert(x[0, 0] > 0, ["checked"])

        def after(which):
            return tf.control_dependencies([check] if which == waiting else [])

        with after("the inner constant"):
            two = tf.constant(2.0)
        with after("the inner node"):
            x *= two
        for _ in range(extra_steps):
            x *= 1.0
        four = tf.constant(4.0)
        with after("the root"):
            return x * four

    before = of_x(function)
    result = run_passes_on(before, JoinScales(), outputs=["y"])
    assert ops(result.model)["Mul"] == 1
    assert_same_y(before, result)
    with pytest.raises(tf.errors.InvalidArgumentError, match="checked"):
        run(result.model, "y:0", x=-X)


@pytest.mark.parametrize("interface", [{"inputs": ["mul"]}, {"inputs": ["mul/y"]}, {}])
def test_no_match_holds_a_node_that_is_fed_or_that_others_need(interface):
    before = of_x(lambda x: x * 2.0 * 4.0)
    outputs = ["y"] if interface else ["y", "mul"]
    assert run_passes_on(before, JoinScales(), outputs=outputs, **interface).model == before
    assert changes(run_passes_on(before, JoinScales(), outputs=["y"]))


def test_a_single_use_is_on_the_readers_device():
    def function(x):
        with tf.device("/job:other"):
            x *= 2.0
        return x * 4.0

    assert not changes(run_passes_on(of_x(function), JoinScales()))


def test_a_node_that_a_match_passes_over_stays_for_whoever_fetches_it():
    before = of_x(lambda x: -tf.identity(tf.negative(x, name="first")))
    result = run_passes_on(before, DropNegations(), outputs=["y", "first"])
    assert {n.name: n.op for n in result.model.node if n.name != "x"} == {
        "first": "Neg",
        "Neg": "Identity",
        "y": "Identity",
    }
    assert_same_y(before, result)


def test_a_copy_of_a_reference_variable_does_not_become_a_view_of_it():
    def model():
        variable = v1.Variable(1.0, use_resource=False)
        tf.multiply(variable, tf.constant(1.0), name="y")
        tf.negative(-variable, name="z")

    before = build(model)
    result = run_passes_on(before, DropUnitScales(), DropNegations())
    assert "copies a reference variable" in declined(result)["y"]
    assert result.model == before


def test_a_refusal_is_reported_once_and_changes_nothing():
    before = of_x(lambda x: tf.tanh(x * 0.0 * 4.0) * 2.0 * 2.0)
    result = run_passes_on(before, JoinScales())
    [report] = result.report.passes
    assert [(group.reason, group.count) for group in report.declined] == [("a scale is zero", 1)]
    assert nodes(result.model)["mul_1"] == nodes(before)["mul_1"]


@pytest.mark.parametrize(("second", "matches"), [(2.0, 1), (4.0, 0), ([2.0], 0)])
def test_a_constants_name_that_is_used_twice_is_one_value(second, matches):
    @dataclass(frozen=True)
    class CancelScales(PatternPass):
        name = "cancel_scales"
        pattern = op("RealDiv", op("Mul", "x", constant("c")), constant("c"))

        def rewrite(self, match, build):
            return match.x

    before = of_x(lambda x: x * 2.0 / second)
    result = run_passes_on(before, CancelScales())
    assert changes(result).total() == matches
    assert_same_y(before, result)


def test_a_name_that_the_pattern_lacks_is_an_error():
    @dataclass(frozen=True)
    class Misspelt(DropNegations):
        def rewrite(self, match, build):
            return match.y

    with pytest.raises(AttributeError, match="no name 'y'"):
        run_passes_on(of_x(lambda x: tf.negative(-x)), Misspelt())


def test_a_rule_that_undoes_itself_stops_and_says_so():
    @dataclass(frozen=True)
    class Swap(PatternPass):
        name = "swap"
        pattern = op("AddV2", "a", "b")

        def rewrite(self, match, build):
            return build.like(match.root, match.b, match.a)

    [report] = run_passes_on(of_x(lambda x: x + 1), Swap()).report.passes
    assert "there may be more to do" in report.notes[0]


def test_a_second_run_looks_only_near_what_has_changed_and_still_reports_refusals():
    visited = []

    @dataclass(frozen=True)
    class Watching(JoinScales):
        def rewrite(self, match, build):
            visited.append(match.root.name)
            return super().rewrite(match, build)

    def function(x):
        for _ in range(20):
            x = tf.tanh(x * 0.0 * 4.0)
        return tf.multiply(tf.sin(x) * tf.sqrt(4.0), 2.0, name="near")

    result = run_passes_on(of_x(function), Watching(), "fold_constants", Watching())
    assert visited[20:] == ["near"]
    assert [report.declined[0].count for report in result.report.passes[::2]] == [20, 20]


def test_a_repeat_skips_a_pass_when_nothing_that_it_reads_has_changed():
    stages = []
    before = of_x(lambda x: tf.cast(tf.identity(tf.tanh(x)) * tf.sqrt(4.0), tf.float64))
    run_passes_on(
        before, "repeat(simplify resolve_branches fold_constants)", progress=stages.append
    )
    assert stages.count("resolve_branches") == 1
    before = of_x(lambda x: tf.sin(tf.sin(tf.sin(tf.cast(x, tf.float64)))) + tf.sqrt(np.float64(4)))
    run_passes_on(before, "repeat(simplify fold_constants)", progress=(stages := []).append)
    assert stages == ["simplify", "fold_constants"]


def test_shapes_follow_an_edit_to_all_that_depends_on_it():
    graph = opened(of_x(lambda x: tf.cumsum(tf.reshape(tf.tanh(x), [tf.shape(x)[0], 2, 2]))))
    x, y = graph.main.get("x"), Tensor(graph.main.get("y"))
    shapes = Shapes.of(graph)
    assert shapes[y] == (None, 2, 2)
    Rewriter(graph).reset(x, Builder(x).op("Placeholder", dtype=1, shape=(7, 4)))
    assert shapes[y] == (7, 2, 2)


def test_attributes_are_python_values_and_types_come_from_the_inputs():
    @dataclass(frozen=True)
    class Adding(GraphPass):
        name = "adding"

        def apply(self, rewriter):
            x = Tensor(rewriter.graph.main.get("x"))
            build = Builder(x.node)
            joined = build.op("ConcatV2", x, x, x, build.integers(3, "axis"))
            window = {"ksize": [1, 1, 2, 1], "strides": [1, 1, 1, 1], "padding": "VALID"}
            pooled = build.op("MaxPool", joined, **window)
            rewriter.add(x.node.scope, build.op("LeakyRelu", pooled, alpha=0.5).named("z"))

    after = run_passes_on(of_x(tf.tanh, [1, 1, 2, 1], tf.float64), Adding()).model
    assert run(after, "z:0", x=[[[[-4], [-2]]]]).tolist() == [[[[-1, -1, -1]]]]
