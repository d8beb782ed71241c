from dataclasses import dataclass

from graphwright.rewriting import (
    Builder,
    Declined,
    Match,
    Outcome,
    PatternPass,
    constant,
    either,
    op,
    option,
    single_use,
)

# `Mul` matches either way round by itself. `Maximum` does not, so each side may be either.
SIDE = either(single_use(op("Mul", "x", constant("slope"))), "x")


@dataclass(frozen=True)
class UseLeakyRelu(PatternPass):
    """Turn `max(x, slope * x)`, as older models spell it, into one `LeakyRelu`.

    The two agree for a single slope above 0 and up to 1.
    """

    name = "use_leaky_relu"
    pattern = op("Maximum", SIDE, SIDE)
    counts_as = "activations replaced"

    float16: bool = option(False, "Also rewrite float16, which some converters do not take.")

    def rewrite(self, match: Match, build: Builder) -> Outcome:
        slope = match.slope
        if slope is None or match.x not in match.root.inputs:
            return None
        if slope.dtype != "float32" and not (self.float16 and slope.dtype == "float16"):
            return Declined(f"it is in {slope.dtype}")
        if slope.ndim:
            return Declined("its slope is not a single number")
        if not 0 < slope <= 1:
            return Declined("its slope is not between 0 and 1")
        return build.op("LeakyRelu", match.x, alpha=float(slope))
