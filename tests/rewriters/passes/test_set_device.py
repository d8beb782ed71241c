import pytest
import tensorflow as tf

from tests.support.graphs import of_x, refused, rewrite, sketch


def test_devices_are_set_and_cleared_everywhere():
    before = of_x(tf.function(lambda v: -v, autograph=False))
    placed = rewrite(before, "set_device(device=/device:CPU:0)", verify="require").model
    everywhere = [*placed.node, *placed.library.function[0].node_def]
    assert {node.device for node in everywhere} == {"/device:CPU:0"}
    assert rewrite(placed, "set_device").model == before


@pytest.mark.may_not_fire
def test_a_device_must_parse():
    with refused("INVALID_OPTION", "not a device"):
        rewrite(of_x(tf.negative), "set_device(device=fastest)")


def test_if_default_leaves_the_nodes_that_have_a_device():
    before = sketch(a="NoOp", b="NoOp")
    before.node[0].device = "/gpu:0"
    after = rewrite(before, "set_device(device=/cpu:0, if_default=true)").model
    assert [node.device for node in after.node] == ["/gpu:0", "/cpu:0"]
