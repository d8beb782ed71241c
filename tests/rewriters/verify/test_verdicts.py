import random
from dataclasses import dataclass

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright import Check, ModelsDifferError
from graphwright_rewriters.pipeline import catalog
from graphwright_rewriters.rewriting import GraphPass
from tests.support import corpus, mutants
from tests.support.graphs import (
    DIFFERENT,
    EQUIVALENT,
    NOT_VERIFIED,
    build,
    compare,
    nodes,
    of_x,
    placeholder,
    rewrite,
    rewrite_here,
    v1,
)
from tests.support.random_graphs import random_graph

WEIGHTS = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)


def test_equivalent_gives_the_trials_and_the_largest_error():
    found = compare(lambda x: (x @ WEIGHTS) * 0.3, lambda x: x @ (WEIGHTS * 0.3))
    assert found.verdict == EQUIVALENT
    assert found.trials > 10
    assert 0 < found.max_relative_error < 1e-6


def test_different_gives_the_output_the_input_and_the_first_node():
    def model(op):
        return lambda x: tf.tanh(op(tf.nn.relu(x, name="same"), 2.0, name="culprit"))

    difference = compare(model(tf.add), model(tf.subtract)).difference
    assert (difference.output, difference.first_node) == ("y", "culprit")
    assert "x [3,4] = " in difference.input


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        pytest.param(tf.abs, lambda x: x, id="negatives"),
        pytest.param(lambda x: x * 0, tf.zeros_like, id="NaN survives a zero"),
        pytest.param(lambda x: tf.math.log(tf.exp(x)), lambda x: x, id="overflow"),
        pytest.param(lambda x: tf.sqrt(x * x), tf.abs, id="overflow of a square"),
        pytest.param(lambda x: tf.cast(tf.cast(x, tf.half), x.dtype), lambda x: x, id="narrowing"),
        pytest.param(lambda x: x > 0.37, lambda x: x >= 0.37, id="a threshold"),
        pytest.param(lambda x: x * 1e-12, lambda x: x * 1.01e-12, id="tiny outputs"),
        pytest.param(
            lambda x: tf.where(x > 0, tf.tanh(x), -1e9),
            lambda x: tf.where(x > 0, tf.sigmoid(x), -1e9),
            id="behind a mask",
        ),
        pytest.param(lambda x: x, lambda x: tf.cast(x, tf.float64), id="dtype"),
        pytest.param(lambda x: x, lambda x: x + tf.zeros([1, 1, 1]), id="shape"),
        pytest.param(lambda x: x, lambda x: tf.reshape(x, [3, 4]), id="one batch size"),
        pytest.param(tf.as_string, lambda x: tf.as_string(x, precision=3), id="strings"),
        pytest.param(
            lambda x: tf.argmax(tf.sigmoid(x), 1), lambda x: tf.argmax(x, 1), id="saturation"
        ),
        pytest.param(
            lambda x: tf.math.log(1 - tf.abs(x) + 1e-9),
            lambda x: tf.math.log(1 + 1e-9 - tf.abs(x)),
            id="a lost epsilon",
        ),
        pytest.param(
            lambda x: tf.math.log(x * x + 1e-7), lambda x: tf.math.log(x * x + 1e-8), id="epsilon"
        ),
    ],
)
def test_faults_that_mild_inputs_hide_are_caught(right, wrong):
    assert compare(right, wrong).verdict == DIFFERENT


def test_integers_match_exactly():
    def narrowed(x):
        return tf.cast(tf.cast(x, tf.int16), tf.int64)

    assert compare(lambda x: x, narrowed, dtype=tf.int64).verdict == DIFFERENT
    assert (
        compare(lambda x: x + 10**9, lambda x: x + (10**9 + 1), dtype=tf.int64).verdict == DIFFERENT
    )


@pytest.mark.parametrize(
    "step", [lambda x, y: tf.argmax(tf.stack([x, y], -1), -1), lambda x, y: tf.as_string(y, 9)]
)
def test_a_near_tie_is_excused_and_reported(step):
    found = compare(lambda x: step(x, x * 0.1 * 10), lambda x: step(x, x))
    assert (found.verdict, found.near_ties > 0) == (EQUIVALENT, True)
    assert "near-tie" in found.notes[-1]


@pytest.mark.parametrize("activation", [tf.tanh, tf.nn.relu6, tf.nn.softmax])
def test_rounding_that_an_activation_amplifies_is_excused(activation):
    rng = np.random.default_rng(1)
    weights, scale = rng.normal(size=(256, 64)).astype("f"), rng.normal(size=64).astype("f")
    found = compare(
        lambda x: activation(x @ weights * scale),
        lambda x: activation(x @ (weights * scale)),
        shape=(64, 256),
    )
    assert found.verdict == EQUIVALENT, found.reason


def test_images_and_sequences_are_large_enough_to_matter():
    def network(gain):
        def layers(x):
            for _ in range(5):
                x = tf.nn.conv2d(x, tf.fill([3, 3, 3, 3], gain), 2, "VALID")
            return tf.reduce_sum(x, [1, 2])

        return layers

    assert compare(network(0.1), network(0.2), shape=(None, None, None, 3)).verdict == DIFFERENT
    assert compare(lambda x: x[:, :128], lambda x: x, shape=(None, None)).verdict == DIFFERENT


def test_a_dangling_colocation_or_a_variant_is_never_equivalent():
    broken = of_x(tf.tanh)
    nodes(broken)["Tanh"].attr["_class"].list.s.append(b"loc:@gone")
    assert graphwright.verify(of_x(tf.tanh), broken).verdict == DIFFERENT

    def as_list(x):
        return tf.raw_ops.TensorListFromTensor(tensor=x, element_shape=[4])

    assert compare(as_list, lambda x: as_list(x * 2)).verdict == NOT_VERIFIED


