"""Large values hide no error in small ones: in one tensor, or in another sample."""

import jax
import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright import Check
from graphwright_rewriters.verify.policy import Slack, Tolerance
from graphwright_rewriters.verify.slices import SliceScales
from tests.support.graphs import (
    APPROXIMATE,
    DIFFERENT,
    EQUIVALENT,
    build,
    checked,
    compare,
    normal,
    of_x,
    placeholder,
    run,
    v1,
    weights,
)
from tests.support.lite import converted
from tests.support.saved_models import save


def detector(factor, join=lambda parts: tf.concat(parts, 1)):
    return lambda x: join([tf.sigmoid(x) * 640, tf.sigmoid(x) * (1e-3 * factor)])


@pytest.mark.parametrize(
    ("shape", "join"),
    [
        ((None, 4), lambda parts: tf.concat(parts, 1)),
        ((1, 4), lambda parts: tf.concat([parts[0], parts[1][:, :1]], 1)),
        ((None, 4), lambda parts: tf.concat(parts, 0)),
        ((None, 3, 3), lambda parts: tf.stack(parts, 2)),
        ((None, 4), lambda parts: tf.reshape(tf.stack(parts, 2), [-1])),
    ],
    ids=["columns", "one value", "rows", "channels", "interleaved"],
)
def test_a_small_slice_is_held_to_its_own_scale(shape, join):
    assert compare(detector(1, join), detector(1.02, join), shape).verdict == DIFFERENT


def test_a_small_slice_of_a_variables_update_is_held_to_its_own_scale():
    def model(factor):
        def make():
            total = v1.get_variable("total", initializer=tf.zeros([3, 8]), use_resource=True)
            tf.group(total.assign_add(detector(factor)(placeholder("x", (3, 4)))), name="step")

        return build(make)

    assert graphwright.verify(model(1), model(2), outputs=["step"]).verdict == DIFFERENT


def test_an_error_in_a_small_slice_is_no_near_tie():
    def model(factor):
        return lambda x: detector(factor)(x) > 7e-4

    assert compare(model(1), model(1.5)).verdict == DIFFERENT


def test_a_small_slice_of_a_tflite_file_is_held_to_its_own_scale(tmp_path):
    original, other = (save(tmp_path / str(factor), detector(factor)) for factor in (1, 2))
    for folder, wanted in ((original, EQUIVALENT), (other, DIFFERENT)):
        (tmp_path / "m.tflite").write_bytes(converted(folder))
        assert graphwright.verify(original, tmp_path / "m.tflite").verdict == wanted


def test_a_small_slice_of_an_hlo_result_is_held_to_its_own_scale(tmp_path):
    for factor in (1, 2):
        scales = np.float32([640, 640, 640, 1e-3 * factor])
        lowered = jax.jit(lambda x, s=scales: jax.nn.sigmoid(x) * s).lower(normal(3, 4))
        (tmp_path / f"{factor}.hlo").write_text(lowered.compiler_ir("hlo").as_hlo_text())
    assert graphwright.verify(tmp_path / "1.hlo", tmp_path / "2.hlo").verdict == DIFFERENT


def test_a_slice_that_is_small_since_it_cancels_may_round_as_the_large_ones_do():
    def model(total):
        def body(x):
            boxes = x @ weights(4, 4) * 640
            return tf.concat([boxes, total(boxes)], 1)

        return body

    first = model(lambda b: tf.reduce_sum(b - tf.reduce_mean(b, 1, True), 1, True))
    second = model(lambda b: tf.reduce_sum(b, 1, True) - 4 * tf.reduce_mean(b[:, ::-1], 1, True))
    assert compare(first, second).verdict == EQUIVALENT


def held_to_two_percent(first, second, *samples):
    check = Check(samples=[{"x": x} for x in samples], max_error=0.02)
    return compare(first, second, (None, samples[0].shape[1]), check=check)


def test_a_budget_holds_for_each_sample_and_each_scale_of_row():
    small, large = normal(20, 4), normal(20, 4, seed=1)
    for samples in ([small, 5 * large], [np.concatenate([small, 100 * large[:1]])]):
        assert held_to_two_percent(tf.identity, lambda x: x + 0.1, *samples).verdict == DIFFERENT
    assert held_to_two_percent(tf.identity, lambda x: x + 0.05, 5 * large).verdict == APPROXIMATE


def test_a_budget_bounds_the_rms_error():
    x = normal(50, 40)
    found = held_to_two_percent(tf.identity, lambda x: x + 0.05, x)
    (error,) = found.accuracy.outputs
    assert error.max_relative_error == pytest.approx(0.05 / abs(x).max(), rel=1e-3)
    assert error.rms_relative_error == pytest.approx(0.05 / np.sqrt((x * x).mean()), rel=1e-3)
    assert (found.verdict, "RMS" in found.reason) == (DIFFERENT, True)


@pytest.mark.parametrize("rows", [1, 50])
def test_a_budget_holds_for_small_columns(rows):
    for factor, wanted in ((1.01, APPROXIMATE), (1.03, DIFFERENT)):
        assert held_to_two_percent(detector(1), detector(factor), normal(rows, 4)).verdict == wanted


@pytest.mark.parametrize(("scale", "wanted"), [(1 / 12, APPROXIMATE), (1 / 1000, DIFFERENT)])
def test_only_far_smaller_columns_have_a_largest_error_of_their_own(scale, wanted):
    x, bump = normal(200, 8) * np.float32([1] * 4 + [scale] * 4), np.zeros((200, 8), np.float32)
    bump[0, -1] = 0.05 * abs(x[:, 4:]).max()
    check = Check(samples=[{"x": x}], max_error=0.02)
    assert compare(tf.identity, lambda x: x + bump, x.shape, check=check).verdict == wanted


def test_a_large_sample_does_not_make_up_for_the_choices_of_another():
    usual, flipped = abs(normal(1000, 2)), -abs(normal(10, 2))
    check = Check(samples=[{"x": usual}, {"x": flipped}], min_agreement=0.95)
    assert compare(tf.identity, abs, (None, 2), check=check).verdict == DIFFERENT


def test_the_search_keeps_the_weight_of_the_small_columns():
    def model(x):
        boxes = x @ tf.constant(normal(64, 32), name="boxes") * 1000
        scores = (x + 30) @ tf.constant(centred, name="scores")
        return tf.concat([boxes, scores], 1)

    centred, x = normal(64, 32, seed=1) - normal(64, 32, seed=1).mean(0), normal(100, 64, seed=2)
    before, check = of_x(model, (None, 64)), Check(samples=[{"x": x}], max_error=0.02)
    result = checked(before, "quantize_weights", check=check)
    assert result.report.verification.accuracy.kept_weights == ["scores"]
    expected, actual = (run(graph, "y:0", x=x)[:, 32:] for graph in (before, result.model))
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("noise", "is_ordinary", "agrees"), [(1, False, True), (0.01, False, False), (1, True, False)]
)
def test_an_extreme_input_whose_top_choice_is_chaotic_may_choose_any_class(
    noise, is_ordinary, agrees
):
    expected, moved, actual = np.eye(3, 100, dtype=np.float32)[:, None]
    slices = SliceScales()
    for _ in range(100):
        slices.add(np.full_like(expected, 1e-2) * np.float32(np.arange(100) != 2) + 1e-20)
    slack = Slack(noise, is_ordinary, slices=slices, noise_by_value=noise * abs(moved - expected))
    assert (not Tolerance().gap(expected, actual, slack=slack).mismatch) == agrees
