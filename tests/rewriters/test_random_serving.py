"""Random networks of the shapes that the serving passes look for keep their answers."""

import random
from collections import Counter

import numpy as np
import tensorflow as tf

from tests.support.graphs import of_x, rewrite, run

CHANNELS = 4
SERVING_PASSES = {"push_scales", "downsample_early", "fold_transposes", "batch_towers"}


def random_network(seed):
    """Convolutions on `x` [?, 6, 6, 4], attention over the pixels, and then towers."""
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    activations = [tf.nn.relu, tf.nn.relu6, tf.nn.elu, tf.tanh, tf.nn.silu, tf.identity]

    def weights(*shape):
        return tf.constant(numbers.normal(size=shape).astype(np.float32) / 2)

    def conv(x, window=1, stride=1, filters=CHANNELS):
        return tf.nn.conv2d(
            x, weights(window, window, x.shape[-1], filters) / window, stride, "SAME"
        )

    def image_layer(x, other):
        return rng.choice(
            [
                lambda: rng.choice(activations)(conv(x, rng.randint(1, 3)) + weights(CHANNELS)),
                lambda: conv(tf.nn.relu(x * (abs(weights(CHANNELS)) + 0.1) + weights(CHANNELS))),
                lambda: conv(x, stride=2),
                lambda: conv(tf.nn.avg_pool(conv(x, filters=32), 2, 2, "SAME")) / 4,
                lambda: tf.nn.relu(x + (other if other.shape[1:] == x.shape[1:] else conv(x))),
            ]
        )()

    def attention(x):
        tokens = tf.reshape(x, [-1, x.shape[1] * x.shape[2], CHANNELS])
        queries, keys = (tokens @ weights(CHANNELS, 3) + weights(3) for _ in range(2))
        scores = queries @ tf.transpose(keys, [0, 2, 1])
        scores = tf.transpose(scores, [0, 2, 1]) if rng.random() < 0.5 else scores
        return tf.reduce_mean(tf.tanh(scores) @ tokens, 1)

    def towers(x):
        ends = rng.choice([[x] * CHANNELS, tf.split(x, CHANNELS, 1)])
        leaks = []
        for _ in range(rng.randint(1, 3)):
            width, usual = rng.randint(1, 3), rng.choice(activations)
            ends = [
                rng.choices([usual, tf.sigmoid], [9, 1])[0](
                    end @ weights(end.shape[-1], width) + weights(width)
                )
                for end in ends
            ]
            leaks += rng.sample(ends, rng.randint(0, 1))
        return tf.concat(rng.choice([ends, ends[::-1]]) + leaks, 1)

    def network(x):
        seen = [x]
        for _ in range(rng.randint(2, 7)):
            seen.append(image_layer(seen[-1], rng.choice(seen)))
        return towers(attention(seen[-1]))

    return of_x(network, (None, 6, 6, CHANNELS))


def test_random_networks_keep_their_answers_under_serving():
    changes = Counter()
    image = np.random.default_rng(0).normal(size=(3, 6, 6, CHANNELS))
    for seed in range(30):
        graph_def = random_network(seed)
        result = rewrite(graph_def, "serving", outputs=["y"], verify="require")
        changes.update(step.name for step in result.report.passes if step.changes)
        expected = run(graph_def, "y:0", x=image)
        np.testing.assert_allclose(run(result.model, "y:0", x=image), expected, 1e-3, 1e-4)
    assert changes.keys() >= SERVING_PASSES
