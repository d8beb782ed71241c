import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorflow.python.framework.function import Defun

from graphwright_rewriters.analysis.shapes import Shapes
from graphwright_rewriters.graph.importer import load_graph
from graphwright_rewriters.graph.interface import set_interface
from tests.support.graphs import (
    build,
    nodes,
    of_x,
    placeholder,
    rewrite,
    run,
    switch_merge_control_flow,
    v1,
)


def shape_of(graph_def, name="y", inputs=()):
    graph = load_graph(graph_def)
    set_interface(graph, inputs, [])
    return Shapes.of(graph)[graph.main.find_tensor(name)]


def test_shapes_come_from_tensorflows_inference():
    assert shape_of(of_x(lambda x: x @ tf.ones([4, 2000]))) == (None, 2000)


@pytest.mark.parametrize("op", ["Odd", "MatMul"])
def test_the_graph_around_an_unknown_or_broken_node_is_analysed(op):
    graph_def = of_x(lambda x: tf.reshape(tf.tanh(x), [2, 6]))
    nodes(graph_def)["Tanh"].op = op
    assert (shape_of(graph_def, "Tanh"), shape_of(graph_def)) == (None, (2, 6))


def test_a_loops_first_iteration_does_not_decide_its_shape():
    def growing(x):
        def double(i, v):
            return i + 1, tf.concat([v, v], 0)

        invariants = [tf.TensorShape([]), tf.TensorShape([None, 4])]
        return v1.while_loop(lambda i, v: i < 2, double, [0, x], invariants)[1]

    with switch_merge_control_flow():
        assert shape_of(of_x(growing, shape=(1, 4))) in (None, (None, 4))
    assert shape_of(of_x(growing, shape=(1, 4))) == (None, 4)


def test_no_shape_is_taken_from_a_value_that_can_be_fed():
    def model():
        tf.fill(tf.identity([3], name="computed"), 0, name="z")
        tf.fill(v1.placeholder_with_default([3], [1]), 0, name="w")

    graph_def = build(model)
    assert shape_of(graph_def, "z") == (3,)
    assert shape_of(graph_def, "z", inputs=["computed"]) == (None,)
    assert shape_of(graph_def, "w") == (None,)


@pytest.mark.parametrize("pipeline", ["fold_constants", "inference"])
def test_a_fed_tensor_may_have_any_shape_that_tensorflow_accepts(pipeline):
    def model():
        sizes = tf.shape(placeholder("x", [None, 4])) * [1, 2]
        h = tf.identity(tf.zeros(sizes), name="h")
        tf.add(tf.shape(h)[1], tf.rank(h) * 10, name="y")

    before = build(model)
    assert shape_of(before, "h") == (None, 8)
    assert shape_of(before, "h", inputs=["h"]) == (None, None)
    after = rewrite(before, pipeline, inputs="h", outputs="y").model
    assert len(after.node) < len(before.node)
    assert run(after, "y:0", h=np.ones([3, 5])) == 25


@pytest.mark.parametrize("op", ["Tanh", "Odd"])
def test_a_fed_tensor_keeps_the_sizes_that_tensorflow_knows(op):
    with tf.Graph().as_default() as graph:
        tf.matmul(tf.tanh(placeholder("x", [2, 4])), np.ones([4, 2000], np.float32), name="y")
    graph_def = graph.as_graph_def(add_shapes=True)
    nodes(graph_def)["Tanh"].op = op
    del nodes(graph_def)["y"].attr["_output_shapes"]
    assert shape_of(graph_def, inputs=["y"]) == (2, 2000)


def test_an_empty_shape_is_unknown_only_in_an_old_graph():
    graph_def = build(lambda: tf.negative(placeholder(shape=()), name="y"))
    assert shape_of(graph_def) == ()
    graph_def.versions.producer = 21
    assert shape_of(graph_def) is None


def test_a_cut_keeps_the_inferred_shape():
    after = rewrite(of_x(lambda x: -tf.tanh(x)), "prune", inputs="Tanh").model
    assert tf.TensorShape(nodes(after)["Tanh"].attr["shape"].shape) == [None, 4]


SHAPES = st.lists(st.sampled_from([None, 0, 1, 2, 3]), max_size=3)


@settings(max_examples=400)
@given(st.sampled_from(["Tanh", "Mul", "MatMul", "BiasAdd"]), SHAPES, SHAPES, st.booleans())
def test_the_rules_for_plain_ops_agree_with_tensorflow(op, first, second, transposes):
    graph_def = build(lambda: [placeholder("a", first), placeholder("b", second)])
    node = graph_def.node.add(name="y", op=op, input=["a", "b"][: 2 - (op == "Tanh")])
    node.attr["T"].type = tf.float32.as_datatype_enum
    if op == "MatMul":
        node.attr["transpose_b"].b = transposes
    try:
        with tf.Graph().as_default():
            [y] = tf.import_graph_def(graph_def, return_elements=["y:0"])
    except ValueError:
        y = None
    assert shape_of(graph_def) == (None if y is None else tuple(y.shape.as_list()))


def test_shapes_are_inferred_again_after_a_pass_that_changes_them():
    graph_def = of_x(lambda x: tf.shape(tf.cumsum(x)))
    after = rewrite(graph_def, 'fold_constants pin_inputs(shape="x=3,4") fold_constants').model
    assert nodes(after)["Shape"].op == "Const"


@pytest.mark.parametrize("value", [1.0, [[b"a", b"b"]]])
def test_a_constant_whose_value_has_another_dtype_is_never_read(value):
    def function(x):
        joined = tf.concat([x, x], 1, name="joined")
        return tf.shape(tf.matmul(joined, tf.constant([[1.0] * 8], name="w"), transpose_b=True))

    graph_def = of_x(function)
    damaged = nodes(graph_def)["joined/axis" if value == 1 else "w"]
    damaged.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value))
    assert nodes(rewrite(graph_def, "serving").model)[damaged.name] == damaged


def test_a_call_by_its_functions_name_has_the_shapes_of_the_body():
    transposed = Defun(tf.float32, func_name="transposed")(lambda x: tf.transpose(x, [1, 0]))
    assert shape_of(of_x(transposed)) == (4, None)
