import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers

import graphwright
from tests.support.graphs import EQUIVALENT, build, placeholder, rewrite, v1
from tests.support.train_steps import keras_step, normal_batches, trains_alike

ADAM, DESCENT = "ResourceApplyAdam", "ResourceApplyGradientDescent"
MOMENTUM, ADAGRAD = "ResourceApplyKerasMomentum", "ResourceApplyAdagradV2"


def dense_step(optimizer, width=4, **options):
    layers = [keras.Input((width,)), keras.layers.Dense(width, "tanh", **options)]
    return keras_step(keras.Sequential(layers), optimizer)


def with_keras(optimizer, width=4, pipeline=None, verify="off", **options):
    batches = normal_batches(8, width)
    return trains_alike(
        lambda: dense_step(optimizer(), width, **options), batches, pipeline, verify=verify
    )


def by_hand(update, slots=2, shape=(3, 2), dtype=tf.float32, batches=None, **options):
    """`update` is given the gradient, the variable and its slots."""

    def make():
        variables = [tf.Variable(tf.ones(shape, dtype) / (2 + n)) for n in range(1 + slots)]
        return lambda g: update(tf.cast(g, dtype), *variables), variables

    return trains_alike(make, batches or normal_batches(*shape), **options)


def schedule():
    return optimizers.schedules.CosineDecay(0.01, 5, warmup_target=0.1, warmup_steps=2)


# An epsilon this large shows where it goes.
KERAS = {
    "Adam": (lambda: optimizers.Adam(0.1, epsilon=0.01), ADAM),
    "AMSGrad": (lambda: optimizers.Adam(0.1, beta_2=0.5, amsgrad=True), f"{ADAM}WithAmsgrad"),
    "AdamW": (lambda: optimizers.AdamW(schedule(), weight_decay=0.5), ADAM),
    "clipped": (lambda: optimizers.Adam(0.1, global_clipnorm=0.1), ADAM),
    "clipped by value": (lambda: optimizers.Adam(0.1, clipvalue=0.1, use_ema=True), ADAM),
    "loss scaling": (lambda: optimizers.LossScaleOptimizer(optimizers.Adam(0.1)), ADAM),
    "accumulation": (lambda: optimizers.Adam(0.1, gradient_accumulation_steps=2), ADAM),
    "slow decay": (lambda: optimizers.Adam(0.1, beta_2=0.99999, epsilon=0.01), ADAGRAD),
    "SGD": (lambda: optimizers.SGD(schedule()), DESCENT),
    "momentum": (lambda: optimizers.SGD(0.1, 0.9, clipnorm=0.1), MOMENTUM),
    "Nesterov": (lambda: optimizers.SGD(0.1, 0.9, nesterov=True), MOMENTUM),
    "RMSprop": (lambda: optimizers.RMSprop(0.1, epsilon=0.01), DESCENT),
    "centred": (lambda: optimizers.RMSprop(0.1, epsilon=0.01, centered=True), DESCENT),
    "RMSprop, momentum": (lambda: optimizers.RMSprop(0.1, 0.9, 0.5, 0.01), "ResourceApplyRMSProp"),
    "centred, momentum": (
        lambda: optimizers.RMSprop(0.1, 0.9, 0.5, 0.01, centered=True),
        "ResourceApplyCenteredRMSProp",
    ),
    "Adagrad": (lambda: optimizers.Adagrad(0.1, epsilon=0.5), DESCENT),
}


@pytest.mark.parametrize("name", KERAS)
def test_keras_optimizers(name):
    optimizer, kernel = KERAS[name]
    trained = with_keras(optimizer, verify="require")
    assert trained.ops[kernel] >= 2
    assert not trained.ops["AssignSubVariableOp"] or name == "clipped by value"
    assert not trained.refusals("fuse_updates")


@pytest.mark.parametrize("name", ["Adam", "Nesterov", "RMSprop", "Adagrad"])
def test_a_penalty_on_the_weights_is_part_of_the_gradient(name):
    optimizer, kernel = KERAS[name]
    assert with_keras(optimizer, kernel_regularizer="l2").ops[kernel] >= 2


def test_scalar_work_is_done_once():
    assert with_keras(optimizers.Adam).ops["Pow"] == 2


