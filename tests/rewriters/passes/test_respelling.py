import pytest
import tensorflow as tf

import graphwright
from tests.support.control_flow import PLACES
from tests.support.graphs import (
    NOT_VERIFIED,
    assert_close_answers,
    assert_same_answers,
    checked,
    declined,
    nodes,
    normal,
    of_x,
    ops,
    rewrite,
    run,
    v1,
    weights,
)

PRODUCT = of_x(lambda x: tf.matmul(x, weights(3, 4), transpose_b=True, name="product"))


def test_an_attribute_at_its_default_goes_from_the_named_op():
    after = checked(PRODUCT, "remove_attribute(attribute_name=transpose_a, op_name=MatMul)").model
    assert "transpose_a" not in nodes(after)["product"].attr
    assert_same_answers(PRODUCT, after, "y:0", x=normal(2, 4))
    other = checked(PRODUCT, "remove_attribute(attribute_name=transpose_a, op_name=Mul)")
    assert other.report.diff.identical


@pytest.mark.parametrize(
    ("pipeline", "reason"),
    [
        ("remove_attribute(attribute_name=transpose_b)", "not the default"),
        ("remove_attribute(attribute_name=T)", "MatMul needs its attribute T"),
        ("rename_attribute(old_attribute_name=T, new_attribute_name=Z)", "needs its attribute"),
        ("rename_attribute(old_attribute_name=grad_a, new_attribute_name=T)", "already has"),
        ("rename_op(old_op_name=MatMul, new_op_name=Neg)", "does not take its 2 inputs"),
        ("rename_op(old_op_name=MatMul, new_op_name=AssignVariableOp)", "lacks an output"),
    ],
)
def test_what_would_break_a_node_is_declined(pipeline, reason):
    result = checked(PRODUCT, pipeline)
    assert reason in declined(result)["product"]
    assert result.report.diff.identical


@pytest.mark.parametrize("place", PLACES)
def test_an_op_is_renamed_in_any_place(place):
    before = of_x(PLACES[place](lambda x: tf.math.rint(x) + x))
    after = checked(
        before,
        "rename_op(old_op_name=AddV2, new_op_name=Add) "
        "rename_op(old_op_name=Rint, new_op_name=Round)",
    ).model
    assert not {"AddV2", "Rint"} & ops(after).keys()
    assert_same_answers(before, after, "y:0", x=abs(normal(2, 4)))


def test_an_op_and_its_attributes_can_follow_another_version():
    recipe = """rename_op(old_op_name=MatMul, new_op_name=BatchMatMul)
        rename_attribute(old_attribute_name=transpose_a, new_attribute_name=adj_x)
        rename_attribute(old_attribute_name=transpose_b, new_attribute_name=adj_y)
        remove_attribute(attribute_name=grad_a) remove_attribute(attribute_name=grad_b)"""
    after = checked(PRODUCT, recipe).model
    assert sorted(nodes(after)["product"].attr) == ["T", "adj_x", "adj_y"]
    assert_close_answers(PRODUCT, after, x=normal(2, 4))


def test_an_unknown_op_is_written_and_not_called_equivalent():
    result = rewrite(PRODUCT, "rename_op(old_op_name=MatMul, new_op_name=Dot)", verify="auto")
    assert nodes(result.model)["product"].op == "Dot"
    verdict = result.report.verification
    assert (verdict.verdict, "Dot" in verdict.reason) == (NOT_VERIFIED, True)


@pytest.mark.may_not_fire
def test_an_op_that_computes_something_else_is_withheld():
    with pytest.raises(graphwright.ModelsDifferError, match="rename_op"):
        checked(of_x(tf.sin), "rename_op(old_op_name=Sin, new_op_name=Cos)")


def test_a_broken_node_that_no_output_needs_still_withholds_the_result():
    before = of_x(lambda x: [tf.abs(tf.cast(x, tf.int32)), x][1])
    recipe = "insert_logging(first_n=0) rename_op(old_op_name=Abs, new_op_name=Sqrt)"
    with pytest.raises(graphwright.ModelsDifferError, match=r"rename_op.*cannot import"):
        checked(before, recipe)
    result = rewrite(before, recipe, outputs="y")
    assert "TensorFlow refuses" in result.report.warnings[0]
    with pytest.raises(ValueError, match="Sqrt"):
        run(result.model, "y:0", x=normal(2, 4))


def test_an_input_with_a_default_may_become_an_identity():
    before = of_x(lambda x: x * v1.placeholder_with_default(0.5, (), name="keep"))
    recipe = """rename_op(old_op_name=PlaceholderWithDefault, new_op_name=Identity)
        rename_attribute(old_attribute_name=dtype, new_attribute_name=T, op_name=Identity)
        remove_attribute(attribute_name=shape, op_name=Identity)"""
    after = checked(before, recipe).model
    assert nodes(after)["keep"].op == "Identity"
    assert_same_answers(before, after, "y:0", x=normal(2, 4))
