import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import build, nodes, of_x, placeholder, refused, rewrite, run, v1
from tests.support.saved_models import in_python, save_v1


def model(shape=(2,), dtype=tf.float32):
    return build(lambda: tf.identity(placeholder("gain", shape, dtype), name="y"))


@pytest.mark.parametrize(
    ("shape", "dtype", "text", "expected"),
    [
        ((), tf.bool, "False", False),
        ((), tf.float32, "0.5", 0.5),
        ((2,), tf.float32, "-inf", [-np.inf, -np.inf]),
        ((None,), tf.int64, "[1, 2, 3]", [1, 2, 3]),
        ((), tf.string, "a=b", b"a=b"),
    ],
)
def test_a_fixed_value_needs_no_feed(shape, dtype, text, expected):
    result = rewrite(model(shape, dtype), f'pin_inputs(value="gain={text}")', verify="require")
    np.testing.assert_equal(run(result.model, "y:0"), expected)


def test_a_named_input_can_be_fixed_and_then_removed():
    before = of_x(lambda x: tf.cond(placeholder("flag", None, tf.bool), lambda: x, lambda: -x))
    pipeline = "pin_inputs(flag=false) resolve_branches remove_identities prune"
    after = rewrite(before, pipeline, inputs=["x", "flag"], verify="require").model
    assert "flag" not in nodes(after)


def test_a_fixed_input_that_is_an_output_survives():
    after = rewrite(model(), "pin_inputs(value=gain=1) prune", outputs=["gain"]).model
    np.testing.assert_equal(run(after, "gain:0"), [1, 1])


def test_a_shape_narrows_what_was_declared():
    result = rewrite(model((None, 4, None)), 'pin_inputs(shape="gain=3,?,?")', verify="require")
    assert [dim.size for dim in nodes(result.model)["gain"].attr["shape"].shape.dim] == [3, 4, -1]


@pytest.mark.may_not_fire
def test_a_shape_must_fit_the_default():
    before = build(lambda: -v1.placeholder_with_default([1.0], [None], name="gain"))
    with refused("INVALID_OPTION", "default value"):
        rewrite(before, "pin_inputs(shape=gain=2)")


@pytest.mark.may_not_fire
def test_an_unknown_name_gets_the_nearest():
    with refused("UNKNOWN_INPUT", "'gain'"):
        rewrite(model(), "pin_inputs(value=gian=1)")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "Say what"),
        ("value=false", "does not name"),
        ("value=gain=1 value=gain:0=2", "twice"),
        ("value=gain=0.5", "int32"),
        ("value=gain=many", "int32"),
        ("value=gain=1", "Fix its shape"),
        ("value=gain=[[1]]", "does not fit"),
        ("shape=gain=two", "does not parse"),
    ],
)
@pytest.mark.may_not_fire
def test_bad_settings_are_explained(options, message):
    with refused("INVALID_OPTION", message):
        rewrite(model((None,), tf.int32), f"pin_inputs({options})")


@pytest.mark.parametrize("listed", [False, True], ids=["listed by none", "listed by one"])
def test_a_flag_is_fixed_for_the_signatures_that_read_it(tmp_path, listed):
    def signatures():
        x, flag = placeholder(), v1.placeholder_with_default(False, [], "flag")
        y = tf.cond(flag, lambda: x * 2, lambda: x)
        return {
            "serving_default": ({"x": x, "flag": flag} if listed else {"x": x}, {"y": y}),
            "also": ({"x": x}, {"y": y + 1}),
            "without": ({"x": x}, {"y": -x}),
        }

    original, out = save_v1(tmp_path / "in", signatures), tmp_path / "out"
    rewrite(original, "pin_inputs(flag=true) inference", output=out, verify="require")
    for key, expected in {"serving_default": [2, 4], "also": [3, 5], "without": [-1, -2]}.items():
        assert in_python(out, key, x=np.float32([1, 2]))["y"].tolist() == expected
