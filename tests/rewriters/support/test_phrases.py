import pytest

from graphwright_rewriters.support.phrases import tallied


@pytest.mark.parametrize(
    ("label", "one"),
    [
        ("products fused", "product fused"),
        ("copies avoided", "copy avoided"),
        ("switches resolved", "switch resolved"),
        ("biases added", "bias added"),
        ("bias adds fused", "bias add fused"),
        ("GELUs exposed", "GELU exposed"),
        ("CheckNumerics nodes stripped", "CheckNumerics node stripped"),
        ("constants freed of control edges", "constant freed of control edges"),
        ("scales and shifts folded into weights", "scale and shift folded into weights"),
        ("removed superfluous casts", "removed superfluous cast"),
        ("loss scaled", "loss scaled"),
    ],
)
def test_a_label_agrees_with_its_count(label, one):
    assert (tallied(1, label), tallied(1200, label)) == (f"1 {one}", f"1,200 {label}")
