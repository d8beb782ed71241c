import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright import Check
from tests.support.graphs import (
    DIFFERENT,
    EQUIVALENT,
    NOT_VERIFIED,
    build,
    compare,
    of_x,
    placeholder,
    refused,
    v1,
)


def test_indices_cover_the_whole_table_even_inside_a_function():
    def lookup(last_row):
        table = np.append(np.arange(4999.0), last_row)
        return tf.function(lambda x: tf.gather(table, tf.reshape(x, [-1])), autograph=False)

    assert compare(lookup(1), lookup(1), dtype=tf.int32).trials > 30
    assert compare(lookup(1), lookup(2), dtype=tf.int32).verdict == DIFFERENT


@pytest.mark.parametrize(
    ("model", "shape", "dtype"),
    [
        (lambda x: x @ tf.ones([37, 2]), None, tf.float32),
        (lambda x: x + tf.range(13.0), (None,), tf.float32),
        (lambda x: tf.nn.conv2d(x, tf.ones([9, 9, 3, 1]), 1, "VALID"), None, tf.float32),
        (lambda x: tf.fill(x, 1.0), (2,), tf.int32),
        (lambda x: tf.one_hot(x, 7), (None,), tf.uint8),
        (lambda x: x * x, (3,), tf.bfloat16),
        (tf.signal.fft, (8,), tf.complex64),
        (lambda x: tf.quantization.dequantize(x, 0, 1), (3,), tf.quint8),
        (lambda x: tf.audio.decode_wav(x)[0], (), tf.string),
        (tf.io.decode_jpeg, None, tf.string),
        (lambda x: tf.io.decode_png(tf.io.decode_base64(x)), (), tf.string),
        (
            lambda x: tf.map_fn(
                lambda s: tf.io.decode_jpeg(s)[0, 0], x, fn_output_signature=tf.uint8
            ),
            (None,),
            tf.string,
        ),
        (tf.strings.to_number, (None,), tf.string),
        (lambda x: tf.io.decode_csv(x, [[0.0], [0]])[0], (None,), tf.string),
        (
            lambda x: tf.io.parse_example(
                x,
                {
                    "a": tf.io.FixedLenFeature([2, 3], tf.float32),
                    "b": tf.io.VarLenFeature(tf.string),
                },
            )["a"],
            (None,),
            tf.string,
        ),
    ],
)
def test_made_up_inputs_suit_the_model(model, shape, dtype):
    found = compare(model, model, shape=shape, dtype=dtype)
    assert found.verdict == EQUIVALENT, found.reason
    assert found.trials > 30


def test_a_failing_result_that_nothing_uses_does_not_stop_the_check():
    both = tf.function(lambda x: (tf.tanh(x), tf.gather(x, 10**6)), autograph=False)
    assert compare(lambda x: both(x)[0], tf.tanh).verdict == EQUIVALENT
    assert compare(lambda x: both(x)[0], tf.sin).verdict == DIFFERENT


def test_a_shape_can_be_given():
    def model(x):
        return tf.squeeze(x[20_000:20_001], 0)

    assert compare(model, model, shape=(None,)).verdict == NOT_VERIFIED
    assert (
        compare(model, model, shape=(None,), check=Check(shapes={"x": [20_001]})).verdict
        == EQUIVALENT
    )


def test_real_samples_are_used_first(tmp_path):
    def model(trap):
        return lambda x: tf.where(tf.equal(x * 3, 370.5), trap, x)

    np.savez(tmp_path / "données.npz", **{"x:0": np.full((1, 4), 123.5)})
    assert compare(model(0.0), model(1.0)).verdict == EQUIVALENT
    found = compare(model(0.0), model(1.0), check=Check(samples=[tmp_path / "données.npz"]))
    assert found.difference.input.startswith("The sample données.npz")


def test_raw_bytes_keep_their_trailing_zeros(tmp_path):
    def model(x):
        return tf.reshape(tf.io.decode_raw(x, tf.uint8), [3])

    (tmp_path / "raw").write_bytes(b"\x07\0\0")
    for sample in (tmp_path / "raw", {"x": b"\x07\0\0"}):
        found = compare(model, model, shape=(None,), dtype=tf.string, check=Check(samples=[sample]))
        assert (found.verdict, found.sample_trials) == (EQUIVALENT, 1)


def test_a_default_is_tried_both_fed_and_not():
    def model(default, fed):
        def make():
            rate = v1.placeholder_with_default(default, (), name="rate")
            tf.identity(placeholder() * (rate if fed else default), name="y")

        return build(make)

    assert graphwright.verify(model(0.5, True), model(0.25, True)).verdict == DIFFERENT
    assert graphwright.verify(model(0.5, True), model(0.5, False)).verdict == DIFFERENT
    held = Check(hold={"rate": 0.5})
    assert graphwright.verify(model(0.5, True), model(0.5, False), check=held).verdict == EQUIVALENT


@pytest.mark.parametrize(
    ("check", "message"),
    [
        (Check(samples=[{"xx": np.ones((1, 4))}]), "'xx', which is not an input.*Did you mean 'x'"),
        (Check(samples=[{"x": np.ones(4)}]), r"\[4\] for 'x', whose shape is \[\?,4\]"),
        (Check(samples=[{"x": [["a"] * 4]}]), "string values"),
        (Check(shapes={"x": [1, 5]}), r"\[1,5\]"),
        (Check(shapes={"x": [2**62, 4]}), "no tensor has"),
        (Check(hold={"x": "fast"}), "does not parse"),
    ],
)
def test_what_does_not_fit_the_model_is_refused(check, message):
    with refused("INVALID_SAMPLE", message):
        graphwright.verify(of_x(tf.tanh), of_x(tf.tanh), check=check)


def test_a_request_that_lacks_a_last_axis_of_one_is_told_to_add_it(tmp_path):
    (tmp_path / "request.json").write_text('{"instances": [1.0, 2.0]}')
    column, check = of_x(tf.tanh, (None, 1)), Check(samples=[tmp_path / "request.json"])
    with refused("INVALID_SAMPLE", "each value in a list of its own"):
        graphwright.verify(column, column, check=check)


def test_a_large_output_is_held_to_the_scale_of_the_whole():
    def shifted(error):
        offsets = np.zeros(100_000, np.float32)
        offsets[[0, -1]] = 1000, error
        return lambda x: offsets * tf.cast(tf.size(x) >= 0, tf.float32)

    assert compare(shifted(0), shifted(0.005)).verdict == EQUIVALENT
    assert compare(shifted(0), shifted(0.05)).verdict == DIFFERENT


def test_a_pickled_sample_is_never_loaded(tmp_path):
    np.savez(tmp_path / "s.npz", x=np.array([{}], object))
    with refused("INVALID_SAMPLE", "not a readable .npz"):
        compare(tf.tanh, tf.tanh, check=Check(samples=[tmp_path / "s.npz"]))
