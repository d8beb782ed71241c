import gzip

import numpy as np
import pytest
import tensorflow as tf

from tests.support.control_flow import PLACES
from tests.support.graphs import APPROXIMATE, checked, declined, nodes, normal, of_x, run

W = normal(64, 64)


def test_a_weight_has_few_values_and_the_file_zips():
    before = of_x(lambda x: x @ tf.constant(W, name="w") + normal(15)[:1], (None, 64))
    result = checked(before, "repeat(round_weights(num_steps=16))")
    rounded = tf.make_ndarray(nodes(result.model)["w"].attr["value"].tensor)
    assert len(np.unique(rounded)) <= 16
    assert abs(rounded - W).max() <= np.ptp(W) / 32 * 1.0001
    assert (result.report.diff.changed_count, result.report.diff.added_count) == (1, 0)
    sizes = [len(gzip.compress(graph.SerializeToString())) for graph in (before, result.model)]
    assert sizes[1] < sizes[0] / 3
    assert result.report.verification.verdict == APPROXIMATE


@pytest.mark.parametrize("place", PLACES)
def test_it_works_in_any_place(place):
    before, x = of_x(PLACES[place](lambda x: x @ (W / 8)), (None, 64)), abs(normal(2, 64))
    error = run(checked(before, "round_weights").model, "y:0", x=x) - run(before, "y:0", x=x)
    assert 0 < abs(error).max() < 0.1


def test_the_statistics_of_a_batch_norm_and_a_mask_stay():
    def model(x):
        variance = tf.constant(np.geomspace(1e-6, 9, 16), tf.float32, name="variance")
        x = tf.compat.v1.nn.fused_batch_norm(
            x, variance, variance, variance, variance, is_training=False
        )[0]
        return x + tf.constant([0, -1e9] * 8, name="mask")

    result = checked(of_x(model, (1, 2, 2, 16)), "round_weights")
    reasons = declined(result)
    assert ("batch norm" in reasons["variance"], "mask" in reasons["mask"]) == (True, True)
    assert result.report.diff.identical
