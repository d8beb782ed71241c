from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from tensorflow.core.framework.types_pb2 import DT_FLOAT, DT_INT64

from graphwright_rewriters.graph import Node, Scope, Tensor
from graphwright_rewriters.graph.marks import functions_set_apart, is_compiled
from graphwright_rewriters.graph.tensors import Shape
from graphwright_rewriters.graph.walk import update_ranks
from graphwright_rewriters.options import Options
from graphwright_rewriters.passes.training._batch_norms import BatchNorm, Found, batch_norms_of
from graphwright_rewriters.rewriting import (
    Builder,
    Declined,
    Facts,
    GraphPass,
    GraphView,
    New,
    Rewriter,
    Value,
    constant,
    op,
    option,
)
from graphwright_rewriters.targets import Feature

_MEAN = op("Mean", "x", constant("axes"), T=DT_FLOAT)
_ASSUMED_SIZE = 32
_MAX_RANK = 5
_MAX_COUNT = (1 << 17) - 1


@dataclass(frozen=True)
class FuseBatchNorms(GraphPass):
    """Replace batch normalisation in training, and its gradient, with TensorFlow's two kernels.

    It is known by its algebra, in the spellings of Keras, `tf.nn.moments` and any TensorFlow's
    gradients. It must be in float32, as it is under mixed precision too, with the channels last.
    The moving averages get the batch's own variance, as before, and not the kernel's corrected one.
    On a batch with no rows, the scale's gradient is no longer NaN.

    A CPU's kernels take a while to start, so it declines a small input. They sum in float32, so it
    declines one with 131,072 values or more to a channel. A size that is not known counts as 32.
    It also declines one with another gradient or none, one whose scale depends on the batch, as
    under renormalisation, and whatever XLA compiles. The old nodes are left to `prune`.
    """

    name = "fuse_batch_norms"
    needs_ops = ("Rsqrt", "Sqrt")

    min_elements: int = option(1 << 15, "The fewest elements that an input has.", minimum=0)
    for_cpu: bool = option(True, "Whether to decline the sizes that do not suit a CPU's kernels.")

    def for_request(self, options: Options) -> Self:
        return replace(self, for_cpu=self.for_cpu and options.target.has(Feature.CPU))

    def apply(self, rewriter: Rewriter) -> None:
        compiled = functions_set_apart(rewriter.graph)
        for scope in rewriter.scopes:
            # Finding one relies on ranks, which an edit would leave stale.
            update_ranks(scope)
            norms = []
            for x in _averaged(scope, rewriter.facts):
                for node, norm in batch_norms_of(x, rewriter.facts):
                    if scope.name in compiled or is_compiled(node.proto):
                        rewriter.declined(node, "XLA compiles it, and fuses it by itself")
                    elif isinstance(norm, Declined):
                        rewriter.declined(node, norm.reason)
                    elif reason := self._unfit_size(rewriter.facts.shape(x) or ()):
                        rewriter.declined(node, reason)
                    else:
                        norms.append(norm)
            fusions = [_Fusion(norm, rewriter) for norm in norms]
            for fusion in fusions:
                fusion.redirect()
            rewriter.changed("normalisations fused", len(norms))

    def _unfit_size(self, shape: Shape) -> str | None:
        *others, channels = (size or _ASSUMED_SIZE for size in shape)
        count = math.prod(others)
        if self.for_cpu and count * channels < self.min_elements:
            return "it is too small for the kernels to be quicker"
        if self.for_cpu and count > _MAX_COUNT:
            return "a channel has so many values that a CPU's kernel would sum them less exactly"
        return None


def _averaged(scope: Scope, facts: Facts) -> list[Tensor]:
    """The tensors that are averaged over all but their last axis, and then centred."""
    found, view = {}, GraphView(facts)
    for match in filter(None, (view.find(_MEAN, node) for node in scope.with_op("Mean"))):
        x, shape = match.x, facts.shape(match.x) or ()
        is_centred = any(user.op in ("Sub", "SquaredDifference", "Square") for user, _ in x.uses)
        if is_centred and 2 <= len(shape) <= _MAX_RANK and shape[-1] and 0 not in shape:
            is_over_batch = set(np.ravel(match.axes) % len(shape)) == set(range(len(shape) - 1))
            found[x] = is_over_batch and set(shape[:-1]) != {1}
    return [x for x, fits in found.items() if fits]


