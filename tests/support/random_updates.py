"""The updates of a random training graph: TensorFlow's own, or optimizers in plain arithmetic."""

import numpy as np
import tensorflow as tf

from tests.support.graphs import v1

_RATE = 0.02
# With a small one, the rounding of a gradient near zero would decide a whole step.
_EPSILON = 0.01


def gradient_descent(layers, y):
    if not _gradients(loss := _loss(y)):
        return []
    return [v1.train.GradientDescentOptimizer(_RATE).minimize(loss)]


def spelled_out_optimizer(layers, y):
    """As Keras traces one, in any of several spellings. The rate may be a variable."""
    rng, gradients = layers.rng, _gradients(_loss(y))
    rule = rng.choice([_descent, _momentum, _adam, _adam, _rmsprop, _adagrad])
    schedule = layers.variable(np.float32(_RATE), trainable=False) if rng.random() < 0.5 else _RATE
    writes = []
    # No variable changes until every gradient has read it.
    with tf.control_dependencies([y, *(gradient for _, gradient in gradients)]):
        for weight, gradient in gradients:

            def slot(shape=weight.shape):
                return layers.variable(np.zeros(shape, np.float32), trainable=False)

            step = rule(rng, gradient, tf.convert_to_tensor(schedule), slot)
            is_whole = rng.random() < 0.3
            writes.append(weight.assign(weight - step) if is_whole else weight.assign_sub(step))
    return writes


def _loss(y):
    return tf.reduce_sum(tf.sin(y)) / 16


def _gradients(loss):
    """There may be no variable that the loss has a gradient for."""
    weights = v1.trainable_variables()
    pairs = zip(weights, tf.gradients(loss, weights) if weights else [], strict=True)
    return [(weight, tf.convert_to_tensor(found)) for weight, found in pairs if found is not None]


def _average(rng, slot, value):
    decay = rng.choice([0.9, 0.99, 0.9999])
    if rng.random() < 0.5:
        return slot.assign_add((value - slot) * (1 - decay))
    return slot.assign(decay * slot + (1 - decay) * value)


def _root(rng, squares):
    return tf.sqrt(squares) + _EPSILON if rng.random() < 0.7 else tf.sqrt(squares + _EPSILON)


def _descent(rng, gradient, rate, slot):
    return gradient * rate


def _momentum(rng, gradient, rate, slot):
    velocity = slot()
    velocity = velocity.assign(velocity * 0.9 + gradient)
    return rate * (velocity * 0.9 + gradient if rng.random() < 0.5 else velocity)


def _adam(rng, gradient, rate, slot):
    mean, squares = _average(rng, slot(), gradient), _average(rng, slot(), tf.square(gradient))
    return mean * rate / _root(rng, squares)


def _rmsprop(rng, gradient, rate, slot):
    step = rate * gradient * tf.math.rsqrt(_average(rng, slot(), gradient * gradient) + _EPSILON)
    if rng.random() < 0.5:
        return step
    velocity = slot()
    return velocity.assign(0.9 * velocity + step)


def _adagrad(rng, gradient, rate, slot):
    return rate * gradient / _root(rng, slot().assign_add(tf.square(gradient)))
