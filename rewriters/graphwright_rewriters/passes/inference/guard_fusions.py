from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from graphwright_rewriters.graph import Graph, Node, Scope, Use
from graphwright_rewriters.graph.marks import (
    functions_set_apart,
    is_compiled,
    is_guard,
    undifferentiated_scopes,
)
from graphwright_rewriters.graph.traits import ADD_OPS, BATCH_NORM_OPS, SCALE_OPS, SUM_OPS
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
from graphwright_rewriters.rewriting import Builder, GraphPass, Rewriter, option


class _Hazard(NamedTuple):
    ops: Collection[str]
    find: Callable[[Node, LoadedGraph], Iterator[Use]]
    """For a node with one of the ops, the edges to guard."""
    subject: str


_HAZARDS = (
    _Hazard(("Rsqrt",), norms.misread_norm, "normalisations"),
    _Hazard(("Maximum",), activations.false_leaky_relu, "activations"),
    _Hazard(("LeakyRelu",), activations.unfit_leaky_relu, "activations"),
    _Hazard(nans.RECTIFIER_OPS, nans.lost_nan, "rectifiers"),
    _Hazard(("Softplus",), activations.unfit_mish, "activations"),
    _Hazard(activations.APPROXIMATED_OPS, activations.near_miss, "activations"),
    _Hazard(("BiasAdd", *ADD_OPS, *BATCH_NORM_OPS), kernels.unfit_bias, "biases"),
    _Hazard(("Conv2D", "_FusedConv2D", "Conv3D"), kernels.unfit_padding, "paddings"),
    _Hazard(ADD_OPS, kernels.unfit_addend, "batches of products"),
    _Hazard(("BiasAdd",), constants.swapped_out_of_bias, "biases"),
    _Hazard(("BiasAdd",), constants.swapped_into_bias, "biases"),
    _Hazard((*SUM_OPS, *SCALE_OPS), constants.lossy_regrouping, "constants"),
    _Hazard(SCALE_OPS, constants.second_scale_of_convolution, "constants"),
    _Hazard(("Pow",), constants.broadcasting_exponent, "constants"),
    _Hazard((*ADD_OPS, "AddN"), constants.doubled_in_branch, "sums"),
    _Hazard(("Reshape",), reshapes.unfit_join, "reshapes"),
    _Hazard(("StatefulPartitionedCall",), draws.split_stream, "seeded calls"),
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

    drop_nan: bool = option(
        False,
        "Let every rectifier be fused, by any pass. That is a little quicker, and with oneDNN a "
        "NaN in the input may then give an ordinary answer.",
    )

    def survey(self, graph: Graph) -> None:
        graph.context.may_drop_nan |= self.drop_nan
        graph.may_fuse.update(nans.fused_rectifiers(graph), kernels.fused_addends(graph))

    def scopes(self, graph: Graph) -> list[Scope]:
        compiled = functions_set_apart(graph)
        return [scope for scope in undifferentiated_scopes(graph) if scope.name not in compiled]

    def apply(self, rewriter: Rewriter) -> None:
        for use, subject in _edges_to_guard(rewriter).items():
            rewriter.reroute([use], Builder(use.node).guard(use.tensor))
            rewriter.changed(f"{subject} guarded")


def _edges_to_guard(rewriter: Rewriter) -> dict[Use, str]:
    hazards: defaultdict[str, list[_Hazard]] = defaultdict(list)
    for hazard in _HAZARDS:
        for op in hazard.ops:
            hazards[op].append(hazard)
    loaded, edges = LoadedGraph(rewriter.graph), dict[Use, str]()
    for node in (node for scope in rewriter.scopes for node in scope.with_op(*hazards)):
        for _, find, subject in hazards[node.op] if node.is_well_formed else ():
            for use in find(node, loaded):
                if not is_compiled(node.proto):
                    edges[use] = subject
    return {use: subject for use, subject in edges.items() if not is_guard(use.tensor.node)}
