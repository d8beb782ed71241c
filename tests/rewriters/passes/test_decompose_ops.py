import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from tests.support.control_flow import PLACES
from tests.support.default_settings import deployed_answers
from tests.support.graphs import assert_same_answers, declined, of_x, ops, rewrite, run
from tests.support.lite import converted, under_litert
from tests.support.saved_models import in_python, matrix, save
from tests.support.transformer_layers import OPEN, assert_alike_at_any_size, dense

FUNCTIONS = {"Erfc": tf.math.erfc, "Expm1": tf.math.expm1, "Log1p": tf.math.log1p}
SIZES = [*np.geomspace(1e-30, 1e30, 121), *np.linspace(0, 9, 181), 0.999999, 88, np.inf, np.nan]
X = np.float32([SIZES, np.negative(SIZES)]).reshape(-1, 1)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("dtype", "rtol"), [(tf.float32, 1e-5), (tf.float16, 2e-3)])
def test_each_value_keeps_its_digits_also_in_the_tails(name, dtype, rtol):
    before = of_x(lambda x: FUNCTIONS[name](tf.cast(x, dtype)), (None, 1))
    after = rewrite(before, "inference", outputs=["y"], verify="require").model
    assert name not in ops(after)
    np.testing.assert_allclose(run(after, "y:0", x=X), run(before, "y:0", x=X), rtol, atol=0)


@pytest.mark.parametrize("place", PLACES)
def test_it_reaches_calls_branches_and_loops(place):
    before = of_x(PLACES[place](tf.math.erfc))
    assert "Erfc" not in ops(
        rewrite(before, "decompose_ops", outputs=["y"], verify="require").model
    )


def test_a_gelu_between_layers_stays_short_and_is_still_fused():
    before = of_x(lambda x: dense(tf.nn.gelu(dense(x, 16))), (None, 8))
    after = rewrite(before, "inference", outputs=["y"], verify="require").model
    assert {"Erf", "Erfc", "Exp"} & set(ops(after)) == {"Erf"}
    x = np.random.default_rng(0).normal(size=(3, 8)).astype(np.float32) * 5
    answers = deployed_answers({"gelu": (after, x)})["gelu"]
    assert any("Gelu" in kernel for kernel in answers["session", True].kernels)
    for answer in answers.values():
        np.testing.assert_allclose(answer.value, run(before, "y:0", x=x), atol=1e-5)


def test_so_does_one_of_higher_rank():
    before = of_x(lambda x: dense(tf.nn.gelu(dense(x, 16))), OPEN)
    after = rewrite(before, "inference", outputs=["y"]).model
    assert not {"Erfc", "Exp"} & set(ops(after))
    assert_alike_at_any_size(before, after)


@pytest.mark.parametrize(
    "function",
    [
        tf.nn.gelu,
        lambda x: tf.math.log(-tf.nn.gelu(x)),
        lambda x: (tf.exp(x * x) * tf.math.erfc(-x * 1.1)) @ [[2.0]],
    ],
    ids=["an output", "a logarithm", "no GELU"],
)
def test_a_tail_that_may_be_seen_is_kept(function):
    before, x = of_x(function, (None, 1)), np.float32([[-3], [-5], [-8]])
    after = rewrite(before, "inference", outputs=["y"]).model
    np.testing.assert_allclose(run(after, "y:0", x=x), run(before, "y:0", x=x), rtol=1e-5)


def test_float64_is_declined():
    result = rewrite(of_x(tf.math.erfc, dtype=tf.float64), "decompose_ops")
    assert declined(result) == {"Erfc": "its dtype needs more digits than float32 has"}


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64, tf.int64])
def test_each_value_keeps_its_bucket(dtype):
    def buckets(x):
        return tf.raw_ops.Bucketize(input=tf.cast(x, dtype), boundaries=[-2, 0, 0, 0.1, 3, 2**30])

    before = of_x(buckets, (None, 1))
    after = rewrite(before, "decompose_ops", outputs=["y"], verify="require").model
    assert "Bucketize" not in ops(after)
    assert_same_answers(before, after, "y:0", x=X)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tf.math.log1p(abs(x)),
        tf.math.expm1,
        lambda x: tf.raw_ops.Bucketize(input=x, boundaries=[-0.1, 0.2]),
        tf.nn.gelu,
        lambda x: dense(tf.nn.gelu(dense(x, 16))),
        lambda x: tf.nn.gelu(x * x - 1) * x,
    ],
    ids=["Log1p", "Expm1", "Bucketize", "GELU", "GELU between layers", "GELU as a gate"],
)
def test_what_tflites_converter_took_it_still_takes(function, tmp_path):
    original, x = save(tmp_path / "in", function, (3, 8)), matrix(3, 8)
    converted(original)
    rewrite(original, "inference", output=tmp_path / "out")
    (path := tmp_path / "model.tflite").write_bytes(converted(tmp_path / "out"))
    expected = in_python(original, x=x)["y"]
    np.testing.assert_allclose(under_litert(path, x=x)["y"], expected, atol=1e-5)


def updated(x):
    return xla.dynamic_update_slice(x, -x[-2:, 2:], tf.cast(x[0, :2], tf.int32))


def test_an_update_stays_within_bounds_and_keeps_every_other_value():
    before = of_x(updated)
    after = rewrite(before, "decompose_ops", outputs=["y"]).model
    assert "XlaDynamicUpdateSlice" not in ops(after)
    for start in ([1, 1], [-1, 9], [9, -9]):
        x = np.float32([[*start, np.nan, np.inf], *np.arange(12).reshape(3, 4)])
        np.testing.assert_array_equal(run(after, "y:0", x=x), run(before, "y:0", x=x))


@pytest.mark.may_not_fire
def test_an_update_that_xla_compiles_stays():
    before = of_x(tf.function(updated, jit_compile=True, autograph=False), (4, 4))
    assert "XlaDynamicUpdateSlice" in ops(rewrite(before, "inference", outputs=["y"]).model)
