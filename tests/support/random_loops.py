"""Random loops over a sequence of the shape [steps, batch, width], which they keep."""

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from tests.support import recurrent
from tests.support.graphs import v1


class Loops:
    def __init__(self, layers):
        self._layers, self._rng, self._kinds = layers, layers.rng, layers.kinds

    def draw(self, x, depth=1):
        """Gives a sequence, and any last states."""
        self._kinds.add("loops")
        kinds = [self._recurrence] * 5 + [self._map] * 2 + [self._decoder, self._backwards]
        kinds += [self._unrolled] * bool(x.shape[0])
        y, *states = self._rng.choice(kinds)(x, depth)
        return tf.ensure_shape(y, x.shape), *states

    def _weights(self, *shape, seed=0):
        return self._layers.weights(*shape)

    def _cell(self, width):
        rng, sizes = self._rng, (width, width)
        spelling = rng.choice(["two", "two", "joined", "eight"])
        kinds = [
            lambda: recurrent.lstm(
                *sizes, spelling=spelling, peepholes=rng.random() < 0.2, make=self._weights
            )
        ] * 3
        kinds.append(
            lambda: recurrent.gru(*sizes, resets_after=rng.random() < 0.5, make=self._weights)
        )
        kinds.append(lambda: recurrent.simple(*sizes, make=self._weights))
        return rng.choice(kinds)()

    def _recurrence(self, x, depth):
        rng, width, options = self._rng, x.shape[-1], {}
        cell = self._with_extras(self._cell(width), x, depth)
        if rng.random() < 0.3:
            self._kinds.add("masks")
            flags, lengths = x[..., :1] > -0.5, tf.range(tf.shape(x)[1])[:, None] + 1
            options["keeps"] = rng.choice([lambda t: flags[t], lambda t: t < lengths])
            options["filler"] = rng.choice([None, tf.zeros([width])])
        if rng.random() < 0.3:
            steps = rng.choice([0, 1, 1, 2])
            self._kinds.add({0: "no iteration", 1: "one iteration"}.get(steps, "loops"))
            fits = (x.shape[0] or 0) >= steps
            options["steps"] = steps if fits else tf.minimum(steps, tf.shape(x)[0])
        if rng.random() < 0.15:
            self._kinds.add("early exits")
            options["goes_on"] = lambda h: tf.reduce_sum(h[:1, :1]) > -0.1
        if rng.random() < 0.3:
            options["emit"] = lambda h: self._row_wise(h @ self._weights(width, width))
        if rng.random() < 0.2:
            options["starts"] = [
                self._weights(1, width) + 0 * tf.reduce_sum(x, 0) for _ in cell.sizes
            ]
        options["read"] = rng.choice([None, None, lambda t: x[t], lambda t: tf.gather(x, t)])
        self._kinds.add("scans")
        return recurrent.recur(cell, x, **options)

    def _with_extras(self, cell, x, depth):
        """With an invariant that takes work, or with a loop inside."""
        rng, width = self._rng, x.shape[-1]
        has_invariant, is_nested = rng.random() < 0.25, depth and rng.random() < 0.15
        self._kinds.update(["invariants"] * has_invariant, ["nested loops"] * bool(is_nested))

        def extended(row, *states):
            if has_invariant:  # It fails on a sequence of no steps.
                row += tf.tanh(x[0] @ tf.transpose(self._weights(width, width)))
            if is_nested:
                row = tf.reduce_mean(self.draw(tf.stack([row, -row, states[0]]), depth - 1)[0], 0)
            return cell(row, *states)

        extended.sizes = cell.sizes
        return extended

    def _row_wise(self, x):
        rng, width = self._rng, x.shape[-1]
        kinds = [
            tf.tanh,
            tf.nn.softmax,
            lambda y: y * tf.sigmoid(y),
            lambda y: tf.nn.bias_add(y, self._weights(width)),
            lambda y: y @ self._weights(width, width),
            lambda y: y - tf.reduce_mean(y, rng.choice([0, 1, -1]), keepdims=True),
            lambda y: tf.concat(tf.split(y, 2, -1)[::-1], 1),
            lambda y: tf.stack(tf.unstack(y, axis=1)[::-1], -1),
            lambda y: tf.transpose(self._weights(width, width) @ tf.transpose(y)),
            lambda y: y * y[:, :1] + tf.reverse(y, [0]),
            lambda y: tf.squeeze(tf.cumsum(y[:, None], 2), [1]),
            lambda y: tf.gather(self._weights(width, width), tf.argmax(y, 1)),
            lambda y: tf.where(y > 0, y, y * self._weights(1, width)),
        ]
        for _ in range(rng.randint(1, 3)):
            x = rng.choice(kinds)(x)
        return x

    def _map(self, x, depth):
        self._kinds.add("maps")

        def work(row):
            if self._rng.random() < 0.2:
                return self._layers.keeping_shape(row, 1, depth=depth)
            return self._row_wise(row)

        return (tf.map_fn(work, x),)

    def _backwards(self, x, depth):
        return (tf.scan(lambda h, row: tf.tanh(h + self._row_wise(row)), x, reverse=True),)

    def _unrolled(self, x, depth):
        return recurrent.unrolled(self._cell(x.shape[-1]), x)

    def _decoder(self, x, depth):
        """Each step attends to its whole cache, and then writes one row of it."""
        self._kinds.add("caches")

        def step(t, cache):
            row = tf.tanh(tf.reduce_mean(cache, 0) @ self._weights(x.shape[-1], x.shape[-1]))
            longer = tf.concat([cache, row[None]], 0)
            updated = xla.dynamic_update_slice(longer[:-1], longer[-1:], [2 * t - 1, 0, 0])
            return t + 1, tf.ensure_shape(updated, x.shape)

        return (v1.while_loop(lambda t, _: t < tf.shape(x)[0], step, [0, x])[1],)