def test_a_middling_variable_gets_small_kernels_unless_it_is_not_for_a_cpu():
    ops = with_keras(KERAS["Adam"][0], 32).ops
    assert (ops[ADAM], ops[ADAGRAD], ops[DESCENT]) == (1, 1, 2)
    assert with_keras(KERAS["Adam"][0], 32, "train_step(for_cpu=false)").ops[ADAM] == 2
    assert "slower on a CPU" in with_keras(KERAS["Nesterov"][0], 256).refusals("fuse_updates")


@pytest.mark.parametrize("name", ["Nadam", "Adamax", "Lamb", "Adadelta", "Ftrl", "Adafactor"])
@pytest.mark.may_not_fire
def test_other_optimizers_keep_their_results(name):
    trained = with_keras(getattr(optimizers, name), verify="require")
    assert not trained.ops[ADAM]


def test_an_optimizer_with_no_kernel_says_so():
    assert "no kernel" in with_keras(optimizers.Nadam).refusals("fuse_updates")


@pytest.mark.parametrize("name", ["Adam", "AdamW", "AMSGrad", "Nesterov", "RMSprop", "Adagrad"])
def test_embeddings_whose_ids_repeat(name):
    def make():
        layers = [keras.Input((3,), dtype="int32"), keras.layers.Embedding(9, 2)]
        return keras_step(keras.Sequential([*layers, keras.layers.Dense(2)]), KERAS[name][0]())

    ids = np.random.default_rng(0).integers(5, size=(4, 1, 6, 3), dtype=np.int32)
    trained = trains_alike(make, ids, verify="require")
    if "Adam" in KERAS[name][1]:
        assert (trained.ops[KERAS[name][1]], trained.ops["ResourceScatterAdd"]) == (3, 2)


def test_rows_of_a_negative_id_are_dropped():
    def update(g, w, m, v):
        m.assign_add((tf.math.unsorted_segment_sum(g, [1, -1, 1], 3) - m) * 0.1)
        v.assign_add((tf.math.unsorted_segment_sum(g * g, [1, -1, 1], 3) - v) * 0.01)
        w.assign_sub(m * 0.1 / (tf.sqrt(v) + 0.01))

    assert by_hand(update).ops["ResourceScatterAdd"] == 2


def test_rows_that_are_scattered_after_a_decay():
    def update(g, w, m, v):
        m.assign_add(-m * 0.1)
        m.scatter_add(tf.IndexedSlices(g[:2] * 0.1, tf.constant([2, 0])))
        v.assign_add(-v * 0.01)
        v.scatter_add(tf.IndexedSlices(tf.square(g[:2]) * 0.01, tf.constant([2, 0])))
        w.assign_sub(m * 0.1 / (tf.sqrt(v) + 0.01))

    ops = by_hand(update).ops
    assert (ops[ADAM], ops["AssignAddVariableOp"]) == (1, 0)


def textbook_adam(g, w, m, v, beta=0.9):
    first, second = beta * m + (1 - beta) * g, 0.99 * v + 0.01 * g * g
    w.assign(w - 0.1 * (first / 0.3) / (tf.sqrt(second / 0.2) + 0.05))
    m.assign(first)
    v.assign(second)


def classic_momentum(g, w, m, v, nesterov=False):
    m.assign(0.9 * m + g)
    w.assign_sub(0.1 * (g + 0.9 * m if nesterov else m))


def adagrad(g, w, m, v):
    v.assign_add(g * g)
    w.assign_add(-0.1 * g / (0.5 + tf.sqrt(v)))


def adam_with_epsilon_under_root(g, w, m, v):
    m.assign_sub((m - g) * 0.1)
    v.assign_sub((v - tf.square(g)) * 0.01)
    w.assign_sub(0.1 * m * tf.math.rsqrt(v + 0.5))


SPELLINGS = {
    "textbook": (textbook_adam, ADAM),
    "a decay that is a tensor": (
        lambda g, *rest: textbook_adam(g, *rest, tf.sigmoid(g[0, 0])),
        ADAM,
    ),
    "a scaled gradient": (lambda g, *rest: textbook_adam(g * 3, *rest), ADAM),
    "a gradient that is broadcast": (lambda g, *rest: textbook_adam(g[0], *rest), ADAM),
    "momentum": (classic_momentum, "ResourceApplyMomentum"),
    "Nesterov": (lambda *given: classic_momentum(*given, True), "ResourceApplyMomentum"),
    "Adagrad": (adagrad, ADAGRAD),
    "epsilon under the root": (adam_with_epsilon_under_root, DESCENT),
}


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64])
@pytest.mark.parametrize("name", SPELLINGS)
def test_any_spelling(name, dtype):
    update, kernel = SPELLINGS[name]
    trained = by_hand(update, dtype=dtype)
    assert trained.ops[kernel]
    assert not trained.ops["AssignVariableOp"] + trained.ops["AssignSubVariableOp"]


