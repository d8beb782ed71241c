"""Every op that TensorFlow registers is either on the allowlist, or refused here for a reason."""

import functools
import re
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla import xla_data_pb2
from tensorflow.python.ops.linalg.sparse import sparse_csr_matrix_ops as csr

import graphwright
from graphwright_rewriters.graph.op_groups import pattern_for
from graphwright_rewriters.isolation.allowlist import ALLOWED, is_listed
from tests.support.graphs import DIFFERENT, EQUIVALENT, of_x

REFUSED = {
    "It opens or lists files": r"""
        (Read|Write)File MatchingFiles ImmutableConst Save(Slices)? Restore(Slice)?
        InitializeTableFromTextFile GenerateVocabRemapping LoadAndRemapMatrix Skipgram RecordInput
        (FixedLengthRecord|Identity|LMDB|TFRecord|TextLine|WholeFile)Reader Reader\w+ ImportEvent
        \w*Summary(Db|File)?Writer Write\w*Summary FileSystemSetConfiguration DistributedSave
        CalibrationStatisticsSaver CustomAggregator DumpTensor MergeV2Checkpoints
    """,
    "It talks to a debugger, or to another process or device": r"""
        Copy(Host)? Debug(Identity|NanCount|NumericSummary) _?(Host)?(Recv|Send) RemoteCall Rpc\w+
        DeleteRpcFutureResource Collective\w+ _?Nccl\w+ AllToAll CrossReplicaSum WorkerHeartbeat
        DTensor\w+ CopyToMesh(Grad)? Relayout(Like)? _CopyFrom(GpuToHost|HostToGpu) XlaSpmd\w+
        Xla(AllReduce|Recv|ReduceScatter|ReplicaId|Send)
    """,
    "It runs code that the graph does not show": r"""
        (Eager)?PyFunc(Stateless)? XlaCallModule XlaCustomCall MlirPassthroughOp
    """,
    "It ends the process, or tells the time or the state of the host": """
        Abort Timestamp NonDeterministicInts CheckPinned SyncDevice
    """,
    "It is part of an input pipeline, whose results are fed instead": r"""
        \w*Dataset\w* \w*Iterator\w* \w*(MemoryCache|SeedGenerator) \w*StatsAggregator\w*
        (Experimental)?ThreadPoolHandle DummyIterationCounter GetElementAtIndex GetOptions WindowOp
        ComputeBatchSize
    """,
    "It waits for other runs, or leaves tensors for them": r"""
        \w*Queue\w* Barrier\w* \w*Accumulator\w* (Ordered)?Map(Clear|IncompleteSize|Peek|Size|Stage)
        (Ordered)?MapUnstage(NoKey)? Stage(Clear|Peek|Size)? Unstage Batch Unbatch(Grad)?
        (Add|AddMany)SparseToTensorsMap TakeManySparseFromTensorsMap (Get|Delete)Session\w+
    """,
    "It trains in an order that differs from run to run": "NegTrain Sdca(Optimizer|ShrinkL1)",
    "It needs a TPU": r"""
        \w*(TPU|Tpu|SparseCore|Infeed|Outfeed|Dedup|Prelinearize|PhysicalReplica)\w* XlaSparse\w+
        \w*Xla(Concat|Split)ND _?Xla(HostCompute|RecvAtHost|RecvFromHost|SendFromHost|SendToHost)
        _XlaHostComputeMlir ConvertToCooTensor GlobalIterId StoreMinibatchStatisticsInFdo
        UpdateTaskIdAndGlobalCoreArray KthOrderStatistic MakeUnique TopK(With)?Unique
    """,
    "TensorFlow makes it while it loads a graph, and it trusts its inputs": r"""
        _Mkl(Avg|Max)Pool\w* _Mkl(Concat|Conv|Depthwise|Dequantize|Elu|LeakyRelu|PadWith)\w*
        _Mkl(Quantize|Relu|Tanh)\w* _MklFused(BatchNorm|Conv2D|Depthwise|MatMul)\w* __MklDummy\w+
        _ScopedAllocator\w* _Device(Arg|Retval) _VarHandlesOp XlaLaunch XlaClusterOutput
        _Xla(AotOnlyVarHandleOp|Compile|CompileMlirPlaceholderProgramKey|Run)
    """,
    "It has no kernel": r"\w*BoostedTrees\w+ Risc\w+ BatchI?FFT([23]D)? QuantizedReluX",
    "It is for TensorFlow's own tests": r"""
        [AB] Attr\w* \w+Attrs? Binary Unary None Old Fact Foo[123] Simple \w+Struct CopyOp
        \w*Polymorphic\w* N(In|Ints)\w+ OutT \w*TypeList\w* Restrict Two\w+ Ref(In|Out)\w*
        (Five)?(Float|Int|Int64|List|Reserved)(In|Out)put\w* (Namespace>)?TestStringOutput
        ConstructionFails KernelLabel(Required)? DevicePlacementOp DtypeWithDefaultOp Sleep\w*Op
        GraphDefVersion RequiresOlderGraphVersion IsTensorFloat32Enabled StubResourceHandleOp
        GetDeadline
        Resource(Create|Initialized|Using)Op IsResourceHandleRefCounting MakeWeakResourceHandle
    """,
}


