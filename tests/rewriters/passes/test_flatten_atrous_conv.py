import numpy as np
import pytest
import tensorflow as tf

from tests.support.control_flow import PLACES
from tests.support.graphs import (
    assert_close_answers,
    checked,
    declined,
    nodes,
    normal,
    of_x,
    ops,
    run,
    weights,
)

SHAPE = (None, 11, 10, 2)


def atrous(x, padding="SAME", rate=(2, 2), window=(3, 3), depthwise=False):
    w = weights(*window, 2, 1 if depthwise else 2)
    kernel = tf.raw_ops.DepthwiseConv2dNative if depthwise else tf.raw_ops.Conv2D

    def convolve(blocks, *_):
        return kernel(input=blocks, filter=w, strides=[1] * 4, padding="VALID")

    return tf.nn.with_space_to_batch(x, rate, padding, convolve, filter_shape=w.shape.as_list())


def flattened(function, pipeline="flatten_atrous_conv", shape=SHAPE):
    before = of_x(function, shape)
    result = checked(before, f"fold_constants {pipeline}")
    assert not {"SpaceToBatchND", "BatchToSpaceND"} & ops(result.model).keys()
    assert_close_answers(before, result.model, x=abs(normal(2, *shape[1:])))
    return before, result


@pytest.mark.parametrize("depthwise", [False, True])
@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize(("rate", "window"), [((2, 2), (3, 3)), ((3, 2), (2, 4))])
def test_the_answers_stay(padding, rate, window, depthwise):
    _, result = flattened(lambda x: atrous(x, padding, rate, window, depthwise))
    notes = " ".join(result.report.verification.notes)
    assert ("not finite were not tried" in notes) == depthwise


@pytest.mark.parametrize("place", ["call", "If", "Switch branch"])
def test_it_works_inside_functions_and_branches(place):
    flattened(PLACES[place](atrous))


def test_dilations_keep_an_infinity_where_it_was():
    before, result = flattened(atrous)
    x = normal(1, *SHAPE[1:])
    x[0, 5, 5, 0] = np.inf
    assert (
        np.isfinite(run(result.model, "y:0", x=x)) == np.isfinite(run(before, "y:0", x=x))
    ).all()


def test_a_filter_is_upsampled_on_request():
    found = nodes(flattened(atrous, "flatten_atrous_conv(upsample=true)")[1].model)
    [conv] = (node for node in found.values() if node.op == "Conv2D")
    assert tf.make_ndarray(found[conv.input[1]].attr["value"].tensor).shape == (5, 5, 2, 2)
    assert conv.attr["dilations"].list.i == [1, 1, 1, 1]


def test_paddings_of_its_own_become_a_pad():
    def padded(x):
        blocks = tf.space_to_batch(x, [2, 2], [[3, 0], [0, 2]])
        return tf.batch_to_space(
            tf.nn.conv2d(blocks, weights(3, 3, 2, 2), 1, "VALID"), [2, 2], [[1, 0], [0, 0]]
        )

    assert ops(flattened(padded)[1].model) == {"Pad": 1, "Conv2D": 1}


def test_paddings_that_follow_the_image_are_declined():
    result = checked(of_x(atrous, (1, None, None, 2)), "fold_constants flatten_atrous_conv")
    assert "pin_inputs" in declined(result)["BatchToSpaceND"]
