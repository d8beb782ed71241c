"""Random networks of the shapes that the serving passes look for keep their answers."""

import random
from collections import Counter

import numpy as np
import tensorflow as tf

from tests.support.graphs import rewrite, run
from tests.support.random_graphs import draw_graph

CHANNELS = 4
SERVING_PASSES = {"push_scales", "downsample_early", "fold_transposes", "batch_towers"}


def network(layers, x):
    """Convolutions, attention over the pixels, and then towers."""
    for _ in range(layers.rng.randint(2, 5)):
        x = layers.rng.choice([layers.filtered, layers.filtered, layers.downsampled])(x)
    tokens = tf.reshape(x, [-1, x.shape[1] * x.shape[2], CHANNELS])
    return [layers.towers(tf.reduce_mean(layers.attention(tokens), 1), may_widen=True)]


def test_random_networks_keep_their_answers_under_serving():
    changes = Counter()
    image = np.random.default_rng(0).normal(size=(3, 6, 6, CHANNELS))
    for seed in range(30):
        graph_def = draw_graph(random.Random(seed), (None, 6, 6, CHANNELS), network).graph_def
        result = rewrite(graph_def, "serving", outputs=["y"], verify="require")
        changes.update(step.name for step in result.report.passes if step.changes)
        expected = run(graph_def, "y:0", x=image)
        np.testing.assert_allclose(run(result.model, "y:0", x=image), expected, 1e-3, 1e-4)
    assert changes.keys() >= SERVING_PASSES
