"""The table of what rewrites and analyses may assume about each op.

An op that is in no row has every effect. Whether one may run is for the allowlist alone to say.
"""

from __future__ import annotations

import enum
import functools

from tensorflow.python.framework import op_def_registry

from graphwright_rewriters.graph import op_groups as groups


class Effect(enum.StrEnum):
    PURE = "pure"
    CONTROL_FLOW = "control flow"
    """It has the effects of the functions that it runs, if any."""
    RANDOM = "random"
    CHECK = "check"
    MAKER = "maker"
    """It gives the handle of a resource."""
    READER = "reader"
    """It reads each resource whose handle it takes."""
    WRITER = "writer"
    """It writes each resource that it takes by handle or by reference."""


_EFFECTS = {
    Effect.PURE: groups.pattern_for(
        *(groups.STRUCTURE, groups.MATHS, groups.LINEAR_ALGEBRA, groups.ARRAYS, groups.LISTS),
        *(groups.NEURAL_NETWORKS, groups.QUANTIZATION, groups.IMAGES_AND_AUDIO),
        *(groups.STRINGS_AND_PARSING, groups.SPARSE_AND_RAGGED, groups.STATELESS_RANDOM),
        *(groups.XLA_ARRAYS, groups.ONEDNN),
    ),
    Effect.CONTROL_FLOW: groups.pattern_for(groups.CONTROL_FLOW),
    Effect.RANDOM: groups.pattern_for(groups.SEEDED_RANDOM),
    Effect.CHECK: groups.pattern_for(groups.CHECKS),
    Effect.MAKER: groups.pattern_for(groups.RESOURCE_MAKERS),
    Effect.READER: groups.pattern_for(groups.RESOURCE_READERS),
    Effect.WRITER: groups.pattern_for(groups.RESOURCE_WRITERS),
}


@functools.lru_cache(maxsize=4096)
def effect_of(op: str) -> Effect | None:
    """None for an op that may do anything."""
    effect = next((kind for kind, pattern in _EFFECTS.items() if pattern.fullmatch(op)), None)
    return effect if effect and op_def_registry.get(op) else None


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Sources and state

PLACEHOLDER_OPS = _ops("Placeholder PlaceholderV2 PlaceholderWithDefault")
VARIABLE_OPS = _ops("Variable VariableV2 VarHandleOp")
REFERENCE_VARIABLE_OPS = _ops("Variable VariableV2 TemporaryVariable")
IN_PLACE_OPS = _ops("InplaceUpdate InplaceAdd InplaceSub")
"""They touch no resource, but write to the buffer of their first input."""
SAVE_OPS = _ops("Save SaveSlices SaveV2 MergeV2Checkpoints")
RESTORE_OPS = _ops("Restore RestoreSlice RestoreV2")
TABLE_INITIALIZER_OPS = _ops("""
    InitializeTable InitializeTableV2 InitializeTableFromTextFile InitializeTableFromTextFileV2
    InitializeTableFromDataset LookupTableImport LookupTableImportV2
""")
REPLICATION_OPS = _ops("""
    TPUReplicateMetadata TPUReplicatedInput TPUReplicatedOutput TPUCompilationResult
    CrossReplicaSum XlaSharding
""")
"""They only mark or move values, but bound a region that a compiler takes whole."""

# Control flow

SWITCH_OPS = _ops("Switch RefSwitch _SwitchN")
MERGE_OPS = _ops("Merge RefMerge _XlaMerge")
ENTER_OPS = _ops("Enter RefEnter")
EXIT_OPS = _ops("Exit RefExit")
NEXT_ITERATION_OPS = _ops("NextIteration RefNextIteration")
FLOW_OPS = SWITCH_OPS | MERGE_OPS | ENTER_OPS | EXIT_OPS | NEXT_ITERATION_OPS
JOINING_OPS = MERGE_OPS | {"ControlTrigger"}
"""They run even when a node that they wait for does not."""
CALL_OPS = _ops("PartitionedCall StatefulPartitionedCall")
IF_OPS = _ops("If StatelessIf")
CASE_OPS = _ops("Case StatelessCase")
WHILE_OPS = _ops("While StatelessWhile")
FUNCTIONAL_OPS = CALL_OPS | IF_OPS | CASE_OPS | WHILE_OPS

