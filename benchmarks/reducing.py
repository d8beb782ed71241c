"""How far and how quickly `reduce` shrinks a model on which a wrong rule fires."""

import contextlib
import tempfile
import time
from pathlib import Path

import tensorflow as tf

import graphwright
from benchmarks import models
from benchmarks.timing import show_header, show_row
from tests.support.graphs import normal, of_x
from tests.support.plugins import write_plugin

# Each rule is wrong at a single node in the middle of its model, and leaves the others alone.
FLIP = "return build.op('Neg', match.x) if '{}' in match.root.name else None"
# A crash names no node, so the search has nowhere to start.
CRASH = "return __import__('os').abort() if '{}' in match.root.name else None"


def residual_blocks(x):
    for number in range(250):
        x += tf.nn.relu(x * normal(4, seed=number) + 0.5, name=f"block_{number}") * 0.01
    return x


def cases():
    chain = of_x(residual_blocks)
    yield "A chain of residual blocks", chain, "Relu", FLIP.format("block_125")
    yield "The same, where the rule crashes", chain, "Relu", CRASH.format("block_125")
    yield "ResNet50, frozen", models.frozen_file("ResNet50"), "Relu", FLIP.format("conv4_block2_1")
    name, stock = next(models.pretrained())
    yield f"{name.rpartition('/')[2]}, a SavedModel", stock, "Erfc", FLIP.format("layer_._3")


def main():
    show_header("Model", "Nodes", "Reduced to", "Seconds", "Times the rewrite that failed")
    for title, model, op, body in cases():
        with tempfile.TemporaryDirectory() as scratch:
            plugins = [write_plugin(Path(scratch), body, f'op("{op}", "x")')]
            graphwright.verify(*[models.generated(10).graph_def] * 2)  # It imports TensorFlow.
            start = time.perf_counter()
            with contextlib.suppress(graphwright.ModelsDifferError, graphwright.InternalError):
                graphwright.rewrite(model, "mine inference", plugins=plugins)
            middle = time.perf_counter()
            found = graphwright.reduce(model, "mine inference", plugins=plugins)
            seconds = time.perf_counter() - middle
        nodes = f"{found.nodes_before:,}", found.nodes_after
        show_row(title, *nodes, f"{seconds:.0f}", f"{seconds / (middle - start):.1f}")


if __name__ == "__main__":
    main()
