"""Only rounding is excused: as far as it moves the original, or where it tips a near-tie."""

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright import Check
from tests.support.control_flow import PLACES
from tests.support.graphs import DIFFERENT, EQUIVALENT, compare, of_x, rewrite, weights

RAMP = np.linspace(0.3, 3, 4, dtype="f")


def tied(x):
    """Columns that are equal but for their rounding."""
    return x[:, :1] * RAMP / RAMP


@pytest.mark.parametrize(
    "jump",
    [
        lambda x: tf.argmax(x, 1),
        lambda x: tf.argsort(x),
        lambda x: x > x[:, :1],
        lambda x: tf.floor(x - x[:, :1] + 1),
        lambda x: tf.cast(x - x[:, :1] + 1, tf.int32),
    ],
)
def test_a_near_tie_at_each_kind_of_jump_is_excused(jump):
    found = compare(lambda x: jump(tied(x)), lambda x: jump(x[:, :1] * np.ones(4, "f")))
    assert (found.verdict, found.near_ties > 0) == (EQUIVALENT, True), found.reason


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize(("error", "verdict"), [(0, EQUIVALENT), (1e-2, DIFFERENT)])
def test_a_near_tie_inside_control_flow_is_told_from_a_fault(where, error, verdict):
    def model(columns):
        def ranks(x):
            return tf.cast(tf.argsort(columns(x)), x.dtype) + x

        return PLACES[where](ranks)

    found = compare(model(tied), model(lambda x: x[:, :1] * (1 + error * RAMP)))
    assert (found.verdict, found.near_ties > 0) == (verdict, verdict == EQUIVALENT), found.reason


@pytest.mark.parametrize(("error", "verdict"), [(0, EQUIVALENT), (1e-2, DIFFERENT)])
def test_an_output_in_a_branch_that_a_near_tie_leaves_is_told_from_a_fault(error, verdict):
    def model(columns):
        def only_if_not_above(x):
            x = tf.tanh(x)
            steps = tf.reduce_sum(tf.cast(columns(x) > x[:, :1], x.dtype))
            return tf.raw_ops.Switch(data=x, pred=steps > 0).output_false

        return only_if_not_above

    first, second = lambda x: x[:, :1] * np.ones(4, "f"), lambda x: tied(x) * (1 + error * RAMP)
    found = compare(model(first), model(second))
    assert (found.verdict, found.near_ties > 0) == (verdict, verdict == EQUIVALENT), found.reason


def test_a_branch_that_huge_values_decide_by_their_rounding_shows_no_difference():
    def model(gains):
        def only_if_they_cancel(x):
            total = tf.abs(tf.reduce_sum(x * np.float32(gains))) + 1
            return tf.raw_ops.Switch(data=x, pred=total > 1e9).output_false

        return only_if_they_cancel

    found = compare(model([1, 1, 1, 1]), model(1 + 2.0**-23 * np.arange(4)), (1, 4))
    assert found.verdict == EQUIVALENT, found.reason


def test_a_detector_that_ranks_inside_a_map_survives_folding():
    def detector(x):
        scores = x @ (np.ones((4, 1), "f") * RAMP) / RAMP
        return tf.map_fn(lambda row: tf.math.top_k(row, 2)[1], scores, fn_output_signature="int32")

    report = rewrite(of_x(detector), "inference", verify="require").report
    assert report.verification.near_ties > 0


@pytest.mark.parametrize(
    "amplify",
    [
        lambda new, old: (new - old) * 1e5,
        lambda new, old: tf.sin(new * 1e4),
        lambda new, old: tf.exp((new - old) * 1e4),
        # The jump is nowhere near a tie, and excuses nothing that passes by it.
        lambda new, old: tf.where(old > -5, (new - old) * 1e5, 0),
        lambda new, old: tf.math.top_k((new - old) * 1e5 + old, 2)[0],
        lambda new, old: tf.floor((new - old) * 1e6),
    ],
)
@pytest.mark.parametrize("factors", [(1, 1.00005), (1.00005, 1)])
def test_an_amplified_error_is_a_difference(amplify, factors):
    first, second = (lambda x, f=f: amplify(tf.tanh(x) * f, tf.tanh(x)) for f in factors)
    assert compare(first, second).verdict == DIFFERENT


def test_tolerances_do_not_widen_what_is_a_near_tie():
    def model(threshold):
        return lambda x: tf.cast(tf.tanh(x) * threshold > 0.5, tf.float32) * 100

    loose = Check(rtol=0.5, atol=0.5)
    assert compare(model(1.0), model(1.2), (64, 4), check=loose).verdict == DIFFERENT


def test_the_largest_error_is_of_ordinary_inputs():
    found = compare(lambda x: x @ weights(4, 4) * 0.3, lambda x: x @ (weights(4, 4) * 0.3))
    assert (found.verdict, 0 < found.max_error < 1e-5) == (EQUIVALENT, True)


@pytest.mark.parametrize(("new_scale", "verdict"), [(0.3, EQUIVALENT), (0.301, DIFFERENT)])
def test_rounding_that_grows_inside_a_call_is_told_from_a_fault(new_scale, verdict):
    def model(scale):
        def sensitive(x):
            x = tf.tanh(x @ (1.7 * np.eye(4, dtype=np.float32)) * scale)
            for _ in range(14):
                x = tf.sin(x * 3.1)
            return x

        return of_x(tf.function(sensitive, autograph=False))

    found = graphwright.verify(model(0.3), rewrite(model(new_scale), "inference").model)
    assert (found.verdict, found.near_ties) == (verdict, 0)


@pytest.mark.parametrize(("error", "verdict"), [(3e-6, EQUIVALENT), (1e-4, DIFFERENT)])
def test_large_inputs_may_amplify_the_rounding_of_a_long_sum(error, verdict):
    assert compare(tf.sin, lambda x: tf.sin(x * (1 + error))).verdict == verdict
