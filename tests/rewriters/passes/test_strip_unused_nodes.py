import pytest
import tensorflow as tf

from tests.support.graphs import (
    build,
    checked,
    declined,
    nodes,
    normal,
    of_x,
    placeholder,
    refused,
    run,
    v1,
    weights,
)


def decoded():
    image = tf.cast(tf.io.decode_png(placeholder("file", (), tf.string), 3), tf.float32)
    batch = tf.multiply(image[None], tf.constant(0.5), name="Mul")
    tf.nn.conv2d(batch, weights(3, 3, 3, 2), 1, "VALID", name="y")
    tf.negative(batch, name="unused")


def shape_of(node):
    return tf.TensorShape(node.attr["shape"].shape).as_list()


def test_an_inner_input_becomes_a_placeholder_of_the_shape():
    before = build(decoded)
    result = checked(before, 'strip_unused_nodes(type=float, shape="1,9,9,3")', inputs="Mul:0")
    found = nodes(result.model)
    assert sorted(node.op for node in found.values()) == ["Const", "Conv2D", "Placeholder"]
    assert shape_of(found["Mul"]) == [1, 9, 9, 3]
    x = normal(1, 9, 9, 3)
    assert (run(result.model, "y:0", Mul=x) == run(before, "y:0", Mul=x)).all()


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("type=int32", "its readers take float32"),
        ('shape="1,9,9,4"', "does not fit"),
        ('shape="1,2,2,3"', "TensorFlow refuses"),
    ],
)
def test_what_would_break_the_graph_is_declined(arguments, reason):
    result = checked(build(decoded), f"strip_unused_nodes({arguments})", inputs="Mul")
    assert reason in declined(result)["Mul"]
    assert shape_of(nodes(result.model)["Mul"]) == [1, None, None, 3]


def test_a_placeholder_keeps_its_shape_unless_it_is_named():
    def make():
        tf.add(placeholder("a", (None, 3)), placeholder("b", (None, 3)), name="y")

    pipeline = 'strip_unused_nodes(shape="1,3", name=b, type_for_name=float, shape_for_name="2,3")'
    result = checked(build(make), pipeline, inputs="a,b")
    found = nodes(result.model)
    assert (shape_of(found["a"]), shape_of(found["b"])) == ([None, 3], [2, 3])
    assert "name=b" in result.report.pipeline


@pytest.mark.parametrize(
    "source",
    [
        lambda: tf.constant([1.0, 2.0], name="x"),
        lambda: v1.placeholder_with_default([1.0, 2.0], [2], name="x"),
    ],
)
def test_an_input_with_a_value_becomes_a_placeholder(source):
    result = checked(build(lambda: tf.square(source(), name="y")), "strip_unused_nodes", inputs="x")
    assert [node.op for node in result.model.node] == ["Placeholder", "Square"]
    assert run(result.model, "y:0", x=[3, 4]).tolist() == [9, 16]


@pytest.mark.may_not_fire
@pytest.mark.parametrize("arguments", ["type=real", 'shape="1,x"', "type_for_name=float"])
def test_bad_arguments_are_refused(arguments):
    with refused("INVALID_OPTION", "In strip_unused_nodes"):
        checked(build(decoded), f"strip_unused_nodes({arguments})")


def test_an_input_that_an_earlier_pass_cut_gets_the_shape():
    result = checked(build(decoded), 'prune strip_unused_nodes(shape="1,9,9,3")', inputs="Mul")
    assert shape_of(nodes(result.model)["Mul"]) == [1, 9, 9, 3]


def test_each_port_of_a_node_gets_its_shape():
    before = build(lambda: tf.add(*tf.split(placeholder("x", (None, 6)), 2, 1), name="y"))
    pipeline = 'strip_unused_nodes(shape="1,3", name="split:1", shape_for_name="2,3")'
    after = checked(before, pipeline, inputs="split:0,split:1").model
    assert [shape_of(node) for node in after.node if node.op == "Placeholder"] == [[1, 3], [2, 3]]


def test_a_fixed_size_is_opened():
    def make():
        x = tf.identity(placeholder("raw", (1, 3)), name="x")
        tf.reshape(tf.sin(x), [tf.raw_ops.Shape(input=x)[0], 3, 1], name="y")

    before = build(make, add_shapes=True)
    result = checked(before, 'strip_unused_nodes(shape="-1,3") inference', inputs="x")
    assert "verified as [1,3]" in result.report.passes[0].notes[0]
    assert run(result.model, "y:0", x=normal(5, 3)).shape == (5, 3, 1)
    result = checked(before, 'inference strip_unused_nodes(shape="-1,3")', inputs="x")
    assert "Put strip_unused_nodes first" in declined(result)["x"]
    assert shape_of(nodes(result.model)["x"]) == [1, 3]


def test_a_size_that_a_function_was_traced_for_stays():
    before = of_x(tf.function(tf.sin), (1, 3))
    result = checked(before, 'strip_unused_nodes(name=x, shape_for_name="-1,3")')
    assert "traced" in declined(result)["x"]
