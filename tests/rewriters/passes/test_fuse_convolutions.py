import itertools

import pytest
import tensorflow as tf

from tests.support.control_flow import PLACES
from tests.support.graphs import (
    assert_close_answers,
    checked,
    declined,
    normal,
    of_x,
    ops,
    v1,
    weights,
)

SHAPE = (1, 5, 6, 2)
PADS = [[0, 0], [1, 2], [2, 1], [0, 0]]


def layer(x, resize=None, mode=None, padding="VALID", stride=1, pads=PADS, depth=2, **conv):
    x = x if resize is None else v1.image.resize_bilinear(x, [9, 8], **resize)
    x = tf.pad(x, pads, mode) if mode else x
    return tf.nn.conv2d(x, weights(3, 3, depth, 2), stride, padding, name="conv", **conv)


@pytest.mark.parametrize(
    "case",
    [
        {"resize": resize, "mode": mode, "stride": stride, "padding": padding}
        for resize, mode, (stride, padding) in itertools.product(
            [None, {}, {"align_corners": True}],
            [None, "REFLECT", "SYMMETRIC"],
            [(1, "VALID"), (2, "VALID"), (2, "SAME")],
        )
        if resize is not None or mode
    ],
    ids=str,
)
def test_the_fused_kernel_gives_the_same(case):
    before = of_x(lambda x: layer(x, **case), SHAPE)
    result = checked(before, "fuse_convolutions")
    fused = "FusedPadConv2D" if case["resize"] is None else "FusedResizeAndPadConv2D"
    assert ops(result.model) == {fused: 1}
    assert_close_answers(before, result.model, x=normal(*SHAPE))


@pytest.mark.parametrize("place", ["call", "If", "Switch branch"])
def test_it_works_inside_functions_and_branches(place):
    pads = [[0, 0], [1, 1], [1, 1], [0, 0]]
    before = of_x(PLACES[place](lambda x: layer(x, mode="REFLECT", pads=pads)), SHAPE)
    after = checked(before, "fuse_convolutions").model
    assert ops(after)["FusedPadConv2D"] == 1
    assert_close_answers(before, after, x=abs(normal(*SHAPE)))


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ({"resize": {"half_pixel_centers": True}}, "half-pixel"),
        ({"mode": "REFLECT", "padding": "SAME", "stride": 4}, "past its window"),
        ({"mode": "REFLECT", "dilations": 2}, "dilations"),
        ({"mode": "REFLECT", "depth": 1}, "groups"),
        ({"mode": "REFLECT", "padding": PADS}, "explicit"),
        ({"mode": "REFLECT", "pads": [[0, 0], [1, 1], [1, 1], [1, 0]], "depth": 3}, "height and"),
    ],
)
def test_what_the_kernels_lack_is_declined(case, reason):
    result = checked(of_x(lambda x: layer(x, **case), SHAPE), "fuse_convolutions")
    assert reason in declined(result)["conv"]


def test_a_batch_of_several_is_declined_until_it_is_fixed_at_one():
    before = of_x(lambda x: layer(x, mode="REFLECT"), (None, None, None, 2))
    assert "batch of several" in declined(checked(before, "fuse_convolutions"))["conv"]
    after = checked(before, 'pin_inputs(shape="x=1,?,?,2") fuse_convolutions').model
    assert ops(after) == {"FusedPadConv2D": 1}


def test_rows_that_may_overflow_the_kernels_buffer_are_declined():
    before = of_x(lambda x: layer(x, mode="REFLECT", depth=64), (1, None, None, 64))
    assert "buffer" in declined(checked(before, "fuse_convolutions", verify="off"))["conv"]
