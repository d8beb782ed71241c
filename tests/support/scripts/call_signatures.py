"""Load pairs of SavedModels in a process without Graphwright, and compare their answers.

Prints, for each pair, how many signatures gave an answer. It fails if any answer differs.
"""

import json
import sys

import numpy as np
import tensorflow as tf
from tensorflow.python.tools import saved_model_utils


def arguments(function, examples):
    rng = np.random.default_rng(0)
    values = {}
    for name, spec in function.structured_input_signature[1].items():
        shape = [size or 2 for size in spec.shape] if spec.shape.rank is not None else [2]
        if spec.dtype == tf.string:
            values[name] = tf.fill(shape, examples)
        else:
            values[name] = tf.cast(rng.uniform(0.5, 2, shape), spec.dtype)
    return values


def compare(original, rewritten):
    feature = {"float_list": {"value": [3.0]}}
    example = tf.train.Example(features={"feature": {"x": feature, "x2": feature}})
    try:
        before = tf.saved_model.load(original).signatures
    except (AttributeError, tf.errors.OpError):
        # Only the older loader takes some models, such as one with a Keras 2 optimizer.
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            tags = saved_model_utils.get_saved_model_tag_sets(rewritten)[0]
            tf.compat.v1.saved_model.load(session, tags, rewritten)
        return 0
    after = tf.saved_model.load(rewritten).signatures
    assert sorted(after) == sorted(before), rewritten
    answered = 0
    for key in sorted(before) * 2:
        given = arguments(before[key], example.SerializeToString())
        assert after[key].structured_input_signature[1].keys() == given.keys()
        try:
            expected = before[key](**given)
        except tf.errors.OpError:
            continue
        for name, value in after[key](**given).items():
            if value.dtype.is_floating:
                np.testing.assert_allclose(value, expected[name], 1e-3, 1e-4, err_msg=rewritten)
            else:
                np.testing.assert_array_equal(value, expected[name], err_msg=rewritten)
        answered += 1
    return answered


if __name__ == "__main__":
    print(json.dumps([compare(*pair) for pair in json.loads(sys.argv[1])]))
