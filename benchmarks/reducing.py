"""How far and how quickly `reduce` shrinks a model on which a wrong rule fires."""

import contextlib
import tempfile
import time
from pathlib import Path

import tensorflow as tf

import graphwright
from benchmarks import models
from benchmarks.timing import show_header, show_row
from tests.graphs import normal, of_x
from tests.plugins import write_plugin

# Each rule is wrong at a single node in the middle of its model, and leaves the others alone.
FLIP = "return build.op('Neg', match.x) if '{}' in match.root.name else None"


def residual_blocks(x):
    for number in range(250):
        x += tf.nn.relu(x * normal(4, seed=number) + 0.5, name=f"block_{number}") * 0.01
    return x


def cases():
    yield "A chain of residual blocks", of_x(residual_blocks), "Relu", "block_125"
    yield "ResNet50, frozen", models.frozen_file("ResNet50"), "Relu", "conv4_block2_1_relu"
    name, stock = next(models.pretrained())
    yield f"{name.rpartition('/')[2]}, a SavedModel", stock, "Erfc", "layer_._3"


def main():
    show_header("Model", "Nodes", "Reduced to", "Seconds", "Times the rewrite that failed")
    for title, model, op, node in cases():
        with tempfile.TemporaryDirectory() as scratch:
            plugins = [write_plugin(Path(scratch), FLIP.format(node), f'op("{op}", "x")')]
            graphwright.verify(*[models.generated(10).graph_def] * 2)  # It imports TensorFlow.
            start = time.perf_counter()
            with contextlib.suppress(graphwright.ModelsDifferError):
                graphwright.rewrite(model, "mine", plugins=plugins)
            middle = time.perf_counter()
            found = graphwright.reduce(model, "mine", plugins=plugins)
            seconds = time.perf_counter() - middle
        nodes = f"{found.nodes_before:,}", found.nodes_after
        show_row(title, *nodes, f"{seconds:.0f}", f"{seconds / (middle - start):.1f}")


if __name__ == "__main__":
    main()
