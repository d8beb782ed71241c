from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from graphwright_rewriters.graph import Graph, Use
from graphwright_rewriters.graph.marks import is_compiled, is_guard
from graphwright_rewriters.passes.inference._hazards import (
    activations,
    constants,
    draws,
    kernels,
    nans,
    norms,
    reshapes,
)
from graphwright_rewriters.passes.inference._hazards.view import LoadedGraph
from graphwright_rewriters.rewriting import Builder, GraphPass, Rewriter, Skip, option

_HAZARDS = (
    norms.misread_norm,
    activations.false_leaky_relu,
    activations.unfit_leaky_relu,
    nans.lost_nan,
    activations.unfit_mish,
    activations.near_miss,
    kernels.padded_depthwise,
    kernels.unfit_product,
    kernels.squeezed_channel,
    kernels.unfit_convolution,
    kernels.unfit_padding,
    kernels.unfit_addend,
    constants.swapped_out_of_bias,
    constants.swapped_into_bias,
    constants.lossy_regrouping,
    constants.second_scale_of_convolution,
    constants.broadcasting_exponent,
    constants.doubled_in_branch,
    reshapes.unfit_join,
    draws.split_stream,
)


@dataclass(frozen=True)
class GuardFusions(GraphPass):
    """Keep TensorFlow's own optimizers from making a wrong graph when they load the result.

    Constant weights and folded scales match patterns that the original did not, and some of
    TensorFlow's rewrites for those are wrong or fail. The pass breaks each such pattern with an
    `Identity` marked `_grappler_do_not_remove`, which copies nothing, and which other tools take
    for any other. The fusions of ordinary layers still happen. A pipeline that freezes or folds
    gets this pass after the last that does so, unless it names it there itself.

    | Pattern | What TensorFlow 2.22 would do | oneDNN |
    | --- | --- | --- |
    | A layer and `Relu` or `Relu6`, which the original keeps apart | Turn NaN into 0 | on |
    | Layer norm | Use an epsilon of 0.001; fail on float64, or a gain that is no vector | on |
    | Instance norm | Misread a gain that is not one value a channel, or the variance's axes | on |
    | `max(x, a * x)` | Make it `LeakyRelu` though `a` is above 1, or broadcasts | on |
    | Nearly GELU or hard swish | Round constants that are within 0.01 | on |
    | Convolution and swish, then `LeakyRelu` or mish | Fail | on |
    | Convolution, bias and residual addition, then mish | Fail | on |
    | `Pad` and `Conv3D`, then `LeakyRelu` or mish | Give other values | on |
    | `MatMul` of transposed data, a bias and a residual addition | Fail | on |
    | Scaled `BatchMatMulV2` and an addition | Not broadcast the product | on |
    | A norm, maximum or batch of products that reads a later port | Read port 0 | on |
    | `MatMul` and a bias of higher rank | Drop the extra axes | on |
    | `Pad` and a convolution | Drop padding of the batch or channels, or a `Conv3D`'s own | on |
    | `Pad` that a control edge leaves, and a convolution | Give no result | on |
    | Depthwise convolution with explicit padding, and a bias | Abort | on |
    | Convolution that may have groups, and a bias or batch norm | Fail | off |
    | Convolution whose padding is as wide as its window, and a bias | Abort if empty | off |
    | `MatMul` whose inner size may be 0, and a bias | Leave out the bias | either |
    | Convolution, `Squeeze` of its channel, and a bias | Add the wrong bias, or fail | either |
    | `BiasAdd` beside an addition that broadcasts otherwise | Swap their operands | either |
    | Two constants in one sum or product | Lose an epsilon, or overflow | either |
    | `Pow` whose exponent, such as 2, broadcasts its base | Keep the base's shape | either |
    | Convolution, and several scales | Abort | either |
    | Two reshapes, the second to sizes with both 0 and -1 | Give another shape | either |
    | A sum that twice has a `Switch`'s output, or an argument | Give no result | either |
    | Calls of one seeded function with different constants | Repeat its draws | either |
    """

    name = "guard_fusions"
    skips = Skip.DIFFERENTIATED | Skip.COMPILED

    drop_nan: bool = option(
        False,
        "Let every rectifier be fused, by any pass. That is a little quicker, and with oneDNN a "
        "NaN in the input may then give an ordinary answer.",
    )

    def survey(self, graph: Graph) -> None:
        graph.context.may_drop_nan |= self.drop_nan
        graph.may_fuse.update(nans.fused_rectifiers(graph), kernels.fused_addends(graph))

    def apply(self, rewriter: Rewriter) -> None:
        for use, subject in _edges_to_guard(rewriter).items():
            rewriter.reroute([use], Builder(use.node).guard(use.tensor))
            rewriter.changed(f"{subject} guarded")


def _edges_to_guard(rewriter: Rewriter) -> dict[Use, str]:
    hazards = defaultdict(list)
    for hazard in _HAZARDS:
        for op in hazard.pattern.ops:
            hazards[op].append(hazard)
    loaded, edges = LoadedGraph(rewriter.graph), dict[Use, str]()
    for node in rewriter.nodes(*hazards):
        for subject, pattern, unsafe_edges in hazards[node.op]:
            for match in loaded.matches(pattern, node):
                for use in unsafe_edges(match, loaded):
                    if not is_compiled(node.proto):
                        edges[use] = subject
    return {use: subject for use, subject in edges.items() if not is_guard(use.tensor.node)}
