import pytest
import tensorflow as tf

from tests.support.control_flow import PLACES
from tests.support.graphs import assert_same_answers, checked, nodes, normal, of_x, ops


@pytest.mark.parametrize("place", PLACES)
def test_it_works_in_any_place(place):
    before = of_x(PLACES[place](lambda x: tf.concat([x[:, 2:], x[:, 1:2], x[:, :1]], -1)))
    after = checked(before, "backport_concatv2").model
    assert (ops(after)["Concat"], "ConcatV2" in ops(after)) == (1, False)
    assert_same_answers(before, after, "y:0", x=abs(normal(2, 4)))


@pytest.mark.parametrize("axis", [lambda: -1, lambda: tf.constant(1, tf.int64)])
def test_the_axis_comes_first_as_a_positive_int32(axis):
    before = of_x(lambda x: tf.raw_ops.ConcatV2(values=[x, -x], axis=axis(), name="joined"))
    found = nodes(after := checked(before, "backport_concatv2").model)
    assert found[found["joined"].input[0]].attr["value"].tensor.int_val == [1]
    assert sorted(found["joined"].attr) == ["N", "T"]
    assert_same_answers(before, after, "y:0", x=normal(2, 4))
