"""Full shapes to try for inputs whose rank or sizes are unknown."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence

from graphwright_rewriters.graph.tensors import Shape, merge_shapes
from graphwright_rewriters.inputs.values import InputSpec

Layout = dict[str, tuple[int, ...]]
"""A full shape for each input."""

# The first axis, and the others. Unequal sizes show up a swapped axis, and 1 a lost broadcast.
# Inputs often have to agree, so an axis has one size in all of them.
_SIZES = (
    (3, (5, 7, 4)),
    (1, (1,)),
    (2, (260,)),
    (2, (2,)),
    (4, (4,)),
    (2, (16,)),
    (1, (32,)),
    (32, (32,)),
    (48, (64,)),
    (1, (96,)),
    (1, (224,)),
    (1, (299,)),
    (1, (4096,)),
    (16_000, (16_000,)),
)
# A stack of convolutions shrinks a small image to nothing, and some kernels then abort.
_IMAGE_SIZES = ((2, (72, 80)), (1, (129,)), (3, (96, 64)))
_RANKS = (1, 0, 2, 3, 4)
_MAX_RANK_GUESSES = 16
_MAX_MODEL_SIZES = 8
_MAX_ELEMENTS = 1 << 22
_CLASH = re.compile(r"Incompatible shapes: \[(\d+(?:,\d+)*)\] vs\. \[(\d+(?:,\d+)*)\]")


def rank_guesses(inputs: Sequence[InputSpec]) -> list[dict[str, Shape]]:
    """Shapes of known rank for all the inputs, the likeliest first."""
    choices = [_shapes_to_try(spec) for spec in inputs]
    in_step = ([shapes[min(step, len(shapes) - 1)] for shapes in choices] for step in range(6))
    guesses = itertools.chain(in_step, itertools.product(*choices))
    unique = dict.fromkeys(map(tuple, itertools.islice(guesses, _MAX_RANK_GUESSES)))
    return [{spec.name: shape for spec, shape in zip(inputs, g, strict=True)} for g in unique]


def size_guesses(
    inputs: Sequence[InputSpec], model_sizes: Sequence[int]
) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Sizes for the first axis and the others: the usual ones, then those seen in the model."""
    is_resized = any(spec.usage.sets_sizes for spec in inputs)
    if any(spec.usage.is_convolved for spec in inputs) and not is_resized:
        yield from _IMAGE_SIZES
    yield from sorted(_SIZES, key=lambda sizes: sizes[1]) if is_resized else _SIZES
    declared = [size for spec in inputs for size in spec.shape or () if size]
    for size in list(dict.fromkeys([*declared, *model_sizes]))[:_MAX_MODEL_SIZES]:
        yield from ((size, (size,)), (2, (size,)))


def fill(shapes: dict[str, Shape], first: int, others: tuple[int, ...]) -> Layout | None:
    """The shapes with their unknown sizes filled in, unless that makes one too large."""
    layout = {}
    for name, shape in shapes.items():
        guessed = itertools.chain([first], itertools.cycle(others))
        pairs = list(zip(shape, guessed, strict=False))
        layout[name] = tuple(guess if size is None else size for size, guess in pairs)
        is_enlarged = any(size is None and guess > 1 for size, guess in pairs)
        if is_enlarged and math.prod(layout[name]) > _MAX_ELEMENTS:
            return None
    return layout


def repaired(inputs: Sequence[InputSpec], layout: Layout, error: str) -> Iterator[Layout]:
    """Where two shapes clashed, as a label's may with a prediction's, an input takes the other."""
    match = _CLASH.search(error)
    shapes = [tuple(map(int, sizes.split(","))) for sizes in match.groups()] if match else []
    for old, new in itertools.permutations(shapes, 2):
        for spec in inputs:
            fits = merge_shapes(spec.shape, new) is not None and math.prod(new) <= _MAX_ELEMENTS
            if layout[spec.name] == old and fits:
                yield layout | {spec.name: new}


def _shapes_to_try(spec: InputSpec) -> list[Shape]:
    likely = spec.likely_shape
    if spec.shape is not None:
        return list(dict.fromkeys([likely or spec.shape, spec.shape]))
    parser = spec.usage.parser
    ranks = (0, 1) if parser and parser.op.startswith("Decode") else _RANKS
    # A shape that the model's weights give is nearly always right, so it stays while others vary.
    return [*([likely] * 4 if likely else []), *((None,) * rank for rank in ranks)]
