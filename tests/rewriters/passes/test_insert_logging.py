import pytest
import tensorflow as tf

from tests.support.control_flow import PLACES
from tests.support.graphs import (
    assert_same_answers,
    checked,
    declined,
    nodes,
    normal,
    of_x,
    ops,
    run,
)


def test_the_chosen_nodes_print_their_values(capfd):
    before = of_x(lambda x: tf.abs(x, name="first/abs") + tf.abs(-x, name="second/abs"))
    arguments = 'op=Abs, prefix=first, show_op=true, show_name=true, message="is, ", summarize=2'
    after = checked(before, f"insert_logging({arguments}, first_n=1)").model
    assert nodes(after)["add"].input == ["first/abs__print__", "second/abs"]
    assert run(after, "y:0", x=[[-1, 2, 3, 4]]).tolist() == [[2, 4, 6, 8]]
    assert ";Abs;;first/abs__print__;is, [[1 2...]" in capfd.readouterr().err


@pytest.mark.parametrize("place", PLACES)
def test_everything_can_be_logged_in_any_place(place):
    before = of_x(PLACES[place](lambda x: tf.concat(tf.split(x, 2, 1)[::-1], 1) * 2))
    result = checked(before, "insert_logging(first_n=0)")
    assert ops(result.model)["Print"] >= 5
    assert "no node reads it" in declined(result)["y"]
    for sign in (1, -1):
        assert_same_answers(before, result.model, "y:0", x=sign * abs(normal(2, 4)))


def test_the_unknown_shape_of_a_list_stays_a_constant():
    before = of_x(lambda x: tf.map_fn(tf.sin, x))
    result = checked(before, "insert_logging(first_n=0)")
    assert "constant -1" in declined(result)["map/TensorArrayV2_1/element_shape"]
    assert_same_answers(before, result.model, "y:0", x=normal(2, 4))


def test_a_print_beside_a_gpu_node_goes_to_its_host():
    before = of_x(tf.sin)
    nodes(before)["Sin"].device = "/job:worker/task:1/gpu:0"
    after = checked(before, "insert_logging(op=Sin, first_n=0)").model
    assert nodes(after)["Sin__print__"].device == "/job:worker/task:1"
