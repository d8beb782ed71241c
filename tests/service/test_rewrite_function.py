import keras
import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright._integrations.job import JobRewriter
from tests.support.graphs import EQUIVALENT, v1
from tests.support.keras_jobs import fused_updates
from tests.support.servers import closed_port, wait_until
from tests.support.train_steps import keras_step, ops_of


def train(decorate):
    keras.utils.set_random_seed(1)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((8,)),
            layers.Dense(16, use_bias=False),
            layers.BatchNormalization(),
            layers.ReLU(),
            layers.Dropout(0.1),
            layers.Dense(3),
        ]
    )
    optimizer = keras.optimizers.Adam(0.01)

    @decorate
    def step(x, labels):
        with tf.GradientTape() as tape:
            logits = model(x, training=True)
            loss = tf.reduce_mean(
                keras.losses.sparse_categorical_crossentropy(labels, logits, True)
            )
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    batches = np.random.default_rng(0).normal(size=(50, 32, 8)).astype(np.float32)
    losses = [float(step(x, x[:, :3].argmax(1))) for x in batches]
    return step, losses, model.get_weights()


def test_a_keras_model_trains_the_same_through_a_server(server):
    _, expected_losses, expected_weights = train(tf.function)
    step, losses, weights = train(graphwright.rewrite_function(server, on_error="raise"))
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-3)
    assert losses[-1] < losses[0] / 2
    for new, old in zip(weights, expected_weights, strict=True):
        np.testing.assert_allclose(new, old, atol=1e-3)
    [report] = step.reports
    assert report.verification.verdict == EQUIVALENT, report.verification.reason
    assert fused_updates(report) == 5


def test_nested_arguments_results_effects_and_retracing(capfd):
    calls = tf.Variable(0)

    @graphwright.rewrite_function
    @tf.function
    def step(batch, total, scale=2.0, *, label="none"):
        calls.assign_add(1)
        total.assign_add(tf.reduce_sum(batch["x"]))
        tf.print("printed", label)
        return {"ragged": batch["r"] * 2, "pair": (batch["x"] * scale, None)}

    total, ragged = tf.Variable(0.0), tf.ragged.constant([[1], [2, 3]])
    for size in (2, 2, 3):
        result = step({"x": np.ones(size, np.float32), "r": ragged}, total, label="mine")
        assert result["pair"][0].numpy().tolist() == [2] * size
    assert (result["ragged"].to_list(), result["pair"][1]) == ([[2], [4, 6]], None)
    assert (int(calls), float(total), len(step.reports)) == (3, 7, 2)
    assert capfd.readouterr().err.count("printed mine") == 3


def test_the_rewritten_graph_is_what_runs_even_inside_a_function():
    shared = tf.Variable(0.0)

    @tf.function
    def on_replicas(x):
        def body(x):
            return shared.assign_add(v1.tpu.cross_replica_sum(x)) * x

        return v1.tpu.replicate(body, [[x], [2 * x]])

    # The original needs a TPU.
    step = graphwright.rewrite_function(pipeline="training expand_replicas")(
        lambda x: on_replicas(x)
    )
    # Many times, since a write that could overtake a replica's read would do so only now and then.
    for _ in range(300):
        shared.assign(0.0)
        assert np.ravel(step(tf.constant(1.0))).tolist() == [3, 6]
        assert float(shared) == 3


def test_methods_signatures_and_gradients():
    class Model(tf.Module):
        def __init__(self, value):
            self.weight = tf.Variable(value)

        @graphwright.rewrite_function(verify="require", on_error="raise")
        @tf.function(input_signature=[tf.TensorSpec([None])])
        def apply(self, x):
            return tf.cond(x[0] > 0, lambda: self.weight * x, lambda: x)

    first, second = Model(2.0), Model(3.0)
    assert [first.apply([1.0]).numpy()[0], second.apply(x=[1.0, 2.0]).numpy()[1]] == [2, 6]
    with tf.GradientTape() as tape:
        y = first.apply([4.0, 1.0])
    assert float(tape.gradient(y, first.weight)) == 5
    assert len(first.apply.reports) == 1


