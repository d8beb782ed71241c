"""The ops that may run: those that touch nothing but tensors and their session's own resources.

`is_stateful` is no guide, since `ReadFile`, `Abort` and `PyFuncStateless` are all stateless. Nor
are an op's traits, which say what a rewrite may assume of it.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable

from tensorflow.python.framework import op_def_registry

from graphwright_rewriters.graph import Graph, Node, attrs
from graphwright_rewriters.graph import op_groups as groups
from graphwright_rewriters.hlo import Instruction, Module, opcodes

# These may run too, but have no traits, so no pass moves, merges or folds one.
_WITH_FUNCTIONS = """
    BatchFunction _If _While Xla(If|While|Reduce|ReduceWindow|Scatter|SelectAndScatter)
    XlaVariadic(Reduce|Sort)
"""
_MARKS_FOR_COMPILERS = """
    DeviceIndex _EagerConst _HostCast _ParallelConcat(Start|Update) _XlaMerge XlaDequantize
    Xla(OptimizationBarrier|RemoveDynamicDimensionSize|SetBound|SetDynamicDimensionSize|Sharding)
"""
_FOR_ONE_DEVICE = r"""
    CudnnRNN(Backprop|CanonicalToParams|ParamsSize|ParamsToCanonical)? GenerateBoundingBoxProposals
    _FusedBatchNormGradEx Quantized(Conv2D|DepthwiseConv2D|MatMul)\w* Requantiz\w+PerChannel
"""
_MESSAGES = "(De|En)codeProto (C|Unc)ompressElement"

ALLOWED = (
    *(groups.STRUCTURE, groups.CONTROL_FLOW, groups.CHECKS, groups.LISTS),
    *(groups.MATHS, groups.LINEAR_ALGEBRA, groups.ARRAYS, groups.SPARSE_AND_RAGGED),
    *(groups.NEURAL_NETWORKS, groups.ONEDNN, groups.QUANTIZATION, groups.IMAGES_AND_AUDIO),
    *(groups.STRINGS_AND_PARSING, groups.STATELESS_RANDOM, groups.SEEDED_RANDOM),
    *(groups.RESOURCE_MAKERS, groups.RESOURCE_READERS, groups.RESOURCE_WRITERS),
    *(groups.XLA_ARRAYS, _WITH_FUNCTIONS, _MARKS_FOR_COMPILERS, _FOR_ONE_DEVICE, _MESSAGES),
)
_LISTED = groups.pattern_for(*ALLOWED)
_RUNS_FUNCTIONS = groups.pattern_for(groups.CONTROL_FLOW, _WITH_FUNCTIONS)
# These open the file that an attribute names, unless its value is one of these.
_BUILT_IN_DESCRIPTORS = "descriptor_source", re.compile(rb"local://|bytes://.*", re.DOTALL)
_FILE_ATTRS = {
    "PrintV2": ("output_stream", re.compile(rb"std(out|err)|log\(\w+\)")),
    "DecodeProtoV2": _BUILT_IN_DESCRIPTORS,
    "EncodeProto": _BUILT_IN_DESCRIPTORS,
    "FixedUnigramCandidateSampler": ("vocab_file", re.compile(b"")),
}

SEED_CALL = "GetRngSeed"
ALLOWED_OPCODES = opcodes.PURE | {
    *("rng", "rng-get-and-update-state", "after-all", "add-dependency", "domain"),
    *("replica-id", "partition-id"),
}
ALLOWED_CUSTOM_CALLS = ("TopK", "Sharding", SEED_CALL)


@functools.lru_cache(maxsize=4096)
def is_listed(op: str) -> bool:
    """Whether this is a registered op on the list. A node with it may still be refused."""
    return bool(_LISTED.fullmatch(op) and op_def_registry.get(op))


def is_always_allowed(op: str, graph: Graph) -> bool:
    """Whether every node with this op may run, so that `is_allowed` need not be asked."""
    return op not in graph.functions and _needs_no_look(op)


@functools.lru_cache(maxsize=4096)
def _needs_no_look(op: str) -> bool:
    return is_listed(op) and op not in _FILE_ATTRS and not runs_functions(op)


def names_file(op: str, attr: Callable[[str], object]) -> bool:
    """Whether a listed op may open a file, given its attributes."""
    if op not in _FILE_ATTRS:
        return False
    name, harmless = _FILE_ATTRS[op]
    return not (isinstance(value := attr(name), bytes) and harmless.fullmatch(value))


def runs_functions(op: str) -> bool:
    return bool(_RUNS_FUNCTIONS.fullmatch(op))


def is_allowed(node: Node) -> bool:
    """Whether the node itself may run, whatever is in the functions that it calls."""
    functions = node.scope.graph.functions
    if node.op in functions:
        # Which of the two TensorFlow would take is not worth relying on.
        if op_def_registry.get(node.op):
            return False
    elif _needs_no_look(node.op) or not is_listed(node.op):
        return is_listed(node.op)
    elif node.op in _FILE_ATTRS:
        return not names_file(node.op, node.attr)
    # TensorFlow turns a branch or a body into a node whose op is that name, whatever it names.
    return all(
        name in functions and not op_def_registry.get(name)
        for name in attrs.function_names(node.proto)
    )


def forbidden_instruction(module: Module) -> Instruction | None:
    """An instruction that may not run: infeed, outfeed, a transfer or an unknown custom call."""
    for instruction in module.instructions():
        if instruction.opcode == "custom-call":
            if instruction.proto.custom_call_target not in ALLOWED_CUSTOM_CALLS:
                return instruction
        elif instruction.opcode not in ALLOWED_OPCODES:
            return instruction
    return None
