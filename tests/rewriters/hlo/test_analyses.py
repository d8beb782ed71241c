import jax
import pytest
from jaxlib import _hlo, _jax

from graphwright_rewriters.analysis.hlo_cost import CostAnalysis
from graphwright_rewriters.hlo import Module
from tests.support.hlo_programs import CASES, module_proto


def assert_costs_agree(proto):
    module = Module(proto)
    costs = CostAnalysis(module)
    ours = [sum(column) for column in zip(*filter(None, map(costs.of, module.entry)), strict=True)]
    parsed = _hlo.HloModule.from_serialized_hlo_module_proto(proto.SerializeToString())
    theirs = _jax.hlo_module_cost_analysis(jax.devices("cpu")[0].client, parsed)
    # XLA adds in float32, and counts a custom call as -1.
    expected = [theirs.get(key, 0) for key in ("flops", "transcendentals", "bytes accessed")]
    assert ours == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_costs_agree_with_xlas_own(case):
    assert_costs_agree(module_proto(*case))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, k: jax.lax.conv_transpose(x, k, (2, 3), "SAME"),
        lambda x, k: jax.lax.conv_general_dilated(
            x,
            k[:, :, :2].T,
            (2, 1),
            [(3, 0), (1, 4)],
            None,
            (2, 1),
            feature_group_count=2,
            dimension_numbers=("NHWC", "OIHW", "NHWC"),
        ),
        lambda x, k: jax.grad(
            lambda v: jax.lax.reduce_window(
                v, -jax.numpy.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID"
            ).sum()
        )(x),
        lambda x, k: jax.numpy.fft.rfft(x, axis=1),
        lambda x, k: jax.numpy.argmax(x, 1),
    ],
)
def test_costs_of_less_common_ops_agree(function):
    lowered = jax.jit(function).lower(jax.numpy.ones((2, 16, 11, 4)), jax.numpy.ones((3, 3, 4, 6)))
    serialized = lowered.compiler_ir("hlo").as_serialized_hlo_module_proto()
    assert_costs_agree(type(module_proto(*CASES[0])).FromString(serialized))
