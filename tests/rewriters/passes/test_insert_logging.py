import pytest
import tensorflow as tf

from tests.folding import PLACES, ops
from tests.graphs import assert_same_answers, checked, declined, nodes, normal, of_x, run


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