# Arithmetic

UNARY_OPS = _ops("""
    Identity StopGradient Cast Neg Abs Square Sqrt Rsqrt Reciprocal Exp Log Log1p Sin Cos Erf Erfc
    Tanh Sigmoid Floor Sign Relu Relu6 LeakyRelu Elu Selu Softplus Softsign
""")
"""Each element of the result depends on the same element of the one input alone."""
BINARY_OPS = _ops("Add AddV2 Sub Mul RealDiv Maximum Minimum SquaredDifference FloorDiv FloorMod")
"""The same, for two inputs that broadcast."""
COMPARISON_OPS = _ops("Less LessEqual Greater GreaterEqual Equal NotEqual LogicalAnd LogicalOr")
COMMUTATIVE_OPS = _ops("Add AddV2 Mul SquaredDifference Equal NotEqual LogicalAnd LogicalOr")
"""Not `Maximum` or `Minimum`, whose order decides between 0.0 and -0.0."""
ADD_OPS = _ops("Add AddV2")
SUM_OPS = ADD_OPS | {"Sub"}
SCALE_OPS = _ops("Mul RealDiv")
REDUCTION_OPS = _ops("Sum Mean Max Min Prod All Any")
BATCH_NORM_OPS = _ops("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
BATCH_PRODUCT_OPS = _ops("BatchMatMul BatchMatMulV2")
PRODUCT_OPS = BATCH_PRODUCT_OPS | {"MatMul"}
"""Matrix products of one dtype."""

# Shapes and moves

MEASURING_OPS = _ops("Shape ShapeN Size Rank")
"""They look at their input's shape alone."""
RESHAPE_OPS = _ops("Reshape Squeeze ExpandDims")
PAD_OPS = _ops("Pad PadV2 MirrorPad")
SELECTING_OPS = _ops("StridedSlice Slice Gather GatherV2 Unpack")
"""Their results are elements of their first input."""
SHAPE_ARITHMETIC_OPS = (
    MEASURING_OPS | SELECTING_OPS | _ops("Const Identity Pack ConcatV2 Cast Prod Mul")
)
"""What graphs compute sizes with."""

# Aliasing

IDENTITY_OPS = _ops("Identity IdentityN StopGradient PreventGradient")
"""Each output is the input of the same number, in the same buffer."""
COPY_OPS = _ops("Snapshot DeepCopy")
HANDLE_CARRYING_OPS = FLOW_OPS | _ops("Identity RefIdentity StopGradient")
"""They hand a resource or a reference on, whatever it refers to."""
ALIASING_OPS = (
    IDENTITY_OPS
    | RESHAPE_OPS
    | FLOW_OPS
    | _ops("DebugGradientIdentity PlaceholderWithDefault GuaranteeConst EnsureShape Bitcast")
)
"""The result always shares the buffer of the data."""
SOMETIMES_ALIASING_OPS = (
    REDUCTION_OPS
    | PAD_OPS
    | _ops("""
        Slice StridedSlice Split SplitV Unpack Transpose ConjugateTranspose Tile BroadcastTo Cast
        Reverse ReverseV2 SpaceToBatchND BatchToSpaceND CheckNumerics CheckNumericsV2 Print
        RandomShuffle
    """)
)
"""Their kernels hand the data on, or an aligned part of it, where they have nothing to do."""
SOLE_OPERAND_ALIASING_OPS = _ops("Pack AddN ConcatV2 Einsum")
"""So do these, where they have one operand."""
