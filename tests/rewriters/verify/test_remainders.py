"""An output that cannot be run excuses none that can."""

import re

import pytest
import tensorflow as tf

import graphwright
from graphwright_rewriters import engine
from graphwright_rewriters.options import Check, Options
from tests.support.graphs import DIFFERENT, NOT_VERIFIED, build, nodes, placeholder, v1, weights
from tests.support.plugins import write_plugin
from tests.support.saved_models import save_v1
from tests.support.transformer_layers import norm_over

SPOILERS = {
    "writes a file": lambda x, path: tf.io.write_file(path, tf.as_string(x[0, 0])),
    "reads a file": lambda x, path: tf.io.read_file(path),
    "always fails": lambda x, path: tf.gather(x, tf.argmax(x[0]) + 9),
    "lacks a kernel": lambda x, path: tf.raw_ops.MaxPool(
        input=tf.reshape(x, [4, 2, 2, 1]),
        ksize=[2, 1, 1, 1],  # Over the batch.
        strides=[1] * 4,
        padding="VALID",
    ),
}


def assert_only_a_wrong_one_differs(right, wrong, **options):
    found = graphwright.verify(right, right, **options)
    assert found.verdict == NOT_VERIFIED
    assert any(re.search("'y'.* agreed", note) for note in found.notes), found.notes
    found = graphwright.verify(right, wrong, **options)
    assert (found.verdict, found.difference.output) == (DIFFERENT, "y")


@pytest.mark.parametrize("spoiler", SPOILERS)
def test_the_other_outputs_of_a_graph_are_compared(tmp_path, spoiler):
    def model(factor):
        def make():
            x = placeholder("x", (4, 4))
            with tf.control_dependencies([SPOILERS[spoiler](x, str(tmp_path / "log"))]):
                tf.identity(x, name="z")
            tf.identity(x * factor, name="y")

        return build(make)

    assert_only_a_wrong_one_differs(model(2.0), model(3.0))
    assert not (tmp_path / "log").exists()


@pytest.mark.parametrize("spoiler", ["writes a file", "reads a file"])
def test_the_other_results_of_a_function_are_compared(tmp_path, spoiler):
    def model(factor):
        @tf.function(autograph=False)
        def inner(x):
            spoiled = SPOILERS[spoiler](x, str(tmp_path / "log"))
            return {"y": x * factor} | ({"z": spoiled} if tf.is_tensor(spoiled) else {})

        def serve(x):
            return inner(x)

        function = tf.function(serve, input_signature=[tf.TensorSpec((4, 4))], autograph=False)
        tf.saved_model.save(tf.Module(), tmp_path / str(factor), function)
        return tmp_path / str(factor)

    right, wrong = model(2.0), model(3.0)
    assert_only_a_wrong_one_differs(right, wrong)
    # Inlining leaves one node that hands on all the results of a call.
    frozen = (graphwright.rewrite(m, "inference", verify="off").model for m in (right, wrong))
    assert_only_a_wrong_one_differs(*frozen)
    assert not (tmp_path / "log").exists()


@pytest.mark.parametrize("spoiler", SPOILERS)
def test_a_wrong_pass_is_refused_beside_it(tmp_path, spoiler):
    def make():
        x = placeholder("x", (4, 4))
        with tf.control_dependencies([SPOILERS[spoiler](x, str(tmp_path / "log"))]):
            z = tf.identity(x)
        return {"serving_default": ({"x": x}, {"y": tf.nn.elu(x), "z": z})}

    model = save_v1(tmp_path / "m", make)
    found = graphwright.rewrite(model, "serving").report.verification
    assert found.verdict == NOT_VERIFIED
    plugin = write_plugin(tmp_path, "return build.op('Relu', match.x)", 'op("Elu", "x")')
    with pytest.raises(graphwright.ModelsDifferError, match="The pass mine"):
        graphwright.rewrite(model, "mine serving", plugins=[plugin])


def test_an_output_that_only_waits_for_an_unknown_op_is_compared():
    def model(factor):
        def make():
            x = placeholder("x", (4, 4))
            with tf.control_dependencies([tf.negative(x, name="mine")]):
                tf.identity(x * factor, name="y")

        nodes(graph := build(make))["mine"].op = "MyOwnOp"
        return graph

    assert_only_a_wrong_one_differs(model(2.0), model(3.0))


def test_a_step_is_compared_without_its_log(tmp_path):
    def model(rate):
        def make():
            total = v1.get_variable("total", initializer=tf.ones([4]), use_resource=True)
            update = total.assign_sub(rate * placeholder("x", (4,)))
            tf.group(update, tf.io.write_file(str(tmp_path / "log"), "stepped"), name="step")

        return build(make).SerializeToString()

    options = Options(outputs=["step"], check=Check(as_step=True))
    for rate, wanted in ((0.1, NOT_VERIFIED), (0.2, DIFFERENT)):
        assert engine.verify({"a.pb": model(0.1)}, {"b.pb": model(rate)}, options).verdict == wanted


def test_default_settings_are_tried_beside_an_op_that_is_never_run(tmp_path):
    def model(axis):
        def make():
            tf.identity(norm_over(axis)(placeholder("x", (None, None, 4))), name="y")
            tf.io.write_file(str(tmp_path / "log"), "served")

        return build(make)

    assert graphwright.verify(model(-1), model(2)).verdict == DIFFERENT


def test_an_output_with_no_one_right_answer_excuses_no_other():
    def model(draws, limit):
        def make():
            x = placeholder("x", (4, 4))
            tf.add_n([x, *(draw([4, 4]) for draw in draws)], name="z")
            tf.identity(tf.minimum(x @ weights(4, 4), limit), "y")  # Only a later trial gets there.

        return build(make)

    first, unmatched = model([tf.random.uniform], 50.0), [tf.random.normal] * 2
    assert graphwright.verify(first, model(unmatched, 50.0)).verdict == NOT_VERIFIED
    assert graphwright.verify(first, model(unmatched, 60.0)).verdict == DIFFERENT
