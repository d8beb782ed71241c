"""The ops that may run: those that touch nothing but tensors and their session's own resources.

`is_stateful` is no guide, since `ReadFile`, `Abort` and `PyFuncStateless` are all stateless.
Each word below is a pattern for a whole op name, which may also end in a version such as `V2`.
"""

from __future__ import annotations

import functools
import re

from tensorflow.python.framework import op_def_registry

from graphwright_rewriters.graph import Graph, Node, attrs

_OPTIMIZERS = (
    "(Adadelta|Adagrad|AdagradDA|Adam|AdamWithAmsgrad|AdaMax|AddSign|CenteredRMSProp|Ftrl"
    "|GradientDescent|KerasMomentum|Momentum|PowerSign|ProximalAdagrad|ProximalGradientDescent"
    "|RMSProp)"
)

_STRUCTURE = """
    Const HostConst GuaranteeConst Placeholder PlaceholderWithDefault _Arg _Retval FakeParam NoOp
    Identity IdentityN RefIdentity Snapshot DeepCopy StopGradient PreventGradient EnsureShape
    DebugGradient(Ref)?Identity _ListToArray _ArrayToList
"""
_CONTROL_FLOW = """
    (Ref)?(Switch|Merge|Enter|Exit|NextIteration) _SwitchN RefSelect LoopCond ControlTrigger ToBool
    (Stateless)?(If|While|Case) For (Stateful)?PartitionedCall MapDefun SymbolicGradient
    Optional(FromValue|GetValue|HasValue|None)
"""
_MATHS = """
    Abs Acosh? Add AddN AccumulateN All Angle Any ApproximateEqual Arg(Max|Min) Asinh? Atanh? Atan2
    Bessel[IJKY][01]e? Betainc (Dense|Ragged|Sparse)?Bincount Bitwise(And|Or|Xor) Bucketize Cast
    Ceil ClipByValue Complex ComplexAbs Conj Cosh? Cross Cumprod Cumsum CumulativeLogsumexp Dawsn
    Digamma Div DivNoNan Equal Erfc? Erfinv EuclideanNorm Exp Expint Expm1 Floor FloorDiv FloorMod
    Fresnel(Cos|Sin) Greater(Equal)? HistogramFixedWidth Igammac? IgammaGradA Imag Inv(Grad)? Invert
    Is(Finite|Inf|Nan) IsotonicRegression (Left|Right)Shift Less(Equal)? Lgamma LinSpace Log Log1p
    Logical(And|Not|Or) Max Maximum Mean Min Minimum Mod Mul MulNoNan Ndtri Neg NextAfter NotEqual
    Polygamma PopulationCount Pow Prod Range Real RealDiv Reciprocal(Grad)? Rint Round Rsqrt(Grad)?
    Select Sigmoid(Grad)? Sign Sinh? SobolSample Spence Sqrt(Grad)? Square SquaredDifference Sub Sum
    Tan Tanh(Grad)? Truncate(Div|Mod) Xdivy Xlog1py Xlogy Zeta _UnaryOpsComposition
    (Unsorted)?Segment(Max|Mean|Min|Prod|Sum) I?R?FFT([23N]D)?
"""
_LINEAR_ALGEBRA = """
    (Batch|Sparse|Tridiagonal)?MatMul Einsum BandedTriangularSolve Cholesky(Grad)? (SelfAdjoint)?Eig
    Lu Qr Svd LogMatrixDeterminant TridiagonalSolve Diag(Part)?
    Matrix(BandPart|Determinant|Diag|DiagPart|Inverse|Logarithm|SetDiag)
    Matrix(Solve|SolveLs|SquareRoot|TriangularSolve)
"""
_ARRAYS = """
    BatchToSpace(ND)? SpaceToBatch(ND)? DepthToSpace SpaceToDepth Bitcast Broadcast(Gradient)?Args
    BroadcastTo Concat ConcatOffset (Conjugate)?Transpose DataFormat(DimMap|VecPermute)
    DynamicPartition (Parallel)?DynamicStitch EditDistance Empty ExpandDims Fill Fingerprint
    Gather(Nd)? Inplace(Add|Sub|Update) InvertPermutation ListDiff (Lower|Upper)Bound
    MirrorPad(Grad)? OneHot (Ones|Zeros)Like Pack Pad ParallelConcat Rank Reshape Reverse
    ReverseSequence Roll ScatterNd ScatterNdNonAliasingAdd ShapeN? Size Slice SplitV? Squeeze
    StridedSlice(Grad)? TensorScatter(Add|Max|Min|Sub|Update) TensorStridedSliceUpdate Tile(Grad)?
    Unique(WithCounts)? Unpack UnravelIndex Where
"""
_NEURAL_NETWORKS = """
    (Avg|Max)Pool(3D)?(Grad)?(Grad)? MaxPool(Grad)?(Grad)?WithArgmax Fractional(Avg|Max)PoolGrad
    BiasAdd(Grad)?
    Conv (Conv[23]D|DepthwiseConv2dNative|Dilation2D)(Backprop(Filter|Input))?
    Fused(ResizeAnd)?PadConv2D FusedBatchNorm(Grad)? BatchNormWithGlobalNormalization(Grad)?
    LRN(Grad)? L2Loss (Log)?Softmax (Elu|LeakyRelu|Relu|Relu6|Selu|Softplus|Softsign)(Grad)?
    (Sparse)?SoftmaxCrossEntropyWithLogits (Approx|In)?TopK NthElement
    (BlockLSTM|LSTMBlockCell|GRUBlockCell)(Grad)? ComputeAccidentalHits
    CTC(BeamSearchDecoder|GreedyDecoder|Loss)
    _Fused(BatchNormEx|Conv2D|Conv3D|DepthwiseConv2dNative|MatMul)
"""
_QUANTIZATION = """
    Quantize Dequantize Requantize RequantizationRange QuantizeDownAndShrinkRange
    QuantizeAndDequantize(V4Grad)? FakeQuantWithMinMax(Args|Vars|VarsPerChannel)(Gradient)?
    Quantized(Add|AvgPool|BatchNormWithGlobalNormalization|BiasAdd|Concat|Conv2D|InstanceNorm)
    Quantized(MatMul|MaxPool|Mul|Relu|Relu6|Reshape|ResizeBilinear) Uniform(Deq|Req|Q)uantize
    UniformQuantized(Add|ClipByValue|Convolution|ConvolutionHybrid|Dot|DotHybrid)
"""
_IMAGES_AND_AUDIO = """
    Adjust(Contrast|Contrastv2|Hue|Saturation) (Combined)?NonMaxSuppression(WithOverlaps)?
    CropAndResize(GradBoxes|GradImage)? Decode(AndCropJpeg|Bmp|Gif|Image|Jpeg|Png|Wav|WebP)
    Encode(Jpeg|JpegVariableQuality|Png|Wav) DrawBoundingBoxes ExtractJpegShape HSVToRGB RGBToHSV
    Extract(Glimpse|ImagePatches|VolumePatches) ImageProjectiveTransform ScaleAndTranslate(Grad)?
    Resize(Area|Bicubic|Bilinear|NearestNeighbor)(Grad)? AudioSpectrogram AudioMicrofrontend Mfcc
"""
_STRINGS_AND_PARSING = """
    AsString (De|En)codeBase64 ReduceJoin UnsortedSegmentJoin (Static)?Regex(FullMatch|Replace)
    Substr String(Format|Join|Length|Lower|NGrams|Split|Strip|ToNumber|Upper)
    StringToHashBucket(Fast|Strong)? Unicode(Decode|DecodeWithOffsets|Encode|Script|Transcode)
    Sharded(Filename|Filespec) Parse(Single)?(Sequence)?Example (Parse|Serialize)Tensor
    Decode(CSV|Compressed|PaddedRaw|Raw) DecodeJSONExample
    (Audio|Histogram|Image|Merge|Scalar|Tensor)Summary
"""
_SPARSE_AND_RAGGED = """
    Sparse(Add|AddGrad|Concat|Cross|CrossHashed|Reorder|Reshape|Slice|SliceGrad|Softmax|Split|ToDense)
    SparseDenseCwise(Add|Div|Mul) (Sparse|Ragged)FillEmptyRows(Grad)? SparseReduce(Max|Sum)(Sparse)?
    SparseSegment(Mean|SqrtN|Sum)(Grad|WithNumSegments)? SparseSparse(Max|Min)imum SetSize
    SparseTensorDense(Add|MatMul) (DenseToDense|DenseToSparse|SparseToSparse)SetOperation
    (Des|S)erialize(Many)?Sparse (Dense|Ragged|Sparse)CountSparseOutput Ragged(Cross|Gather|Range)
    RaggedTensor(FromVariant|ToSparse|ToTensor|ToVariant|ToVariantGradient)
"""
_LISTS = """
    EmptyTensor(List|Map) TensorMap(Erase|HasKey|Insert|Lookup|Size|StackKeys)
    TensorList(Concat|ConcatLists|ElementShape|FromTensor|Gather|GetItem|Length|PopBack|PushBack)
    TensorList(PushBackBatch|Reserve|Resize|Scatter|ScatterIntoExistingList|SetItem|Split|Stack)
"""
_STATELESS_RANDOM = """
    StatelessRandom(Binomial|Gamma|GetAlg|GetKeyCounter|GetKeyCounterAlg|Normal|Poisson)
    StatelessRandomUniform(Int|FullInt)? Stateless(Parameterized)?TruncatedNormal RandomGammaGrad
    Stateless(Multinomial|SampleDistortedBoundingBox|Shuffle) RandomIndexShuffle
"""
_SEEDED_RANDOM = """
    Random(Gamma|Poisson|Shuffle|StandardNormal|Uniform|UniformInt) (Parameterized)?TruncatedNormal
    Multinomial SampleDistortedBoundingBox (All|LearnedUnigram|LogUniform|Uniform)CandidateSampler
    Fractional(Avg|Max)Pool
"""
_CHECKS = "Assert CheckNumerics Print"
_RESOURCE_MAKERS = """
    Variable VarHandleOp TemporaryVariable TensorArray Stack Mutex
    (Anonymous)?(HashTable|MutableHashTable|MutableHashTableOfTensors|MutableDenseHashTable)
"""
_RESOURCE_READERS = """
    ReadVariableOp _ReadVariablesOp ResourceGather(Nd)? VariableShape VarIsInitializedOp
    IsVariableInitialized DisableCopyOnRead LookupTable(Export|Find|Size)
"""
_RESOURCE_WRITERS = f"""
    Assign(Add|Sub)?(VariableOp)? (Resource)?CountUpTo (Resource)?StridedSliceAssign
    (Resource)?Scatter(Nd)?(Add|Div|Max|Min|Mul|Sub|Update) (Resource)?(Sparse)?Apply{_OPTIMIZERS}
    DestroyResourceOp DestroyTemporaryVariable InitializeTable LookupTable(Import|Insert|Remove)
    Rng(ReadAnd)?Skip Stateful(RandomBinomial|StandardNormal|TruncatedNormal|Uniform(Int|FullInt)?)
    TensorArray(Close|Concat|Gather|Grad|GradWithShape|Pack|Read|Scatter|Size|Split|Unpack|Write)
    Stack(Close|Pop|Push) MutexLock ConsumeMutexLock
"""

