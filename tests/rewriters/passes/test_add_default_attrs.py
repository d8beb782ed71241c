import pytest
import tensorflow as tf

from tests.support.graphs import assert_same_answers, nodes, of_x, rewrite, v1
from tests.support.saved_models import matrix, save


def layer(x):
    return tf.nn.leaky_relu(tf.matmul(x, matrix(4, 4), name="product"), name="leaky")


def by_op(content):
    return {node.op: node for node in v1.GraphDef.FromString(content).node}


def test_defaults_are_added_except_those_that_older_runtimes_lack():
    before = rewrite(of_x(layer), "strip_default_attrs").model
    after = rewrite(before, "add_default_attrs").model
    assert nodes(after)["leaky"].attr["alpha"].f == pytest.approx(0.2)
    assert set(nodes(after)["product"].attr) == {"T", "transpose_a", "transpose_b"}
    assert_same_answers(before, after, "y:0", x=matrix(3, 4))


@pytest.mark.parametrize("pipeline", [None, "inline_functions freeze", "inference"])
def test_a_graph_that_is_frozen_from_a_saved_model_has_them(tmp_path, pipeline):
    content = rewrite(save(tmp_path / "in", layer), pipeline, output=tmp_path / "f.pb").model
    graph_def = v1.GraphDef.FromString(content)
    everything = [*graph_def.node, *(n for f in graph_def.library.function for n in f.node_def)]
    assert {"alpha" in node.attr for node in everything if node.op == "LeakyRelu"} == {True}


def test_they_can_still_be_stripped(tmp_path):
    pipeline = "inference strip_default_attrs"
    content = rewrite(save(tmp_path / "in", layer), pipeline, output=tmp_path / "f.pb").model
    assert "alpha" not in by_op(content)["LeakyRelu"].attr