def test_tolerances_follow_the_dtype_and_can_be_given():
    def models(dtype, **check):
        return compare(lambda x: x, lambda x: x * (1 + 1e-6), dtype=dtype, check=Check(**check))

    assert models(tf.float32).verdict == EQUIVALENT
    assert models(tf.float64).verdict == DIFFERENT
    assert models(tf.float64, rtol=1e-5).verdict == EQUIVALENT
    assert models(tf.float32, rtol=0, atol=0).verdict == DIFFERENT


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda x: tf.sqrt(-1 - x * x), "all NaN"),
        (lambda x: tf.debugging.check_numerics(x / 0, "never finite"), "never finite"),
    ],
)
def test_a_check_that_proves_nothing_is_not_verified(model, reason):
    found = compare(model, model)
    assert found.verdict == NOT_VERIFIED
    assert reason in found.reason
    assert "Check(samples=" in found.reason


def test_an_empty_output_shows_something_only_if_no_input_could_fill_it():
    def rare(x):
        return tf.boolean_mask(x, tf.reduce_all(tf.equal(x * 7, [1, 2, 3, 4]), 1))

    assert compare(rare, rare).verdict == NOT_VERIFIED
    assert compare(lambda x: tf.zeros([0]), lambda x: tf.ones([0])).verdict == EQUIVALENT


def test_an_output_that_never_moves_is_flagged():
    def flat(x):
        return tf.ones_like(x)

    assert compare(flat, flat).unmoved_outputs == ["y"]
    assert compare(tf.tanh, tf.tanh).unmoved_outputs == []


def test_a_changed_interface_is_noticed():
    before = of_x(tf.tanh)
    assert "only the shape [1,4]" in graphwright.verify(before, of_x(tf.tanh, shape=(1, 4))).reason
    renamed = build(lambda: tf.tanh(placeholder("image"), name="y"))
    assert "matched by name" in graphwright.verify(before, renamed).reason
    nodes(renamed := of_x(tf.tanh))["y"].name = "z"
    assert "no output 'y'" in graphwright.verify(before, renamed).reason


def test_a_result_that_tensorflow_rejects_is_different():
    broken = of_x(tf.tanh)
    nodes(broken)["Tanh"].attr["T"].type = tf.string.as_datatype_enum
    assert graphwright.verify(of_x(tf.tanh), broken).verdict == DIFFERENT


def test_the_budget_of_time_holds():
    def endless(x):
        return v1.while_loop(
            lambda v: tf.size(v) > 0, lambda v: [v + 1], [x], return_same_structure=True
        )[0]

    found = compare(endless, endless, check=Check(max_seconds=1.5))
    assert (found.verdict, "Check(max_seconds=" in found.reason) == (NOT_VERIFIED, True)
    assert found.interrupted
    assert found.seconds < 20


def test_the_budget_of_memory_holds():
    def greedy(x):
        return x + tf.reduce_sum(tf.fill([1 << 28], x[0, 0]))

    found = compare(greedy, greedy, check=Check(max_memory_bytes=256 << 20))
    assert (found.verdict, "max_memory_bytes=" in found.reason) == (NOT_VERIFIED, True)
    assert found.interrupted
    only_second = compare(lambda x: x, greedy, check=Check(max_memory_bytes=256 << 20))
    assert (only_second.verdict, "runs out of memory" in only_second.reason) == (DIFFERENT, True)


def test_a_wrong_pass_is_named_and_nothing_is_returned(monkeypatch):
    @dataclass(frozen=True)
    class Flip(GraphPass):
        name = "flip"

        def apply(self, rewriter):
            node = rewriter.graph.main.get("sub")
            rewriter.set_inputs(node, node.inputs[::-1])

    monkeypatch.setitem(catalog._catalogue(), "flip", Flip)
    pipeline = "prune prune flip clone_constants"
    with pytest.raises(ModelsDifferError, match="The pass flip") as caught:
        rewrite_here(of_x(lambda x: x - 1).SerializeToString(), pipeline)
    assert caught.value.verification.difference.first_node == "sub"


@pytest.mark.parametrize("seed", range(6))
def test_mutants_are_caught_and_correct_rewrites_pass(seed):
    graph_def, outputs = random_graph(seed, stateful=True), ["y", "train"]
    rewritten = rewrite(graph_def, "prune training", outputs=outputs, verify="require")
    assert rewritten.report.verification.verdict == EQUIVALENT
    feeds = mutants.random_graph_feeds(10)
    expected = mutants.observe(graph_def, outputs, feeds)
    made = filter(None, (mutants.mutate(graph_def, k, random.Random(seed)) for k in mutants.KINDS))
    faulty = [
        m for m in made if mutants.behaves_differently(expected, mutants.observe(m, outputs, feeds))
    ]
    # A fault may be in an initializer.
    assert {
        graphwright.verify(graph_def, m, outputs=[*outputs, "init"]).verdict for m in faulty
    } == {DIFFERENT}


@pytest.mark.parametrize("path", corpus.models("graphdef"))
def test_a_real_model_verifies_against_itself(path):
    found = graphwright.verify(path, path)
    assert found.verdict == EQUIVALENT, found.reason


def test_a_difference_is_placed_though_all_the_tensors_would_not_fit_in_memory():
    def chain(flip):
        def model(x):
            x = tf.tile(x, [512, 1024])
            for number in range(120):
                x = (tf.negative if number == flip else tf.identity)(x + 1, name=f"n{number}")
            return x[:1, :4]

        return model

    found = compare(chain(None), chain(100), (1, 4), check=Check(max_memory_bytes=1200 << 20))
    assert (found.verdict, found.difference.first_node) == (DIFFERENT, "n100")
