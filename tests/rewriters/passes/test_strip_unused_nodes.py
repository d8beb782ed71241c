import pytest
import tensorflow as tf

from tests.folding import weights
from tests.graphs import build, checked, declined, nodes, normal, placeholder, refused, run, v1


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