FAMILIES = {
    "pure": " ".join(
        (
            *(_STRUCTURE, _MATHS, _LINEAR_ALGEBRA, _ARRAYS, _NEURAL_NETWORKS, _QUANTIZATION),
            *(_IMAGES_AND_AUDIO, _STRINGS_AND_PARSING, _SPARSE_AND_RAGGED, _LISTS),
            _STATELESS_RANDOM,
        )
    ),
    "control flow": _CONTROL_FLOW,
    "random": _SEEDED_RANDOM,
    "check": _CHECKS,
    "maker": _RESOURCE_MAKERS,
    "reader": _RESOURCE_READERS,
    "writer": _RESOURCE_WRITERS,
}
_PATTERNS = {
    family: re.compile(f"({'|'.join(words.split())})(V[1-5])?")
    for family, words in FAMILIES.items()
}


@functools.lru_cache(maxsize=4096)
def family_of(op: str) -> str | None:
    """The key in `FAMILIES` of a registered op that is on the list."""
    family = next((name for name, pattern in _PATTERNS.items() if pattern.fullmatch(op)), None)
    return family if family and op_def_registry.get(op) else None


def is_always_allowed(op: str, graph: Graph) -> bool:
    """Whether every node with this op may run, so that `is_allowed` need not be asked."""
    return op not in graph.functions and family_of(op) == "pure"


def is_allowed(node: Node) -> bool:
    """Whether the node itself may run, whatever is in the functions that it calls."""
    functions = node.scope.graph.functions
    if node.op in functions:
        # Which of the two TensorFlow would take is not worth relying on.
        if op_def_registry.get(node.op):
            return False
    elif (family := family_of(node.op)) != "control flow":
        if node.op == "PrintV2":
            stream = attrs.lookup(node.proto, node.op_def, "output_stream")
            return stream is not None and stream.s.startswith((b"stdout", b"stderr", b"log("))
        return family is not None
    # TensorFlow turns a branch or a body into a node whose op is that name, whatever it names.
    return all(
        name in functions and not op_def_registry.get(name)
        for name in attrs.function_names(node.proto)
    )
