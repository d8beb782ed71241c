"""A model that a rewrite makes many times quicker, so that no test rests on a close race."""

import tensorflow as tf

from tests.support.saved_models import matrix, save


def wasteful(folder):
    """Each call multiplies its weights by each other, and a frozen model has done that."""

    def model(x, first, w):
        product = w
        for _ in range(6):
            product = tf.matmul(product, w, name="waste")
        return tf.nn.softmax(x @ first @ product * 0.5)

    return save(folder, model, first=matrix(4, 384), w=matrix(384, 384))
