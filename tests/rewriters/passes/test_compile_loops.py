import pytest

from tests.support.graphs import rewrite
from tests.support.recurrent import assert_same_on, gru, in_bodies, joined, loop_graph, recur


def served(target):
    before = loop_graph(lambda x: joined(recur(gru(), x)))
    return before, rewrite(before, "serving", outputs=["y"], target=target, verify="require").model


def test_with_xla_the_arithmetic_of_a_body_is_one_call():
    before, after = served("portable+xla")
    assert not in_bodies(after).keys() & {"Sigmoid", "MatMul", "_FusedMatMul"}
    assert_same_on(before, after, (11, 2), (1, 2))


@pytest.mark.may_not_fire
def test_without_it_nothing_is_compiled():
    assert b"_XlaMustCompile" not in served("portable")[1].SerializeToString()