def test_an_export_keeps_the_functions_of_its_object(tmp_path):
    decorate = graphwright.rewrite_function(verify="off", on_error="raise")

    class Model(tf.Module):
        def __init__(self):
            self.total = tf.Variable(2.0)
            self.scale = decorate(lambda x: x * self.total)

        @decorate
        def add(self, x):
            return self.total.assign_add(x)

    model, one = Model(), tf.ones([])
    assert (float(model.add(one)), float(model.scale(one))) == (3, 3)
    tf.saved_model.save(model, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    assert (float(loaded.add(one)), float(loaded.scale(one))) == (4, 4)
    assert not [name for name in dir(loaded) if "graphwright" in name]


def test_values_of_variables_never_leave_the_job(monkeypatch):
    secret = tf.Variable([1234.5678, 8765.4321])
    sent, send = [], JobRewriter.rewrite
    monkeypatch.setattr(JobRewriter, "rewrite", lambda *call: sent.append(call[2]) or send(*call))
    graphwright.rewrite_function(verify="require", on_error="raise")(lambda x: x * secret)(
        tf.ones(2)
    )
    assert b"_handle_shapes" in sent[0]
    assert secret.numpy()[0].tobytes() not in sent[0]


def test_a_job_outlives_its_server_unless_told_to_fail():
    with closed_port() as address:
        step = graphwright.rewrite_function(address)(lambda x: x + 1)
        with pytest.warns(RuntimeWarning, match="the original runs"):
            assert int(step(tf.constant(1))) == 2
        assert step.reports == []
        with pytest.raises(graphwright.UnavailableError):
            graphwright.rewrite_function(address, on_error="raise")(lambda x: x + 1)(tf.constant(1))


def test_a_gradient_through_a_step_is_still_stopped():
    weight = tf.Variable(3.0)
    step = graphwright.rewrite_function(on_error="raise")(lambda: tf.stop_gradient(weight) * weight)
    with tf.GradientTape() as tape:
        y = step()
    assert float(tape.gradient(y, weight)) == 3


def test_in_the_background_the_original_runs_until_the_rewrite_is_ready(server):
    weight, momentum = tf.Variable([1.0, 2.0]), tf.Variable([0.0, 0.0])

    @graphwright.rewrite_function(server, on_error="raise", background=True)
    def step(g):
        weight.assign_add(momentum.assign(0.5 * momentum - 0.25 * g))

    step(tf.ones(2))
    assert weight.numpy().tolist() == [0.75, 1.75]
    wait_until(lambda: step.reports)
    step(tf.ones(2))
    assert weight.numpy().tolist() == [0.375, 1.375]
    assert ops_of(step.get_concrete_function(tf.ones(2)))["ResourceApplyKerasMomentum"]


def test_a_failure_in_the_background_is_raised_by_a_later_call():
    with closed_port() as address:
        step = graphwright.rewrite_function(address, on_error="raise", background=True)(tf.abs)
        assert int(step(tf.constant(-1))) == 1
        with pytest.raises(graphwright.UnavailableError):
            wait_until(lambda: not step(tf.constant(-1)))


def test_a_bad_setting_of_the_connection_only_warns(server, monkeypatch):
    monkeypatch.setenv("GRAPHWRIGHT_TIMEOUT", "soon")
    step = graphwright.rewrite_function(server)(lambda x: x + 1)
    with pytest.warns(RuntimeWarning, match="the original runs.*timeout"):
        assert int(step(tf.constant(1))) == 2


def test_a_variable_that_starts_from_the_first_batch():
    made = []

    @graphwright.rewrite_function(verify="require", on_error="raise")
    def step(x):
        made.extend([] if made else [tf.Variable(x * 10)])
        return made[0].assign_add(x)

    assert [float(step(tf.constant(x))) for x in (1.0, 2.0)] == [11, 13]
    assert len(step.reports) == 1


def test_a_compiled_function_stays_compiled_and_has_a_gradient():
    weight = tf.Variable(3.0)

    @tf.function(jit_compile=True)
    def compiled(x):
        with v1.colocate_with(v1.get_default_graph().capture(weight.handle)):
            return tf.square(weight * x)

    step = graphwright.rewrite_function(verify="require", on_error="raise")(compiled)
    with tf.GradientTape() as tape:
        y = step(tf.constant(2.0))
    assert float(tape.gradient(y, weight)) == 24
    assert step.get_concrete_function(tf.constant(2.0)).function_def.attr["_XlaMustCompile"].b


def test_a_step_inside_a_compiled_function_gets_no_kernel_that_xla_lacks():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    step, _ = keras_step(model, keras.optimizers.Adam(0.1, amsgrad=True))
    step = graphwright.rewrite_function(verify="off", on_error="raise")(step)
    x = tf.ones((3, 2))
    assert step(x) > tf.function(lambda x: step(x), jit_compile=True)(x)
