"""Rules and verification where a size is 0."""

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from tests.support.default_settings import deployed_answers
from tests.support.graphs import (
    DIFFERENT,
    EQUIVALENT,
    compare,
    declined,
    of_x,
    ops,
    rewrite,
    run,
    weights,
)
from tests.support.plugins import write_plugin

IMAGE = (None, None, None, 3)


def padded_layer(x, amount=2):
    padding = [[0, 0], [amount, amount], [amount, amount], [0, 0]]
    return tf.nn.relu(tf.nn.conv2d(x, weights(3, 3, 3, 4), 1, padding) * weights(4) + weights(4))


@pytest.mark.parametrize(
    ("sizes", "is_joined"),
    [
        (lambda pairs: [tf.shape(pairs)[0], -1], False),
        (lambda pairs: [-1, tf.shape(pairs)[0]], False),
        (lambda pairs: [0, -1], False),
        (lambda pairs: [tf.shape(pairs)[0] * 2, tf.shape(pairs)[0] + 1], True),
    ],
)
@pytest.mark.parametrize("shape", [(0, 6, 2), (5, 0, 2)])
def test_reshapes_are_joined_only_where_an_empty_tensor_keeps_its_shape(sizes, is_joined, shape):
    graph = of_x(lambda x: tf.reshape(y := tf.reshape(x, [-1, 2]), sizes(y)), (None, None, 2))
    result = rewrite(graph, "simplify", outputs="y")
    assert bool(result.report.passes[0].changes) == is_joined
    assert (
        run(result.model, "y:0", x=np.zeros(shape)).shape
        == run(graph, "y:0", x=np.zeros(shape)).shape
    )


def test_a_convolution_is_fused_unless_it_may_see_padding_alone():
    def served(amount, shape):
        graph = of_x(lambda x: padded_layer(x, amount), shape)
        return rewrite(graph, "serving(drop_nan=true)", outputs="y")

    assert "_FusedConv2D" in ops(served(1, IMAGE).model)
    assert "_FusedConv2D" in ops(served(2, (None, 5, 5, 3)).model)
    assert "an empty image would crash" in str(declined(served(2, IMAGE)))


def test_results_take_empty_inputs_under_default_settings():
    def sum_of_nothing(x):
        return tf.matmul(x, tf.tanh(x)[:, :4], transpose_a=True) + weights(4) + weights(4, seed=1)

    def reshaped_twice(x):
        pairs = tf.reshape(tf.nn.bias_add(x, weights(2)), [-1, 2])
        return tf.reshape(tf.tanh(pairs * 1.0), [tf.shape(x)[0], -1])

    originals = {
        "reshapes": (of_x(reshaped_twice, (None, 6, 2)), np.zeros((0, 6, 2), np.float32)),
        "image": (of_x(padded_layer, IMAGE), np.zeros((1, 0, 4, 3), np.float32)),
        "product": (of_x(sum_of_nothing), np.zeros((0, 4), np.float32)),
    }
    results = {
        (name, preset): (rewrite(graph, preset, outputs="y").model, x)
        for name, (graph, x) in originals.items()
        for preset in ("inference", "serving")
    }
    assert all("BiasAdd" in ops(graph) for graph, _ in results.values())
    for (name, _), answers in deployed_answers(results).items():
        graph, x = originals[name]
        for answer in answers.values():
            np.testing.assert_allclose(answer.value, run(graph, "y:0", x=x), atol=1e-6, strict=True)


def test_verification_sees_another_shape_on_an_empty_input():
    def rows(x, source):
        pairs = tf.reshape(x, [-1, 2])
        return tf.reshape(source(x, pairs), [tf.shape(pairs)[0], -1])

    first, second = (lambda x, n=n: rows(x, lambda *both: both[n]) for n in (1, 0))
    found = compare(first, second, (None, None, 2))
    assert (found.verdict, found.difference.input[:12]) == (DIFFERENT, "empty inputs")
    assert compare(first, second, (3, 5, 2)).verdict == EQUIVALENT


def test_an_input_that_only_an_empty_trial_moves_proves_nothing():
    def function(x):
        return tf.reduce_sum(x * np.nan)

    assert "all NaN or empty" in compare(function, function).reason


def test_a_crash_on_an_empty_input_is_a_difference_and_names_its_pass(cli, tmp_path):
    def layer(x):
        padding = [[0, 0], [2, 2], [2, 2], [0, 0]]
        return tf.nn.relu(tf.nn.conv2d(x, weights(3, 3, 3, 4), 1, padding) - weights(4))

    (tmp_path / "m.pb").write_bytes(of_x(layer, (1, None, 4, 3)).SerializeToString())
    body = "return build.op('BiasAdd', match.x, build.constant(-match.c))"
    plugin = write_plugin(tmp_path, body, 'op("Sub", "x", constant("c"))')
    flags = ["-o", tmp_path / "out.pb", "-p", "mine", "--plugin", plugin]
    status, printed = cli("rewrite", tmp_path / "m.pb", *flags)
    assert (status, "Pass at fault: mine" in printed) == (1, True)
    assert "crashes TensorFlow" in " ".join(printed.split())
    assert not (tmp_path / "out.pb").exists()


def test_a_first_model_that_crashes_on_an_empty_input_is_still_verified():
    crashing = rewrite(
        of_x(padded_layer, (1, 4, 4, 3)), "serving(drop_nan=true)", outputs="y"
    ).model
    [x] = (node for node in crashing.node if node.name == "x")
    x.attr["shape"].shape.dim[1].size = -1
    found = graphwright.verify(crashing, crashing)
    assert found.verdict == EQUIVALENT
    assert "The first model crashes TensorFlow on an empty input." in found.notes
