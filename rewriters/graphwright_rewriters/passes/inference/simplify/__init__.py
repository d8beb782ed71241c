from __future__ import annotations

from graphwright_rewriters.passes.inference.simplify import (
    casts,
    pads,
    reshapes,
    scalars,
    slices,
    transposes,
)
from graphwright_rewriters.rewriting import Rule, RuleSet


class Simplify(RuleSet):
    """Shorten reshapes, transposes, casts, pads, tiles and slices, without changing any value.

    - One that does nothing becomes an `Identity`, for `remove_identities` to take away.
    - A chain of reshapes, of transposes or of zero pads becomes one op. Two reshapes stay if the
      second may be asked for both 0 and -1, since an empty tensor would get another shape.
    - A cast to a wider dtype and back goes. One through a narrower dtype stays.
    - A computed shape in which only one size is unknown becomes a constant with -1.
    - A zero `Pad` before a convolution goes, where it adds just what `SAME` padding does.
    - A slice that only adds axes becomes `ExpandDims`, and an `XlaDynamicSlice` becomes a `Slice`.
      TFLite's converter takes those at any size.
    - An assertion of a true constant goes, as does a product with `ones_like` of the same tensor.
      A range of one value becomes that value.
    """

    name = "simplify"
    needs_guards = True

    def rules(self) -> list[Rule]:
        kinds = reshapes, transposes, casts, pads, slices, scalars
        return [rule for kind in kinds for rule in kind.RULES]
