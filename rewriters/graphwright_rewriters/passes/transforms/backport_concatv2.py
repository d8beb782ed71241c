from __future__ import annotations

from tensorflow.core.framework.types_pb2 import DT_INT32

from graphwright_rewriters.graph import Tensor
from graphwright_rewriters.rewriting import Builder, Match, Outcome, PatternPass, Value
from graphwright_rewriters.rewriting.patterns import op


class BackportConcatV2(PatternPass):
    """Turn each `ConcatV2` into a `Concat`, for runtimes from before TensorFlow 1.0.

    Those take no negative axis, so one is counted from the front where the rank is known.
    """

    name = "backport_concatv2"
    pattern = op("ConcatV2", "first", ...)
    counts_as = "concatenations backported"

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        *values, given = match.root.inputs
        axis: Value = given
        number, shape = match.facts.constant(given), match.facts.shape(Tensor(match.root))
        if number is not None and number.shape == () and shape and -len(shape) <= number < 0:
            axis = build.integers(number + len(shape), "axis")
        elif given.dtype != DT_INT32 and number is not None and (abs(number) < 2**31).all():
            axis = build.integers(number, "axis")
        elif given.dtype != DT_INT32:
            axis = build.op("Cast", given, role="axis", DstT=DT_INT32)
        return build.op("Concat", axis, *values)
