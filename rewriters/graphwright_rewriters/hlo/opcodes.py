"""Classes of HLO opcodes."""

TRANSCENDENTAL = frozenset(
    {"acos", "acosh", "asin", "asinh", "atan2", "atanh", "cbrt", "cosine", "cosh", "erf"}
    | {"exponential", "exponential-minus-one", "log", "log-plus-one", "logistic", "power"}
    | {"rsqrt", "sine", "sinh", "sqrt", "tan", "tanh"}
)
ARITHMETIC = frozenset(
    {"abs", "add", "and", "bitcast-convert", "ceil", "clamp", "compare", "complex", "convert"}
    | {"count-leading-zeros", "divide", "floor", "imag", "is-finite", "maximum", "minimum"}
    | {"multiply", "negate", "not", "or", "popcnt", "real", "reduce-precision", "remainder"}
    | {"round-nearest-afz", "round-nearest-even", "select", "shift-left", "shift-right-arithmetic"}
    | {"shift-right-logical", "sign", "stochastic-convert", "subtract", "xor"}
)
ELEMENTWISE = TRANSCENDENTAL | ARITHMETIC | {"copy"}
MOVING_DATA = frozenset(
    {"broadcast", "concatenate", "dynamic-slice", "gather", "iota", "pad", "reshape", "reverse"}
    | {"slice", "transpose"}
)
CONTROL_FLOW = frozenset({"call", "conditional", "while"})
PURE = (
    ELEMENTWISE
    | MOVING_DATA
    | CONTROL_FLOW
    | {"batch-norm-grad", "batch-norm-inference", "batch-norm-training", "bitcast", "cholesky"}
    | {"constant", "convolution", "dot", "dynamic-reshape", "dynamic-update-slice", "fft", "fusion"}
    | {"get-dimension-size", "get-tuple-element", "map", "opt-barrier", "parameter", "ragged-dot"}
    | {"reduce", "reduce-window", "rng-bit-generator", "scatter", "select-and-scatter", "sort"}
    | {"set-dimension-size", "topk", "triangular-solve", "tuple"}
)
"""Opcodes that only compute a value, provided that the computations they call do the same."""
