import random

import pytest

from tests.support.control_flow import PLACES
from tests.support.graphs import assert_same_answers, checked, normal, of_x


@pytest.mark.parametrize("place", PLACES)
def test_every_node_comes_after_its_inputs(place):
    before = of_x(PLACES[place](lambda x: (x * 2 + 1) * (x - (3.0 + 0 * x))))
    rng = random.Random(0)
    for body in (before.node, *(function.node_def for function in before.library.function)):
        body.sort(key=lambda _: rng.random())
    after = checked(before, "remove_identities sort_by_execution_order").model
    for body in (after.node, *(function.node_def for function in after.library.function)):
        later = {node.name: node.op for node in body}
        for node in body:
            sources = (name.lstrip("^").partition(":")[0] for name in node.input)
            assert {later[name] for name in sources if name in later} <= {"NextIteration"}
            del later[node.name]
    assert_same_answers(before, after, "y:0", x=abs(normal(2, 4)))
