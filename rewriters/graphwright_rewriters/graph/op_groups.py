"""TensorFlow's ops by subject, in the groups that the traits and the allowlist each name.

Each word is a pattern for a whole op name, which may also end in a version such as `V2`.
"""

from __future__ import annotations

import re

_OPTIMIZERS = (
    "(Adadelta|Adagrad|AdagradDA|Adam|AdamWithAmsgrad|AdaMax|AddSign|CenteredRMSProp|Ftrl"
    "|GradientDescent|KerasMomentum|Momentum|PowerSign|ProximalAdagrad|ProximalGradientDescent"
    "|RMSProp)"
)

STRUCTURE = """
    Const HostConst GuaranteeConst Placeholder PlaceholderWithDefault _Arg _Retval FakeParam NoOp
    Identity IdentityN RefIdentity Snapshot DeepCopy StopGradient PreventGradient EnsureShape
    DebugGradient(Ref)?Identity _ListToArray _ArrayToList
"""
CONTROL_FLOW = """
    (Ref)?(Switch|Merge|Enter|Exit|NextIteration) _SwitchN RefSelect LoopCond ControlTrigger ToBool
    (Stateless)?(If|While|Case) For (Stateful)?PartitionedCall MapDefun SymbolicGradient
    Optional(FromValue|GetValue|HasValue|None)
"""
MATHS = """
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
    (Unsorted)?Segment(Max|Mean|Min|Prod|Sum) I?R?FFT([23N]D)? NearestNeighbors
    KMC2ChainInitialization KmeansPlusPlusInitialization
"""
LINEAR_ALGEBRA = """
    (Batch|Sparse|Tridiagonal)?MatMul Einsum BandedTriangularSolve Cholesky(Grad)? (SelfAdjoint)?Eig
    Lu Qr Svd LogMatrixDeterminant TridiagonalSolve Diag(Part)?
    Matrix(BandPart|Determinant|Diag|DiagPart|Inverse|Logarithm|SetDiag)
    Matrix(Exponential|Solve|SolveLs|SquareRoot|TriangularSolve)
    Batch(Cholesky|CholeskyGrad|SelfAdjointEig|Svd)
    BatchMatrix(BandPart|Determinant|Diag|DiagPart|Inverse|SetDiag|Solve|SolveLs|TriangularSolve)
"""
ARRAYS = """
    BatchToSpace(ND)? SpaceToBatch(ND)? DepthToSpace SpaceToDepth Bitcast Broadcast(Gradient)?Args
    BroadcastTo Concat ConcatOffset (Conjugate)?Transpose DataFormat(DimMap|VecPermute)
    DynamicPartition (Parallel)?DynamicStitch EditDistance Empty ExpandDims Fill Fingerprint
    Gather(Nd)? Inplace(Add|Sub|Update) InvertPermutation ListDiff (Lower|Upper)Bound
    MirrorPad(Grad)? OneHot (Ones|Zeros)Like Pack Pad ParallelConcat Rank Reshape Reverse
    ReverseSequence Roll ScatterNd ScatterNdNonAliasingAdd ShapeN? Size Slice SplitV? Squeeze
    StridedSlice(Grad)? TensorScatter(Add|Max|Min|Sub|Update) TensorStridedSliceUpdate Tile(Grad)?
    Unique(WithCounts)? Unpack UnravelIndex Where
"""
XLA_ARRAYS = """
    Xla(BroadcastHelper|Conv|Dot|DynamicSlice|DynamicUpdateSlice|Einsum|Gather|KeyValueSort|Pad)
    Xla(ReducePrecision|RngBitGenerator|SelfAdjointEig|Sort|Svd)
"""
"""Outside a compiled function, TensorFlow compiles each of these by itself."""
NEURAL_NETWORKS = """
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
ONEDNN = r"""
    _(Fused)?Quantized\w+ _MklNative\w+ _Mkl(BatchMatMul|ConjugateTranspose|Einsum|LayerNorm)
    _Mkl(MatMul|Softmax|Swish|Transpose)
    _MklFused(BatchMatMul|InstanceNorm|Mish)
"""
QUANTIZATION = """
    Quantize Dequantize Requantize RequantizationRange QuantizeDownAndShrinkRange
    QuantizeAndDequantize(V4Grad)? FakeQuantWithMinMax(Args|Vars|VarsPerChannel)(Gradient)?
    Quantized(Add|AvgPool|BatchNormWithGlobalNormalization|BiasAdd|Concat|Conv2D|InstanceNorm)
    Quantized(MatMul|MaxPool|Mul|Relu|Relu6|Reshape|ResizeBilinear) Uniform(Deq|Req|Q)uantize
    UniformQuantized(Add|ClipByValue|Convolution|ConvolutionHybrid|Dot|DotHybrid)
"""
IMAGES_AND_AUDIO = """
    Adjust(Contrast|Contrastv2|Hue|Saturation) (Combined)?NonMaxSuppression(WithOverlaps)?
    CropAndResize(GradBoxes|GradImage)? Decode(AndCropJpeg|Bmp|Gif|Image|Jpeg|Jxl|Png|Wav|WebP)
    Encode(Jpeg|JpegVariableQuality|Png|Wav) DrawBoundingBoxes ExtractJpegShape HSVToRGB RGBToHSV
    Extract(Glimpse|ImagePatches|VolumePatches) ImageProjectiveTransform ScaleAndTranslate(Grad)?
    Resize(Area|Bicubic|Bilinear|NearestNeighbor)(Grad)? AudioSpectrogram AudioMicrofrontend Mfcc
