"""The pieces of a random network. Each tensor that flows on has a rank of 2 to 4."""

import contextlib
import functools

import numpy as np
import tensorflow as tf

from tests.support.graphs import v1

_ACTIVATIONS = (
    *(tf.nn.relu, tf.nn.relu6, tf.nn.elu, tf.nn.leaky_relu, tf.tanh, tf.sigmoid, tf.nn.silu),
    *(tf.identity, tf.negative, tf.nn.softmax, tf.nn.gelu, functools.partial(tf.cumsum, axis=1)),
)
_COMBINATIONS = (tf.add, tf.subtract, tf.maximum, lambda a, b: tf.where(a > b, a, (a + b) / 2))


class Layers:
    def __init__(
        self,
        rng,
        flag,
        variables=None,
        as_variables=0.7,
        may_write=False,
        may_draw=False,
        may_fail=False,
    ):
        """`variables` is None, "reference" or "resource", and `as_variables` their share."""
        self.rng, self._flag = rng, flag
        self._variables, self._as_variables = variables, as_variables
        self._may_write, self._may_draw, self._may_fail = may_write, may_draw, may_fail
        self._numbers = np.random.default_rng(rng.getrandbits(32))
        self._graph = v1.get_default_graph()
        self._shared = {}
        self.values = {}
        """What each variable starts as, by its name."""
        self.kinds = set()

    def weights(self, *shape):
        """A constant or a variable, which other layers may have too."""
        known = self._shared.setdefault(shape, [])
        if known and self.rng.random() < 0.4:
            self.kinds.add("shared weights")
            return tf.convert_to_tensor(self.rng.choice(known))
        value = self.value(*shape)
        if self._variables and self.rng.random() < self._as_variables:
            known.append(self.variable(value))
        elif self.rng.random() < 0.7:
            with self._outside():
                known.append(tf.constant(value))
        else:
            return tf.transpose(value.T) if self.rng.random() < 0.3 else tf.constant(value)
        return tf.convert_to_tensor(known[-1])

    def keeping_shape(self, x, count, depth, nesting=1):
        """Layers with control flow to this depth. `nesting` multiplies its chance at the top."""
        seen = [x]
        for _ in range(count):
            kinds = [self._dense, self._dense, self._affine, self._affine, self._activation]
            kinds += [self._round_trip, self._normalised, self._other, self._moving_mean]
            kinds += [lambda y: self.rng.choice(_COMBINATIONS)(y, self.rng.choice(seen))]
            kinds += {2: [self.towers] * 2, 3: [self.attention], 4: [self.filtered] * 4}[_rank(x)]
            nested = (self._branch, self._branch, self._loop, self._call) if depth else ()
            kinds += [functools.partial(kind, depth=depth - 1) for kind in nested] * nesting
            seen.append(
                tf.ensure_shape(y, x.shape)
                if (y := self.rng.choice(kinds)(seen[-1])).shape.rank is None or y.shape[-1] is None
                else y
            )
        return seen[-1]

    def changing_shape(self, x):
        rng, width = self.rng, x.shape[-1]
        kinds = [
            lambda: self._dense(x, rng.choice([0, 1, 2, 4, 4, 6])),
            lambda: tf.concat([x, x[..., :0], self._activation(x)], rng.choice([0, -1])),
            lambda: tf.reshape(x, [-1, width]) if width else x,
            lambda: tf.expand_dims(x, rng.randrange(_rank(x))) if _rank(x) < 4 else x,
            lambda: rng.choice([tf.reduce_sum, tf.reduce_mean])(x, 1) if _rank(x) > 2 else x,
            lambda: self._sliced(x, rng.choice([0, 1, 2, 2])),
        ]
        if _rank(x) == 4 and width:
            kinds += [lambda: self._convolved(x)] * 6 + [lambda: self.downsampled(x)] * 2
        return rng.choice(kinds)()

    def reshaped(self, x):
        """A chain of reshapes, whose result may have any shape."""
        for _ in range(self.rng.randint(2, 3)):
            sizes, last = tf.shape(x), x.shape[-1] if x.shape.rank else None
            shapes = [[-1], [sizes[0], -1], [-1, sizes[-1]], [sizes[0], 1, -1], sizes]
            shapes += [[-1, last], [sizes[0], -1, last]] if last and _rank(x) > 1 else []
            x = tf.reshape(x, self.rng.choice(shapes))
            x = tf.expand_dims(x, -1) if self.rng.random() < 0.2 else x
        return x

    def value(self, *shape):
        values = self._numbers.uniform(0.3, 1.2, shape) * self._numbers.choice([-1, 1], shape)
        return np.asarray(values / max(np.prod(shape[:-1]), 1) ** 0.5, np.float32)

    @contextlib.contextmanager
    def _outside(self):
        """At the top level, whatever function, branch or loop is being built."""
        with self._graph.as_default(), tf.control_dependencies(None), tf.name_scope(""):
            yield

    def variable(self, value, *, trainable=True):
        self.kinds.add(f"{self._variables} variables")
        with self._outside():
            variable = v1.Variable(
                value,
                name=f"v{len(self.values)}",
                use_resource=self._variables == "resource",
                trainable=trainable,
            )
        self.values[variable.op.name] = value
        return variable

    def _sliced(self, x, rows):
        self.kinds |= set() if rows else {"empty slices"}
        return x[:rows]

    def _dense(self, x, width=None):
        width = x.shape[-1] if width is None else width
        form = self.rng.randrange(4)
        if form == 0:
            y = tf.matmul(x, self.weights(width, x.shape[-1]), transpose_b=True)
        elif form == 1:
            y = tf.einsum("...a,ab->...b", x, self.weights(x.shape[-1], width))
        else:
            y = x @ self.weights(x.shape[-1], width)
        return self._head(y)

    def _head(self, y):
        for layer in (self._bias, self._affine, self._activation):
            y = layer(y) if self.rng.random() < 0.6 else y
        return y

    def _bias(self, x):
        return self.rng.choice([tf.nn.bias_add, tf.add])(x, self.weights(x.shape[-1]))

    def _affine(self, x):
        for _ in range(self.rng.randint(1, 3)):
            operand = self.weights(*self.rng.choice([(), x.shape[-1:], (1, x.shape[-1])]))
            x = self.rng.choice([tf.multiply, tf.multiply, tf.add, tf.subtract])(x, operand)
        return x

    def _activation(self, x):
        return self.rng.choice(_ACTIVATIONS)(x)

    def _round_trip(self, x):
        order = self.rng.sample(range(_rank(x)), _rank(x))
        return self.rng.choice(
            [
                lambda: tf.transpose(tf.transpose(x, order), np.argsort(order)),
                lambda: tf.reshape(tf.reshape(x, [-1]), tf.shape(x)),
                lambda: tf.reshape(self.reshaped(x), tf.shape(x)),
                lambda: tf.squeeze(self._affine(tf.expand_dims(x, 1)), 1),
                lambda: tf.cast(tf.cast(x, tf.float64), tf.float32),
                lambda: tf.pad(x, [[0, 0]] * _rank(x)),
                lambda: tf.identity_n([x, -x])[0],
            ]
        )()

    def _normalised(self, x):
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        gain, bias = self.weights(x.shape[-1]), self.weights(x.shape[-1])
        return tf.nn.batch_normalization(x, mean, variance, bias, gain, 0.01)

    def batch_norm(self, x):
        """As in training, by `tf.nn.moments` or by hand."""
        # On no rows, the gain's gradient is NaN, where the fused kernel's is not.
        if "empty slices" in self.kinds:
            return x
        axes = list(range(_rank(x) - 1))
        if self.rng.random() < 0.7:
            mean, variance = tf.nn.moments(x, axes, keepdims=self.rng.random() < 0.5)
        else:
            mean = tf.reduce_mean(x, axes)
            variance = tf.reduce_mean(tf.square(x - mean), axes)
        gain, bias = (self.weights(x.shape[-1]) if self.rng.random() < 0.8 else None for _ in "gb")
        return tf.nn.batch_normalization(x, mean, variance, bias, gain, 0.1)

    def _other(self, x):
        if self._may_draw and self.rng.random() < 0.4:
            self.kinds.add("seeded draws")
            return x + tf.random.normal([x.shape[-1]], seed=self.rng.randint(1, 2))
        check = tf.debugging.assert_non_negative(tf.size(x)) if self.rng.random() < 0.2 else -x
        with tf.control_dependencies([check]):
            return self.rng.choice([tf.identity, tf.zeros_like, tf.stop_gradient])(x) + x

    def _moving_mean(self, x):
        """As in batch normalisation: a variable that is written only while training."""
        is_traced = v1.get_default_graph() is not self._graph or v1.control_flow_v2_enabled()
        if not self._may_write or (self._variables == "reference" and is_traced):
            return self._bias(x)
        self.kinds.add("writes in a branch")
        mean = self.variable(self.value(x.shape[-1]), trainable=False)

        def training():
            with tf.control_dependencies([v1.assign_add(mean, tf.ones(x.shape[-1]) / 8)]):
                return tf.identity(x)

        return tf.cond(self._flag, training, lambda: x - mean)

    def towers(self, x, may_widen=False):
        """One may have another activation. If it may widen, inner layers are read as well."""
        rng, width, usual = self.rng, x.shape[-1], self.rng.choice(_ACTIVATIONS)
        ends = tf.split(x, width, 1) if width and rng.random() < 0.5 else [x] * max(width, 1)
        inner = []
        for size in [*rng.choices([1, 2, 3], k=rng.randint(0, 1 + may_widen)), min(width, 1)]:
            sums = [self._bias(end @ self.weights(end.shape[-1], size)) for end in ends]
            ends = [rng.choices([usual, tf.sigmoid], [9, 1])[0](end) for end in sums]
            inner += rng.sample(ends, rng.randint(0, may_widen))
        return tf.concat(rng.choice([ends, ends[::-1]]) + inner, 1)

    def attention(self, x):
        scores = self._dense(x) @ tf.transpose(self._dense(x), [0, 2, 1])
        scores = tf.transpose(scores, [0, 2, 1]) if self.rng.random() < 0.3 else scores
        return self.rng.choice([tf.nn.softmax, tf.tanh])(scores * 0.5) @ x

    def block(self, x):
        """Two layers or attention, then perhaps a residual that may broadcast, and a norm."""
        rng = self.rng
        layers = [self._dense, self._flat_dense]
        layers += [self.filtered] * 4 + [self._masked_attention] if _rank(x) == 4 else []
        layers += [self._masked_attention] * (_rank(x) == 3)
        y = x
        for layer in rng.choices(layers, k=rng.randint(1, 2)):
            y = rng.choice([tf.identity, tf.nn.relu, self._activation])(layer(y))
        y = rng.choice([self._flat_dense, self._dense, tf.identity])(y)
        y = rng.choice([lambda: y, lambda: y + x, lambda: y + x, lambda: y + x[:1]])()
        return rng.choice([tf.identity, tf.nn.relu, self._normalised, self._activation])(y)

    def _flat_dense(self, x):
        width = x.shape[-1]
        rows = self._bias(tf.reshape(x, [-1, width]) @ self.weights(width, width))
        return tf.ensure_shape(tf.reshape(rows, tf.shape(x)), x.shape)

    def _masked_attention(self, x):
        rng, heads = self.rng, x if _rank(x) == 4 else x[:, None]
        swapped = tf.transpose(tf.transpose(heads, [1, 0, 2, 3]) * 0.5, [1, 0, 2, 3])
        scores = tf.matmul(rng.choice([heads, heads[:1]]), swapped, transpose_b=True) / 8
        keys = tf.reduce_mean(heads, -1)[:, :, None]
        scores += rng.choice([keys, keys[:, :1], keys[:1], tf.reduce_sum(keys, [0, 1]), 0.5])
        result = tf.nn.softmax(scores) @ heads
        return tf.ensure_shape(result if _rank(x) == 4 else result[:, 0], x.shape)

    def filtered(self, x):
        if not (width := x.shape[-1]):
            return x
        if self.rng.random() < 0.25:
            x = tf.nn.relu(x * (abs(self.weights(width)) + 0.1) + self.weights(width))
        padded, window = [[0, 0], [1, 1], [1, 1], [0, 0]], self.rng.choice([1, 2, 3])
        y = self.rng.choice(
            [
                lambda: tf.nn.conv2d(x, self.weights(window, window, width, width), 1, "SAME"),
                lambda: tf.nn.conv2d(x, self.weights(3, 3, width, width), 1, padded),
                lambda: tf.nn.conv2d(
                    tf.pad(x, padded), self.weights(3, 3, width, width), 1, "VALID"
                ),
                lambda: tf.nn.depthwise_conv2d(x, self.weights(3, 3, width, 1), [1] * 4, "SAME"),
            ]
        )()
        if self.rng.random() < 0.4:
            statistics = [*(self.weights(width) for _ in range(3)), abs(self.weights(width)) + 0.5]
            y = v1.nn.fused_batch_norm(y, *statistics, is_training=False)[0]
        return self._head(y)

    def _convolved(self, x):
        rng, window = self.rng, self.rng.choice([1, 2, 3])
        amounts = [[0, 0], *([rng.randint(0, 2), rng.randint(0, 2)] for _ in range(2)), [0, 0]]
        padding = rng.choice(["SAME", "VALID", amounts, None])
        kernel = self.weights(window, window, x.shape[-1], rng.choice([2, 4]))
        x = x if padding else tf.pad(x, amounts)
        return self._head(tf.nn.conv2d(x, kernel, rng.choice([1, 2]), padding or "VALID"))

    def downsampled(self, x):
        width = x.shape[-1]
        if self.rng.random() < 0.5:
            wide = tf.nn.conv2d(x, self.weights(1, 1, width, 32), 1, "SAME")
            return tf.nn.avg_pool(wide, 2, 2, "SAME")[..., :4]
        block = tf.nn.relu(x + tf.nn.conv2d(x, self.weights(3, 3, width, width), 1, "SAME"))
        return tf.nn.conv2d(block, self.weights(1, 1, width, 4), 2, "SAME")

    def _branch(self, x, depth):
        self.kinds.add("branches")
        condition = self.rng.choice(
            [
                lambda: self._flag,
                lambda: tf.logical_not(self._flag),
                lambda: tf.size(x) > 8,
                lambda: tf.reduce_sum(x) > 0.1,
                lambda: tf.rank(x) > tf.constant(2),
                lambda: tf.cond(self._flag, lambda: tf.size(x) > 0, lambda: tf.constant(False)),
            ]
        )()
        sides = [functools.partial(self.keeping_shape, x, count, depth) for count in (2, 1)]
        return tf.ensure_shape(tf.cond(condition, *sides), x.shape)

    def _loop(self, x, depth):
        def body(step, value):
            return step + 1, tf.ensure_shape(tf.tanh(self.keeping_shape(value, 2, depth)), x.shape)

        self.kinds.add("loops")
        turns = self.rng.randint(0, 3)
        # With turns at once, writes and draws would have no one order.
        return v1.while_loop(lambda step, _: step < turns, body, [0, x], parallel_iterations=1)[1]

    def _call(self, x, depth):
        self.kinds.add("calls")
        traced = tf.function(lambda value: self.keeping_shape(value, 2, depth), autograph=False)
        function = traced.get_concrete_function(tf.TensorSpec(x.shape))
        # With its optimizers off, TensorFlow may lose a result of control flow in a second call.
        is_repeated = self.rng.random() < 0.4 and (self._may_fail or not depth)
        return function(function(x)) if is_repeated else function(x)


def _rank(x):
    return x.shape.rank
