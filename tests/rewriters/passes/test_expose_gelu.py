import numpy as np
import pytest
import tensorflow as tf

from tests.support.default_settings import deployed_answers
from tests.support.graphs import of_x, ops, rewrite, run
from tests.support.transformer_layers import OPEN, assert_alike_at_any_size, dense

GELUS = {
    "Erfc": tf.nn.gelu,
    "Erf": lambda x: 0.5 * x * (1 + tf.math.erf(x / 2**0.5)),
    "Erf, halved last": lambda x: x * (0.5 * (1 + tf.math.erf(x / 2**0.5))),
}


def exposed(function):
    before = of_x(function, OPEN)
    after = rewrite(before, "serving", outputs=["y"], verify="require").model
    assert_alike_at_any_size(before, after)
    return before, after


def test_onednn_runs_each_spelling_inside_the_product_before_it():
    x = np.random.default_rng(0).normal(size=(2, 3, 8)).astype(np.float32)
    graphs = {n: exposed(lambda x, f=f: dense(f(dense(x, 16)))) for n, f in GELUS.items()}
    answers = deployed_answers({name: (after, x) for name, (_, after) in graphs.items()})
    for name, (before, after) in graphs.items():
        assert ops(after)["Reshape"] == 2
        assert any("Gelu" in kernel for kernel in answers[name]["session", True].kernels), name
        for answer in answers[name].values():
            np.testing.assert_allclose(answer.value, run(before, "y:0", x=x), atol=1e-5)


@pytest.mark.may_not_fire
@pytest.mark.parametrize(
    "activation",
    [
        tf.math.erf,
        lambda x: tf.nn.gelu(x, approximate=True),
        lambda x: tf.nn.gelu(x) + tf.reduce_max(x),
        lambda x: x * tf.math.erf(x * tf.range(16.0)),
    ],
    ids=["no gate", "another gate", "another reader", "a vector"],
)
def test_other_layers_stay_fused(activation):
    assert "MatMul" not in ops(exposed(lambda x: dense(activation(dense(x, 16))))[1])