"""
STRINGS_AND_PARSING = """
    AsString (De|En)codeBase64 ReduceJoin UnsortedSegmentJoin (Static)?Regex(FullMatch|Replace)
    Substr String(Format|Join|Length|Lower|NGrams|Split|Strip|ToNumber|Upper)
    StringToHashBucket(Fast|Strong)? Unicode(Decode|DecodeWithOffsets|Encode|Script|Transcode)
    Sharded(Filename|Filespec) Parse(Single)?(Sequence)?Example (Parse|Serialize)Tensor
    Decode(CSV|Compressed|PaddedRaw|Raw) DecodeJSONExample SdcaFprint _TensorToHashBucketFast
    (Audio|Histogram|Image|Merge|Scalar|Tensor)Summary
"""
SPARSE_AND_RAGGED = """
    Sparse(Add|AddGrad|Concat|Cross|CrossHashed|Reorder|Reshape|Slice|SliceGrad|Softmax|Split|ToDense)
    SparseDenseCwise(Add|Div|Mul) (Sparse|Ragged)FillEmptyRows(Grad)? SparseReduce(Max|Sum)(Sparse)?
    SparseSegment(Mean|SqrtN|Sum)(Grad|WithNumSegments)? SparseSparse(Max|Min)imum SetSize
    SparseTensorDense(Add|MatMul) (DenseToDense|DenseToSparse|SparseToSparse)SetOperation
    (Des|S)erialize(Many)?Sparse (Dense|Ragged|Sparse)CountSparseOutput Ragged(Cross|Gather|Range)
    RaggedTensor(FromVariant|ToSparse|ToTensor|ToVariant|ToVariantGradient)
    CSRSparseMatrix(Components|ToDense|ToSparseTensor) (Dense|SparseTensor)ToCSRSparseMatrix
    SparseMatrix(Add|MatMul|Mul|NNZ|OrderingAMD|Softmax|SoftmaxGrad|Transpose|Zeros)
    SparseMatrixSparse(Cholesky|MatMul) CompositeTensorVariant(From|To)Components
"""
LISTS = """
    EmptyTensor(List|Map) TensorMap(Erase|HasKey|Insert|Lookup|Size|StackKeys)
    TensorList(Concat|ConcatLists|ElementShape|FromTensor|Gather|GetItem|Length|PopBack|PushBack)
    TensorList(PushBackBatch|Reserve|Resize|Scatter|ScatterIntoExistingList|SetItem|Split|Stack)
"""
STATELESS_RANDOM = """
    StatelessRandom(Binomial|Gamma|GetAlg|GetKeyCounter|GetKeyCounterAlg|Normal|Poisson)
    StatelessRandomUniform(Int|FullInt)? Stateless(Parameterized)?TruncatedNormal RandomGammaGrad
    Stateless(Multinomial|SampleDistortedBoundingBox|Shuffle) RandomIndexShuffle StochasticCastToInt
"""
SEEDED_RANDOM = """
    Random(Gamma|Poisson|Shuffle|StandardNormal|Uniform|UniformInt) (Parameterized)?TruncatedNormal
    Multinomial SampleDistortedBoundingBox Fractional(Avg|Max)Pool RandomCrop
    (All|(Fixed|Learned|ThreadUnsafe)Unigram|LogUniform|Uniform)CandidateSampler
"""
CHECKS = "Assert CheckNumerics Print"
RESOURCE_MAKERS = """
    Variable VarHandleOp TemporaryVariable TensorArray Stack Mutex
    (Anonymous)?(HashTable|MutableHashTable|MutableHashTableOfTensors|MutableDenseHashTable)
"""
RESOURCE_READERS = """
    ReadVariableOp _ReadVariablesOp ResourceGather(Nd)? VariableShape VarIsInitializedOp
    IsVariableInitialized DisableCopyOnRead LookupTable(Export|Find|Size)
"""
RESOURCE_WRITERS = f"""
    Assign(Add|Sub)?(VariableOp)? (Resource)?CountUpTo (Resource)?StridedSliceAssign
    (Resource)?Scatter(Nd)?(Add|Div|Max|Min|Mul|Sub|Update) (Resource)?(Sparse)?Apply{_OPTIMIZERS}
    DestroyResourceOp DestroyTemporaryVariable InitializeTable LookupTable(Import|Insert|Remove)
    Rng(ReadAnd)?Skip Stateful(RandomBinomial|StandardNormal|TruncatedNormal|Uniform(Int|FullInt)?)
    TensorArray(Close|Concat|Gather|Grad|GradWithShape|Pack|Read|Scatter|Size|Split|Unpack|Write)
    Stack(Close|Pop|Push) MutexLock ConsumeMutexLock
"""


def pattern_for(*groups: str) -> re.Pattern[str]:
    """Matches the name of any op in these groups."""
    return re.compile(f"({'|'.join(' '.join(groups).split())})(V[1-5])?")
