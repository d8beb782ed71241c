"""How large tensors are in a typical request."""

from __future__ import annotations

import contextlib
import math

from graphwright_rewriters.graph import Tensor
from graphwright_rewriters.graph.tensors import Shape
from graphwright_rewriters.options import Check
from graphwright_rewriters.rewriting import Facts
from graphwright_rewriters.support.sample_messages import SampleError, read_npz


def largest_input(check: Check) -> int:
    """Its number of elements, by the given shapes or else the samples. 0 if neither tells."""
    sizes = [math.prod(filter(None, shape)) for shape in check.shapes.values()]
    for sample in () if sizes else check.samples:
        with contextlib.suppress(SampleError):  # The check says what is wrong with it.
            sizes += [value.size for value in read_npz(sample.npz).values()]
    return max(sizes, default=0)


class Sizes:
    """An estimate, in which each tensor with open sizes grows as the largest input does."""

    def __init__(self, facts: Facts, input_elements: int) -> None:
        self._facts = facts
        shapes = map(self.shape, facts.graph.inputs)
        least = max((_known_elements(shape) for shape in shapes if None in shape), default=1)
        self._growth = input_elements / least or math.inf

    def shape(self, tensor: Tensor) -> Shape:
        shape = self._facts.shape(tensor)
        return (None,) if shape is None else shape

    def elements(self, tensor: Tensor) -> float:
        shape = self.shape(tensor)
        is_fixed = None not in shape or (self._growth == math.inf and _is_one_position(shape))
        return _known_elements(shape) * (1 if is_fixed else max(self._growth, 1))


def _is_one_position(shape: Shape) -> bool:
    """Whether it is that of a decoder's step, whose tensors are small even for a batch."""
    if len(shape) == 4:
        return 1 in shape[1:3] and None not in shape[1:3] and shape[1:3] != (1, 1)
    return len(shape) == 3 and shape[1] == 1


def _known_elements(shape: Shape) -> int:
    return math.prod(filter(None, shape))
