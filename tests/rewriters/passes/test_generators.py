"""A generator under a budget: each step's scores count, given the original's tokens before it."""

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright_rewriters.graph.context import Precision
from graphwright_rewriters.targets import Target
from tests.support.graphs import compare, normal, of_x, rewrite, run, v1
from tests.support.passes import changes
from tests.support.precisions import in_mix, rms
from tests.support.recurrent import STYLES, in_bodies
from tests.support.saved_models import in_python, matrix, save, stored

WORDS, WIDTH, STEPS = 512, 32, 24
needs_bfloat16 = pytest.mark.skipif(
    bool(Target.named("x86-bf16").obstacle_here()), reason="This machine has no bfloat16."
)


def generate(x, table, w, scale=1.0, choose=lambda scores: tf.argmax(scores, 1)):
    """Its first step comes before the loop, and shares the weights. Any other token is chaos."""

    def step(h):
        scores = tf.matmul(tf.tanh(h @ w), table, transpose_b=True) * scale
        return (token := choose(scores)), h + 3 * tf.gather(table, token)

    def body(t, tokens, h):
        token, h = step(h)
        return t + 1, tokens.write(t, token), h

    token, h = step(x)
    tokens = tf.TensorArray(token.dtype, STEPS).write(0, token)
    return v1.while_loop(lambda t, *_: t < STEPS, body, [1, tokens, h])[1].stack()


def generator(noise=0.0, gain=1, **options):
    table, scale = normal(WORDS, WIDTH), gain + noise * normal(WORDS)
    return lambda x: generate(x, tf.constant(table), matrix(WIDTH, WIDTH), scale, **options)


def sampled(scores):
    return tf.random.stateless_categorical(scores, 1, [1, 2])[:, 0]


def measured(first, second):
    check = graphwright.Check(samples=[{"x": normal(16, WIDTH)}], max_error=0.02)
    return compare(first, second, (None, WIDTH), check=check)


@pytest.mark.may_not_fire
@pytest.mark.parametrize(
    ("style", "options"), [("While", {}), ("Switch", {}), ("While", {"choose": sampled})]
)
def test_close_scores_fit_though_the_tokens_part_ways(style, options):
    first, second = generator(**options), generator(0.004, **options)
    with STYLES[style]():
        tokens = [run(of_x(f, (None, WIDTH)), "y:0", x=normal(16, WIDTH)) for f in (first, second)]
        verdict = measured(first, second)
    assert np.mean(tokens[0] != tokens[1]) > 0.02
    assert verdict.verdict == verdict.VERDICT_APPROXIMATE
    scores = verdict.accuracy.outputs[0]
    assert (scores.name, scores.choices) == ("scores at each step", 16 * STEPS)
    assert 0.003 < scores.rms_relative_error < 0.006
    assert "it chose others in 1 trial of 1" in " ".join(verdict.notes)


@pytest.mark.may_not_fire
def test_far_scores_do_not_fit_though_they_mostly_choose_alike():
    verdict = measured(generator(), generator(0.004, gain=1.5))
    assert verdict.verdict == verdict.VERDICT_DIFFERENT
    assert "scores at each step" in verdict.reason


@pytest.mark.may_not_fire
def test_a_fault_after_the_choice_is_still_found():
    verdict = measured(generator(), lambda x: generator()(x) + 1)
    assert verdict.verdict == verdict.VERDICT_DIFFERENT


@needs_bfloat16
def test_products_inside_a_loop_are_lowered_and_their_float_weights_go():
    def function(x):
        w = matrix(800, 800)
        return v1.while_loop(
            lambda t, _: t < 30, lambda t, h: (t + 1, tf.tanh(h @ tf.constant(w) + x)), [0, x]
        )[1]

    before, x = of_x(function, (None, 800)), normal(4, 800)
    after = in_mix(
        rewrite(before, "serving", outputs=["y"], target="x86").model, Precision.BFLOAT16, x
    )
    assert in_bodies(after)["Cast"]
    assert after.ByteSize() < 0.6 * before.ByteSize()
    assert 1e-4 < rms(run(after, "y:0", x=x), run(before, "y:0", x=x)) < 0.02


@needs_bfloat16
@pytest.mark.very_slow
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_a_served_generator_gets_a_lower_precision_for_its_vocabulary(dtype, tmp_path):
    weights = {"table": normal(16_384, 512) / 8, "w": matrix(512, 512)}
    original = save(tmp_path / "m", generate, (None, 512), **weights)
    check = graphwright.Check(samples=[{"x": normal(16, 512)}], max_error=0.05)
    options = {"target": "host", "output": tmp_path / "out", "verify": "require", "check": check}
    result = rewrite(original, f"serving lower_precision(dtype={dtype})", **options)
    assert sum(count for name, count in changes(result).items() if name.endswith(dtype)) >= 2
    assert stored(tmp_path / "out").count([16_384, 512]) <= 2
    x = normal(8, 512, seed=3)
    first_tokens = (in_python(folder, x=x)["y"][0] for folder in (original, tmp_path / "out"))
    assert np.mean(np.equal(*first_tokens)) >= 0.75
