import functools

import pytest
import tensorflow as tf

from tests.support.control_flow import PLACES
from tests.support.graphs import assert_same_answers, checked, declined, nodes, normal, of_x, v1
from tests.support.saved_models import assert_serves_alike, matrix, meta_graph, save


def secret(x):
    with tf.name_scope("secret"):
        first = tf.sin(x)
        with v1.colocate_with(first), tf.control_dependencies([tf.exp(x)]):
            return tf.add_n(tf.split(first, 1)) * 2


@pytest.mark.parametrize("place", PLACES)
def test_no_trace_of_a_name_is_left(place):
    before = of_x(PLACES[place](secret))
    after = checked(before, "obfuscate_names").model
    for function in after.library.function:
        function.signature.ClearField("output_arg")
        function.ClearField("ret")
    assert b"secret/" not in after.SerializeToString()
    assert {name for name in nodes(after) if len(name) > 1} == set()
    after = checked(before, "obfuscate_names").model
    assert_same_answers(before, after, "y:0", x=abs(normal(2, 4)))


def test_a_new_name_is_none_that_the_graph_had():
    before = of_x(lambda x: tf.sin(tf.cos(x, name="b"), name="a"))
    after = checked(before, "obfuscate_names", outputs=["y", "a"]).model
    assert sorted(nodes(after)) == ["a", "c", "x", "y"]


def test_no_new_name_differs_from_another_in_case_alone():
    before = of_x(lambda x: functools.reduce(lambda y, _: tf.sin(y), range(40), tf.cos(x, "A")))
    names = list(nodes(checked(before, "obfuscate_names", outputs=["y", "A"]).model))
    assert len({name.lower() for name in names}) == len(names) == 43


def test_a_saved_model_still_loads_and_its_variables_keep_their_names(tmp_path):
    original = save(tmp_path / "in", lambda x, w: secret(x @ w), w=matrix(4, 4))
    result = checked(original, "obfuscate_names", outputs=[], output=tmp_path / "out")
    assert declined(result)["w"] == "its state is known by its name"
    assert b"secret/" not in meta_graph(tmp_path / "out").graph_def.SerializeToString()
    assert_serves_alike(original, tmp_path / "out", x=matrix(2, 4))