def keras_adam(g, w, m, v, between=lambda: None, weight=0.1, square=tf.square):
    m.assign(0.9 * m + weight * g)
    between()
    v.assign_add((square(g) - v) * 0.01)
    w.assign_sub(m * 0.1 / (tf.sqrt(v) + 0.01))


@pytest.mark.parametrize(
    "options", [{"weight": 0.1001}, {"square": tf.abs}, {"square": lambda g: 2 * g * g}]
)
@pytest.mark.may_not_fire
def test_what_is_nearly_adam_does_not_get_its_kernel(options):
    assert not by_hand(lambda *given: keras_adam(*given, **options)).ops[ADAM]


def test_several_steps_in_one_trace_and_in_a_loop():
    def unrolled(g, *variables):
        for scale in (1.0, -2.0):
            keras_adam(g + scale, *variables)

    def looped(g, *variables):
        for scale in tf.range(3.0):
            keras_adam(g + scale, *variables)

    assert (by_hand(unrolled).ops[ADAM], by_hand(looped).ops[ADAM]) == (2, 1)


def test_values_from_before_and_after_the_update_stay_as_they_were():
    def update(g, w, m, v):
        before = m.read_value(), w.read_value()
        keras_adam(g, w, m, v)
        return before, m.read_value(), w.read_value()

    assert by_hand(update).ops[ADAM] == 1


def test_a_write_between_the_slots_is_declined():
    def update(g, w, m, v, copy):
        keras_adam(g, w, m, v, between=lambda: copy.assign(tf.tanh(m)))

    assert "comes between" in by_hand(update, 3).refusals("fuse_updates")


def test_a_slot_that_two_variables_share_is_written_once():
    def update(g, w, m, other):
        m.assign(0.9 * m - 0.1 * g)
        w.assign_add(m)
        other.assign_add(m)

    assert by_hand(update).refusals("fuse_updates")


def test_a_stale_read_is_not_the_slot():
    def update(g, w, m, v):
        stale = m.read_value()
        m.assign(g)
        m.assign(0.9 * stale - 0.1 * g)
        w.assign_add(m)

    assert by_hand(update).refusals("fuse_updates")


def test_nan_and_infinity_spread_as_they_did():
    g = np.array([[np.nan, np.inf], [0, 1e30], [-1, 1e-30]], np.float32)
    assert by_hand(keras_adam, batches=[(g,)]).ops[ADAM]


def test_low_precision_and_compiled_steps_are_declined():
    assert "precision" in by_hand(adagrad, dtype=tf.float16).refusals("fuse_updates")
    assert "XLA" in by_hand(keras_adam, jit_compile=True).refusals("fuse_updates")


def test_a_divisor_that_may_be_zero_is_not_divided_by():
    def update(g, w, m, v):
        v.assign_add(g * g)
        w.assign_sub(0.1 * g / (tf.nn.relu(g[0, 0]) * tf.sqrt(v) + 1))

    assert by_hand(update).refusals("fuse_updates")


def test_a_read_that_only_the_arithmetic_ordered_still_comes_first():
    def make():
        w, m = (v1.get_variable(name, [2], use_resource=True) for name in "wm")
        new = 0.9 * tf.raw_ops.ReadVariableOp(resource=m.handle, dtype=m.dtype, name="old")
        new += placeholder()
        tf.group(
            m.assign(new, read_value=False), w.assign_sub(0.1 * new, read_value=False), name="step"
        )
        tf.reduce_mean(new, name="mean")

    result = rewrite(build(make), "prune train_step", outputs=["step", "mean"], verify="require")
    [kernel] = (node for node in result.model.node if node.op == "ResourceApplyMomentum")
    assert "^old" in kernel.input
    kernel.input.remove("^old")
    verdict = graphwright.verify(build(make), result.model, outputs=["step", "mean"])
    assert verdict.verdict != EQUIVALENT
