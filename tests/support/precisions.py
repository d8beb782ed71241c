"""Layers in a precision that a test chooses."""

import numpy as np
import tensorflow as tf

from graphwright_rewriters.graph.context import Mix, PassContext, Precision
from graphwright_rewriters.graph.exporter import store_graph
from graphwright_rewriters.passes.precision import _calibration
from graphwright_rewriters.passes.precision._layers import float_layers
from graphwright_rewriters.passes.precision._units import find_units
from graphwright_rewriters.pipeline import no_progress, parse_pipeline, run_passes
from graphwright_rewriters.rewriting import Rewriter
from graphwright_rewriters.targets import Target
from tests.support.graphs import (
    OBSERVED,
    rewrite,
    run,
)
from tests.support.layers import (
    ANY_IMAGE,
    IMAGE,
    ROWS,
    WIDTH,
    around,
    conv,
    dense,
    depthwise,
    gelu,
    relu,
    relu6,
    swish,
    weights,
)
from tests.support.passes import opened


def in_mix(before, precision, sample):
    """With every kernel in that precision."""
    exact = rewrite(before, "use_onednn prune", outputs=["y"], target="x86").model
    graph = opened(exact, outputs=["y"])
    facts = Rewriter(graph).facts
    units = find_units(facts)
    layers = float_layers(units, facts).values() if precision == Precision.INT8 else ()
    watched = {t: _calibration.Statistics(1) for t in _calibration.tensors_to_watch(layers)}
    values = run(exact, [f"{t.node.name}:{t.port}" for t in watched], x=sample) if watched else []
    for statistics, value in zip(watched.values(), values, strict=True):
        statistics.add(value)
    mix = Mix({u.label: precision for u in units}, _calibration.encodings_for(layers, watched))
    graph.context = PassContext(Target.named("x86-bf16"), mix)
    reports, _ = run_passes(graph, parse_pipeline("lower_precision prune"), no_progress)
    OBSERVED.update(report.name for report in reports if report.changes)
    return store_graph(graph)


def rms(actual, expected):
    return np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1)


def leaky(x):
    return tf.nn.leaky_relu(x, 0.1)


def block(x, seed=0):
    return relu(x + conv(relu(conv(x, seed=seed)), 1, seed=seed + 1))


def inverted_block(x):
    return x + conv(relu6(depthwise(relu6(conv(x, 1, 64)))), 1)


LAYERS = {
    "product": (dense, ROWS, 1),
    "transposed": (lambda x: tf.matmul(x, weights(40, WIDTH), transpose_b=True), ROWS, 1),
    "gelu": (lambda x: dense(gelu(dense(x, 64))), ROWS, 2),
    "activations": (lambda x: tf.tanh(dense(leaky(dense(tf.nn.elu(dense(x))))) / 8), ROWS, 3),
    "residual": (lambda x: x + dense(x), ROWS, 1),
    "shared_data": (lambda x: dense(x) * dense(x, seed=1), ROWS, 2),
    "convolution": (conv, IMAGE, 1),
    "any_image": (lambda x: conv(relu(conv(x)), width=40), ANY_IMAGE, 2),
    "strided": (lambda x: conv(relu(conv(x, strides=2)), strides=2), IMAGE, 2),
    "valid": (lambda x: conv(conv(x, padding="VALID"), 1), IMAGE, 2),
    "valid_on_any_image": (lambda x: conv(conv(x, 3, 40, 1, "VALID"), 1), ANY_IMAGE, 2),
    "explicit": (lambda x: conv(x, padding=around([1, 2], [0, 1])), IMAGE, 1),
    "explicit_after_relu": (
        lambda x: conv(relu(conv(x)), padding=around([2, 1], [1, 0])),
        IMAGE,
        2,
    ),
    "dilated": (lambda x: conv(conv(x, dilations=2), dilations=2), IMAGE, 2),
    "swish": (lambda x: conv(swish(conv(x))), IMAGE, 2),
    "blocks": (lambda x: conv(block(block(conv(x)), seed=2)), IMAGE, 6),
    "depthwise": (lambda x: conv(depthwise(conv(x), stride=2)), IMAGE, 3),
    "depthwise_swish": (lambda x: conv(swish(depthwise(conv(x), stride=2))), IMAGE, 3),
    "inverted_block": (lambda x: conv(inverted_block(conv(x))), IMAGE, 5),
}