class _Fusion:
    """Adds the kernels. All are added before any reader turns to one, so each finds its inputs."""

    def __init__(self, norm: BatchNorm, rewriter: Rewriter) -> None:
        assert norm.gradient
        self._norm, self._rewriter, self._scope = norm, rewriter, norm.y.node.scope
        self._build = build = Builder(norm.y.node)
        self._shape = shape = rewriter.facts.shape(norm.x) or ()
        self._channels = shape[-1] or 1
        attrs: dict[str, Any] = {"epsilon": norm.epsilon, "is_training": True, "U": DT_FLOAT}
        x, gamma = self._as_images(norm.x), self._weight(norm.gamma, 1)
        unused = build.constant(np.zeros(0, np.float32), role="unused")
        operands = x, gamma, self._weight(norm.beta, 0), unused, unused
        forward = self._add(build.op("FusedBatchNormV3", *operands, **attrs))
        saved = (Tensor(forward, port) for port in (3, 4, 5))
        gradient = self._as_images(norm.gradient)
        backward = self._add(build.op("FusedBatchNormGradV3", gradient, x, gamma, *saved, **attrs))
        self._x_gradient = self._as_input(Tensor(backward))
        # oneDNN would take in a `Relu` too, and give a finite loss where the original's is NaN.
        y = self._add(build.guard(Tensor(forward)))
        self._values = {norm.y: self._as_input(Tensor(y))}
        self._give(norm.means, Tensor(forward, 1))
        self._give(norm.variances, self._uncorrected(Tensor(forward, 2)))
        self._give(norm.gamma_gradients, Tensor(backward, 1))
        self._give(norm.beta_gradients, Tensor(backward, 2))

    def redirect(self) -> None:
        rewriter = self._rewriter
        for old, new in self._values.items():
            rewriter.replace_all_uses(old, new)
        for total, parts in self._norm.x_gradients.items():
            if not set(parts).issubset(total.node.inputs):
                continue  # Another normalisation of the same input has given those already.
            if others := [part for part in total.node.inputs if parts and part not in parts]:
                rewriter.set_inputs(total.node, [self._x_gradient, *others])
                total.node.edit_attrs()["N"].i = 1 + len(others)
            else:
                rewriter.replace_all_uses(total, self._x_gradient)

    def _give(self, tensors: Found, value: Tensor) -> None:
        for tensor, (_, shape) in tensors.items():
            is_flat = len(shape) == 1
            self._values[tensor] = (
                value if is_flat else Tensor(self._add(self._build.reshape(value, shape)))
            )

    def _weight(self, given: Tensor | None, default: float) -> Value:
        build, channels = self._build, self._channels
        if given is None:
            return build.constant(np.full(channels, default, np.float32))
        if self._rewriter.facts.shape(given) == (channels,):
            return given
        return build.op(
            "BroadcastTo", build.reshape(given, [-1]), build.integers([channels], "size")
        )

    def _as_images(self, tensor: Tensor) -> Value:
        is_images = len(self._shape) == 4
        return tensor if is_images else self._build.reshape(tensor, [-1, 1, 1, self._channels])

    def _as_input(self, images: Tensor) -> Tensor:
        if len(self._shape) == 4:
            return images
        sizes = self._build.op("Shape", self._norm.x)
        return Tensor(self._add(self._build.op("Reshape", images, sizes)))

    def _uncorrected(self, variance: Tensor) -> Tensor:
        """The kernel divides by one less than the count. What else it gives differs by device."""
        build = self._build
        if None in self._shape:
            size = build.op("Size", self._norm.x, out_type=DT_INT64)
            channels = build.constant(np.float32(self._channels))
            share = build.op("RealDiv", channels, build.op("Cast", size, DstT=DT_FLOAT))
            factor = build.op("Sub", build.constant(np.float32(1)), share)
        else:
            count = math.prod(size or 1 for size in self._shape[:-1])
            factor = build.constant(np.float32(1 - 1 / count))
        return Tensor(self._add(build.op("Mul", variance, factor, role="variance")))

    def _add(self, new: New) -> Node:
        return self._rewriter.add(self._scope, new)
