import pytest
import tensorflow as tf

from tests.graphs import of_x, refused, rewrite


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