LIST_OPS = """
from tensorflow.core.framework.op_def_pb2 import OpList
from tensorflow.python.client.pywrap_tf_session import TF_GetAllOpList, TF_GetBuffer
print(*(op.name for op in OpList.FromString(TF_GetBuffer(TF_GetAllOpList())).op))
"""


@functools.cache
def registered_ops():
    """In a new process, since other tests register more, as TFLite's converter does."""
    return subprocess.check_output([sys.executable, "-c", LIST_OPS], text=True).split()


def test_every_registered_op_has_been_decided_on():
    refused, names = pattern_for(*REFUSED.values()), registered_ops()
    assert len(names) > 1500
    assert [name for name in names if not (is_listed(name) or refused.fullmatch(name))] == []
    assert [name for name in names if is_listed(name) and refused.fullmatch(name)] == []


def test_the_allowlist_has_no_dead_entry():
    names, words = registered_ops(), " ".join(ALLOWED).split()
    assert [w for w in words if not any(map(re.compile(f"{w}(V[1-5])?").fullmatch, names))] == []


def xla_dot(x):
    numbers = xla_data_pb2.DotDimensionNumbers(
        lhs_contracting_dimensions=[1], rhs_contracting_dimensions=[1]
    )
    return xla.dot_general(x, x, numbers)


def xla_sum(x):
    add = tf.function(lambda a, b: a + b, [tf.TensorSpec([])] * 2, autograph=False)
    return xla.reduce(x, 0.0, [1], add.get_concrete_function())


def through_a_message(x):
    fields = {"message_type": "tensorflow.FloatList", "field_names": ["value"]}
    encoded = tf.io.encode_proto(tf.fill([3, 1], 4), [x], **fields)
    return tf.io.decode_proto(encoded, output_types=[tf.float32], **fields)[1][0]


def sparse_product(x):
    matrix = csr.dense_to_csr_sparse_matrix(x, tf.where(tf.ones_like(x, tf.bool)))
    return csr.sparse_matrix_mat_mul(matrix, x, transpose_b=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: xla.dynamic_update_slice(x, xla.dynamic_slice(x, [1, 0], [1, 4]), [2, 0]),
        lambda x: xla.sort(xla.pad(x, 0.0, [0, 1], [0, 1], [0, 0])),
        xla_dot,
        xla_sum,
        through_a_message,
        sparse_product,
        lambda x: tf.raw_ops.NearestNeighbors(points=x, centers=np.eye(4, dtype="f"), k=2)[1],
        tf.nondifferentiable_batch_function(1, 8, 0)(lambda x: tf.tanh(x)),
    ],
    ids=["slices", "sort", "dot", "reduce", "message", "sparse", "neighbours", "batched"],
)
def test_ops_that_only_compute_are_run(function):
    original = of_x(function, (3, 4))
    assert graphwright.verify(original, original).verdict == EQUIVALENT
    other = of_x(lambda x: function(x + 1), (3, 4))
    assert graphwright.verify(original, other).verdict == DIFFERENT
