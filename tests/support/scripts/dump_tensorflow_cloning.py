"""Run seeded random graphs so that TensorFlow dumps them before and after its own cloning.

It is a script because TensorFlow reads the settings for that once, as it starts.
"""

import random
import sys

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1


def shared_constants(rng):
    x = v1.placeholder(tf.float32, [], name="x")
    constants = []
    for index in range(rng.randint(2, 6)):
        size = rng.choice([0, 1, 3, 15, 16, 40])
        dtype = rng.choice([np.float32, np.int32, np.int64])
        with tf.control_dependencies([x + 1] if rng.random() < 0.3 else []):
            constants.append(tf.constant(np.full(size, index, dtype), name=f"c{index}"))
    tf.negative(x, name="c0/clone_0")
    for _ in range(rng.randint(3, 12)):
        constant = rng.choice(constants)
        used = constant * constant if rng.random() < 0.3 else constant
        x = x + tf.reduce_sum(tf.cast(used, tf.float32))
    # Only a constant in use is fetched. Any other has a control edge to TensorFlow's hidden sink.
    results = [constant] if rng.random() < 0.5 else []
    return [*results, x, "c0/clone_0"]


config = v1.ConfigProto()
config.graph_options.rewrite_options.disable_meta_optimizer = True
config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
config.graph_options.optimizer_options.global_jit_level = v1.OptimizerOptions.ON_1
for seed in range(int(sys.argv[1])):
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        session.run(shared_constants(random.Random(seed)), {"x:0": 1.0})
