"""Keras models to train, each with an optimizer, a loss and batches that it can learn from.

They are written for Keras 2 and Keras 3 alike.
"""

from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import layers

CLASSES = 10
USERS, ITEMS = 20_000, 10_000
VOCABULARY, TOKENS = 2_000, 32


def mlp():
    x = inputs = keras.Input((256,))
    for _ in range(6):
        x = layers.Dense(256, activation="relu")(x)
    return keras.Model(inputs, layers.Dense(CLASSES)(x))


def resnet(blocks=3, image=32):
    """With three blocks to a stage, it is ResNet-20."""

    def normalised(x, filters, size, stride=1):
        x = layers.Conv2D(filters, size, stride, padding="same", use_bias=False)(x)
        return layers.BatchNormalization()(x)

    inputs = keras.Input((image, image, 3))
    x = layers.ReLU()(normalised(inputs, 16, 3))
    for filters in (16, 32, 64):
        for _ in range(blocks):
            stride = filters // x.shape[-1]
            y = normalised(layers.ReLU()(normalised(x, filters, 3, stride)), filters, 3)
            x = layers.ReLU()(y + (x if stride == 1 else normalised(x, filters, 1, stride)))
    return keras.Model(inputs, layers.Dense(CLASSES)(layers.GlobalAveragePooling2D()(x)))


def encoder(depth=4, width=128):
    inputs = keras.Input((TOKENS,), dtype="int32")
    x = layers.Embedding(VOCABULARY, width)(inputs)
    for _ in range(depth):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, width // 4)(x, x))
        hidden = layers.Dropout(0.1)(layers.Dense(4 * width, activation="gelu")(x))
        x = layers.LayerNormalization()(x + layers.Dense(width)(hidden))
    return keras.Model(inputs, layers.Dense(CLASSES)(layers.GlobalAveragePooling1D()(x)))


def towers(count=12, features=16):
    inputs = keras.Input((count * features,))
    ends = []
    for start in range(0, count * features, features):
        x = inputs[:, start : start + features]
        for width in (64, 32):
            x = layers.ReLU()(layers.BatchNormalization()(layers.Dense(width)(x)))
        ends.append(x)
    joined = layers.Dense(64, activation="relu")(layers.Concatenate()(ends))
    return keras.Model(inputs, layers.Dense(CLASSES)(joined))


def recommender(width=64):
    inputs = keras.Input((2,), dtype="int32")
    user = layers.Embedding(USERS, width)(inputs[:, 0])
    item = layers.Embedding(ITEMS, width)(inputs[:, 1])
    x = layers.Concatenate()([user, item, user * item])
    for size in (128, 64):
        x = layers.Dense(size, activation="relu")(x)
    return keras.Model(inputs, layers.Dense(CLASSES)(x))


class Job(NamedTuple):
    make: Callable[[], keras.Model]
    batch_size: int
    largest_id: int = 0

    def batches(self, model, count):
        """Inputs, and labels that follow from them."""
        rng = np.random.default_rng(0)
        shape = (count, self.batch_size, *model.input_shape[1:])
        if self.largest_id:
            x = (self.largest_id * rng.random(shape) ** 4).astype(np.int32)
            return x, x[:, :, 0] % CLASSES
        y = rng.integers(CLASSES, size=shape[:2], dtype=np.int32)
        centres = rng.normal(size=(CLASSES, *shape[2:]))
        return (rng.normal(size=shape) + 0.2 * centres[y]).astype(np.float32), y


JOBS = {
    "MLP": Job(mlp, 64),
    "ResNet-20": Job(resnet, 32),
    "encoder": Job(encoder, 16, VOCABULARY),
    "towers": Job(towers, 128),
    "recommender": Job(recommender, 256, ITEMS),
}
