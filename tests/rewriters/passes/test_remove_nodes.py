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
    v1,
)

RECIPE = "remove_nodes(op=Identity, op=CheckNumerics)"


@pytest.mark.parametrize("place", PLACES)
def test_checks_and_identities_go_and_control_flow_still_works(place):
    def body(x):
        return tf.identity(tf.debugging.check_numerics(x, "bad"), name="copy") * 2 + 1

    before = of_x(PLACES[place](body))
    after = checked(before, RECIPE).model
    bodies = [after.node, *(function.node_def for function in after.library.function)]
    assert "CheckNumerics" not in ops(after)
    assert not any(node.name.endswith("copy") for body in bodies for node in body)
    for sign in (1, -1):
        assert_same_answers(before, after, "y:0", x=sign * abs(normal(2, 4)))


def test_only_the_named_ops_go_and_outputs_stay():
    result = checked(of_x(lambda x: tf.identity(tf.stop_gradient(x))), RECIPE)
    assert [node.op for node in result.model.node] == ["Placeholder", "StopGradient", "Identity"]
    assert declined(result) == {"y": "callers name it, so it stays"}


def test_an_op_that_computes_is_declined():
    result = checked(of_x(tf.nn.relu), "remove_nodes(op=Relu)")
    assert "not known to hand its input on" in declined(result)["Relu"]
    assert result.report.diff.identical


def test_more_inputs_take_max_inputs():
    before = of_x(lambda x: v1.Print(x, [x]) + 1)
    assert "max_inputs" in declined(checked(before, "remove_nodes(op=Print)"))["Print"]
    assert "Print" not in ops(checked(before, "remove_nodes(op=Print, max_inputs=2)").model)


def test_a_default_takes_the_place_of_an_input_that_is_not_named():
    before = of_x(lambda x: x * v1.placeholder_with_default(0.5, (), name="keep"))
    result = checked(before, "remove_nodes(op=PlaceholderWithDefault)", inputs="x")
    assert "keep" not in nodes(result.model)
    assert run(result.model, "y:0", x=[[2, 4, 6, 8]]).tolist() == [[1, 2, 3, 4]]
    named = checked(before, "remove_nodes(op=PlaceholderWithDefault)", inputs="x,keep")
    assert declined(named) == {"keep": "it is named as an input"}
