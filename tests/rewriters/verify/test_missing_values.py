"""A NaN that the original keeps under default settings must reach the result's output too."""

import pytest
import tensorflow as tf

import graphwright
from graphwright import Check
from tests.support.graphs import (
    DIFFERENT,
    EQUIVALENT,
    build,
    checked,
    compare,
    of_x,
    placeholder,
    weights,
)
from tests.support.plugins import write_plugin
from tests.support.saved_models import save

ON = "default settings, oneDNN on"


def fusable(x):
    """TensorFlow fuses it, and oneDNN's kernel then turns NaN into 0."""
    return tf.nn.relu(tf.nn.bias_add(x @ weights(4, 4), weights(4)))


def unfusable(x):
    return tf.nn.relu(x @ weights(4, 4) + weights(4) * tf.ones_like(x))


@pytest.mark.parametrize("check", [Check(), Check(max_error=0.5)], ids=["exact", "lossy"])
def test_a_nan_that_only_the_second_drops_is_a_difference(check):
    found = compare(unfusable, fusable, check=check)
    assert (found.verdict, found.difference.runtime) == (DIFFERENT, ON)
    assert "where the first model has NaN" in found.reason


@pytest.mark.parametrize("second", [fusable, unfusable])
def test_anything_may_stand_where_the_original_drops_it(second):
    def chosen(layer):
        return lambda x: tf.argmax(layer(x) @ weights(4, 3), 1)

    for found in (compare(fusable, second), compare(chosen(fusable), chosen(second))):
        assert (found.verdict, found.notes) == (EQUIVALENT, [])


def test_one_inputs_nan_does_not_hide_that_anothers_is_lost():
    def model(layer):
        def make():
            x, z = (placeholder(name, (None, 4)) for name in "xz")
            tf.add(x @ weights(4, 4), layer(z), name="y")

        return build(make)

    assert graphwright.verify(model(unfusable), model(fusable)).verdict == DIFFERENT


def test_max_pooling_does_not_excuse_a_lost_nan():
    def model(layer):
        def body(x):
            pooled = tf.nn.max_pool2d(tf.reshape(x, [-1, 2, 2, 1]), 2, 2, "VALID")
            return tf.concat([tf.reshape(pooled, [-1, 1]), layer(x)], 1)

        return body

    assert compare(model(unfusable), model(fusable)).verdict == DIFFERENT


def test_a_tflite_file_keeps_the_nans_that_the_converters_own_keeps(tmp_path):
    """LiteRT's `EXP` turns NaN into 0, and its `LOGISTIC` does not."""
    output = tmp_path / "m.tflite"
    found = graphwright.rewrite(save(tmp_path / "a", tf.exp), output=output).report.verification
    assert found.verdict == EQUIVALENT
    body = (
        "import numpy; two = build.constant(numpy.float32(2)); "
        "power = build.op('Mul', two, build.op('Exp', build.op('Neg', match.x))); "
        "return build.op('RealDiv', two, build.op('AddV2', two, power))"
    )
    plugin, model = (
        write_plugin(tmp_path, body, 'op("Sigmoid", "x")'),
        save(tmp_path / "b", tf.sigmoid),
    )
    if not found.notes:
        pytest.skip("LiteRT keeps that NaN on this processor.")
    with pytest.raises(graphwright.ModelsDifferError, match="a NaN in"):
        graphwright.rewrite(model, "mine", plugins=[plugin], output=output)


def test_a_pass_that_is_asked_to_drop_nan_is_excused_with_a_note(tmp_path):
    def original(x):
        return tf.nn.relu(x @ weights(4, 4) - weights(4) * tf.ones_like(x))

    def rewritten(allows):
        body = (
            f"match.x.node.scope.graph.context.may_drop_nan = {allows}; "
            "return build.op('BiasAdd', match.x, build.constant(-match.c))"
        )
        pattern = 'op("Sub", "x", op("Mul", constant("c"), "ones"))'
        plugin = write_plugin(tmp_path, body, pattern, name=f"mine_{allows}".lower())
        return checked(of_x(original), f"mine_{allows}".lower(), plugins=[plugin])

    assert "As asked" in rewritten(True).report.verification.notes[0]
    with pytest.raises(graphwright.ModelsDifferError, match="NaN"):
        rewritten(False)
