"""Programs whose HLO the tests rewrite, from JAX and from TensorFlow."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from jax import lax
from jaxlib import _hlo
from tensorflow.compiler.xla.service.hlo_pb2 import HloModuleProto


def _normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32) / 4


def _mlp_step(first, second, x, labels):
    def loss(weights):
        logits = jax.nn.relu(x @ weights[0]) @ weights[1]
        return -jnp.mean(jax.nn.log_softmax(logits)[jnp.arange(len(labels)), labels])

    value, gradients = jax.value_and_grad(loss)((first, second))
    return value, first - 0.1 * gradients[0], second - 0.1 * gradients[1]


def _conv_net(images, filters):
    hidden = jnp.tanh(lax.conv(images, filters, (1, 1), "SAME"))
    pooled = lax.reduce_window(hidden, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
    return lax.conv(pooled, filters, (2, 2), "VALID").mean((2, 3))


def _transformer(x, weights):
    normal = (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
    q, k, v = ((normal @ weights[i]).reshape(2, 64, 4, 32) for i in range(3))
    scores = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 32)
    x += jnp.einsum("bhqk,bkhd->bqhd", scores, v).reshape(x.shape)
    return x + jax.nn.gelu(x @ weights[3])


def _scan(x):
    return lax.scan(lambda total, row: (jnp.tanh(total + row), total * 2), x[0], x)


_BIG = _normal(256, 256)
_ROWS = np.arange(64, dtype=np.int32) * 3 % 50

JAX = {
    "mlp step": (_mlp_step, _BIG, _normal(256, 50), _normal(64, 256), _ROWS),
    "conv net": (_conv_net, _normal(4, 8, 32, 32), _normal(8, 8, 3, 3)),
    "transformer": (_transformer, _normal(2, 64, 128), _normal(4, 128, 128)),
    "while": (lambda x: lax.fori_loop(0, 3, lambda i, v: jnp.sin(v) * 2 + i, x), _BIG),
    "scan": (_scan, _normal(4, 256, 256)),
    "conditional": (lambda x: lax.cond(x[0, 0] > 0, jnp.exp, lambda v: v, x), _BIG),
    "scatter": (lambda x, rows: jnp.exp(x).at[rows].add(x[:64]) * 2, _BIG, _ROWS),
    "sort": (lambda x: (jnp.sort(x * x), jnp.argsort(x, 0), lax.top_k(x, 3)), _BIG),
    "random": (lambda x: x + jax.random.normal(jax.random.key(1), x.shape), _BIG),
    "tuple": (lambda x: (x, {"t": x.T.reshape(-1), "sum": jnp.cumsum(x, 1), "b": x > 0}), _BIG),
    "half": (lambda x: jnp.tanh(x.astype(jnp.bfloat16)) * 3, _BIG),
}


def _tf_mlp_step(weights, x):
    with tf.GradientTape() as tape:
        tape.watch(weights)
        loss = tf.reduce_mean(tf.nn.log_softmax(tf.nn.relu(x @ weights) @ weights))
    return loss, weights - 0.1 * tape.gradient(loss, weights)


def _tf_conv_net(images, filters):
    hidden = tf.nn.max_pool2d(tf.nn.relu(tf.nn.conv2d(images, filters, 1, "SAME")), 2, 2, "VALID")
    return tf.reduce_mean(tf.nn.conv2d(hidden, filters, 1, "VALID"), (1, 2))


def _tf_transformer(x, weights):
    mean, variance = tf.nn.moments(x, -1, keepdims=True)
    q = (x - mean) * tf.math.rsqrt(variance + 1e-5) @ weights
    return tf.nn.gelu(x + tf.nn.softmax(tf.einsum("bqd,bkd->bqk", q, x) / 32) @ x)


TENSORFLOW = {
    "mlp step": (_tf_mlp_step, _BIG, _normal(64, 256)),
    "conv net": (_tf_conv_net, _normal(4, 32, 32, 8), _normal(3, 3, 8, 8)),
    "transformer": (_tf_transformer, _normal(2, 64, 128), _normal(128, 128)),
    "while": (
        lambda x: tf.while_loop(lambda i, v: i < 3, lambda i, v: (i + 1, tf.sin(v)), [0, x]),
        _BIG,
    ),
    "conditional": (lambda x: tf.cond(x[0, 0] > 0, lambda: tf.exp(x), lambda: x), _BIG),
    "scatter": (
        lambda x, rows: tf.tensor_scatter_nd_add(x * x, rows[:, None], x[:64]),
        _BIG,
        _ROWS,
    ),
    "sort": (lambda x: (tf.sort(x * x), tf.math.top_k(x, 3)), _BIG),
    "random": (lambda x: x + tf.random.stateless_normal(x.shape, [1, 2]), _BIG),
    "stateful random": (lambda x: x + tf.random.uniform(x.shape), _BIG),
    "tuple": (lambda x: (x, tf.reshape(tf.transpose(x), [-1]), x > 0), _BIG),
}

CASES = [
    (source, name, stage)
    for source, programs in (("jax", JAX), ("tensorflow", TENSORFLOW))
    for name in programs
    for stage in ("traced", "optimized")
]


@functools.cache
def module_bytes(source, name, stage):
    if source == "jax":
        function, *arguments = JAX[name]
        lowered = jax.jit(function).lower(*arguments)
        if stage == "traced":
            return lowered.compiler_ir("hlo").as_serialized_hlo_module_proto()
        return (
            lowered.compile().runtime_executable().hlo_modules()[0].as_serialized_hlo_module_proto()
        )
    function, *arguments = TENSORFLOW[name]
    compiled = tf.function(function, jit_compile=True, autograph=False)
    compiler_ir = compiled.experimental_get_compiler_ir(*map(tf.constant, arguments))
    return compiler_ir(stage="hlo_serialized" if stage == "traced" else "optimized_hlo_serialized")


def module_proto(*case):
    return HloModuleProto.FromString(module_bytes(*case))


def from_text(text):
    return HloModuleProto.FromString(
        _hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()
    )
