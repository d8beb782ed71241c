import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from tests.support.graphs import declined, normal, of_x, ops, rewrite, run

PIPELINE = "prune replace_lists inline_functions prune"
OPEN = (None, None, 3)
W = normal(3, 3) / 2


def scan(x):
    return tf.scan(lambda state, row: tf.tanh(row + state @ W), x, tf.zeros_like(x[0]))


def filled(x, steps, index=lambda i: i, row=lambda x, i: tf.gather(x, i) * 2, **settings):
    """A list after a loop has written it."""
    array = tf.TensorArray(x.dtype, **{"size": tf.shape(x)[0], **settings})
    body = lambda i, array: (i + 1, array.write(index(i), row(x, i)))  # noqa: E731
    return tf.while_loop(lambda i, _: i < steps, body, [0, array])[1]


def length(x):
    return tf.shape(x)[0]


def two_lists(x):
    doubled, signs = tf.map_fn(lambda r: (r * 2, r > 0), x, fn_output_signature=(x.dtype, tf.bool))
    return tf.where(signs, doubled, x)


FILLS = {
    "scan": (scan, True),
    "nested": (lambda x: tf.map_fn(lambda rows: tf.map_fn(tf.tanh, rows), x), True),
    "two lists": (two_lists, True),
    "stops early": (lambda x: filled(x, length(x) // 2 + 1).stack(), True),
    "grows": (lambda x: filled(x, length(x), size=0, dynamic_size=True).stack(), True),
    "backwards": (lambda x: filled(x, length(x), lambda i: length(x) - 1 - i).stack(), False),
    "last only": (lambda x: filled(x, length(x), lambda i: 0, size=1).stack(), False),
}


@pytest.mark.parametrize(("function", "is_mined"), FILLS.values(), ids=FILLS)
def test_both_sizes_stay_open_under_litert(function, is_mined, tmp_path):
    before = of_x(function, OPEN)
    result = rewrite(before, PIPELINE, outputs=["y"], output=tmp_path / "m.tflite")
    changes = [change.name for change in result.report.passes[1].changes]
    assert ("loops strip-mined" in changes) == is_mined and not declined(result)
    runner = Interpreter(str(tmp_path / "m.tflite")).get_signature_runner()
    for steps, batch in ((7, 2), (1, 5), (50, 1), (9, 3), (7, 2)):
        x = normal(steps, batch, 3)
        np.testing.assert_allclose(runner(x=x)["y"], run(before, "y:0", x=x), atol=1e-5)


@pytest.mark.parametrize("rows", [0, 40])
def test_a_loop_that_never_runs_leaves_zeros(rows):
    before = of_x(lambda x: filled(x, length(x) - 40, element_shape=[3]).stack(), (None, 3))
    after = rewrite(before, PIPELINE, outputs=["y"]).model
    assert not any("TensorList" in op for op in ops(after))
    answer = run(after, "y:0", x=normal(rows, 3))
    assert answer.shape == (rows, 3) and not answer.any()


def test_pinned_sizes_reach_through_stacked_loops(tmp_path):
    before = of_x(lambda x: scan(scan(x)), OPEN)
    pipeline = f'pin_inputs(shape="x=40,2,3") {PIPELINE}'
    result = rewrite(
        before, pipeline, outputs=["y"], output=tmp_path / "m.tflite", verify="require"
    )
    [output] = Interpreter(str(tmp_path / "m.tflite")).get_output_details()
    assert list(output["shape_signature"]) == [40, 2, 3]
    assert "PAD" not in {op.name for op in result.report.passes[-1].changes}


def test_a_size_that_the_loop_changes_stays_open():
    def model(x):
        def body(i, grown, array):
            return i + 1, tf.concat([grown, x], 0), array.write(i, tf.reduce_sum(grown, 0))

        shapes = [tf.TensorShape([]), tf.TensorShape([None, 3]), tf.TensorShape(None)]
        start = [0, x, tf.TensorArray(x.dtype, 3)]
        _, grown, array = tf.while_loop(lambda i, *_: i < 3, body, start, shapes)
        return array.stack() + tf.cast(length(grown), x.dtype)

    before, x = of_x(model, (2, 3)), normal(2, 3)
    after = rewrite(before, f"{PIPELINE} fold_constants", outputs=["y"]).model
    np.testing.assert_allclose(run(after, "y:0", x=x), run(before, "y:0", x=x), rtol=1e-6)


def ragged(x):
    return filled(x, 2, row=lambda x, i: x[: i + 1], size=2, infer_shape=False)


REFUSALS = {
    "it is read by index, and its elements may differ in shape": lambda x: ragged(x).read(0),
    "it is given to TensorListConcatV2": lambda x: ragged(x).concat(),
    "LiteRT cannot update a tensor of string": lambda x: filled(
        tf.as_string(x), 1, row=tf.gather
    ).stack(),
    "it is fed or fetched, or meets a list of unknown origin": lambda x: filled(x, 1).flow,
}


@pytest.mark.parametrize(("reason", "function"), REFUSALS.items())
def test_refusals(reason, function):
    result = rewrite(of_x(function, (None, 3)), PIPELINE, outputs=["y"])
    assert list(declined(result).values()) == [reason]
    assert "TensorListSetItem" in ops(result.model)


def test_the_default_target_gains_xla_only_for_a_model_that_writes_a_list():
    mapped = of_x(lambda x: tf.map_fn(tf.sin, x))
    assert rewrite(mapped, "replace_lists").report.target == "portable+xla"
    assert rewrite(of_x(tf.sin), "replace_lists").report.target == "portable"
