"""A `keras.Model` in Python, and the check of an export against `predict`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import graphwright
from tests.support.graphs import DIFFERENT, EQUIVALENT, NOT_VERIFIED, normal, refused
from tests.support.saved_models import in_python


def model_of(shape, *stack, **settings):
    return keras.Sequential([keras.Input(shape, name="x", **settings), *stack])


def assert_served_as_predicted(model, folder, x, key="x"):
    result = graphwright.rewrite(model, "serving", verify="require", output=folder)
    assert "gave what Keras predicts" in result.report.verification.notes[-1]
    [answer] = in_python(folder, **{key: x}).values()
    np.testing.assert_allclose(answer, model.predict(tf.constant(x), verbose=0), atol=1e-5)


def exported_as(wrong):
    """A layer that does nothing, except where the batch is open, as it is in an export."""
    return layers.Lambda(lambda x: wrong(x) if x.shape[0] is None else x, lambda shape: shape)


class Tagger(keras.Model):
    def __init__(self):
        super().__init__()
        self.table = self.add_weight(shape=(20, 3))
        names = tf.lookup.KeyValueTensorInitializer([1, 2], [0.5, 2.0])
        self.scales = [tf.lookup.StaticHashTable(names, 1.0)]

    def call(self, ids):
        return tf.gather(self.table, ids) * self.scales[0].lookup(ids)[..., None]

    def predict_step(self, data):
        return tf.nn.softmax(super().predict_step(data))


def test_a_subclass_is_served_as_it_predicts(tmp_path):
    model, ids = Tagger(), np.array([[1, 2, 7]], np.int32)
    with refused("MALFORMED_MODEL", "has never been called"):
        graphwright.rewrite(model)
    model(ids)
    assert_served_as_predicted(model, tmp_path / "out", ids, "args_0")


class Ranker(keras.Model):
    def __init__(self):
        super().__init__()
        self.users = layers.IntegerLookup(vocabulary=[20_000_001, 123_456_789])
        self.towns = layers.StringLookup(vocabulary=["Oslo"])
        self.table = layers.Embedding(3, 2)

    def call(self, x):
        return self.table(self.users(x["user"])) * x["age"] + self.table(self.towns(x["town"]))


def test_a_subclass_takes_its_inputs_by_key_in_the_dtypes_that_its_layers_read(tmp_path):
    users = np.array([123_456_789, 20_000_001])
    model, x = Ranker(), {"user": users, "town": tf.constant(["Oslo", "Rome"]), "age": normal(2, 2)}
    expected = model.predict(x, verbose=0)
    result = graphwright.rewrite(model, "serving", verify="require", output=tmp_path / "out")
    assert "float32, string, int64" in " ".join(result.report.verification.notes)
    np.testing.assert_allclose(in_python(tmp_path / "out", **x)["output_0"], expected, atol=1e-6)


def test_inputs_get_names_that_callers_know_and_a_signature_can_have(tmp_path):
    inputs = {"width": keras.Input((1,)), "Sepal Length": keras.Input((1,), name="Sepal Length")}
    model = keras.Model(inputs, inputs["width"] - inputs["Sepal Length"])
    graphwright.rewrite(model, "serving", verify="require", output=tmp_path / "out")
    assert in_python(tmp_path / "out", width=[[5.0]], Sepal_Length=[[1.0]]) == {"output_0": 4}


def test_the_counts_that_a_lookup_adapted_to_stay_behind(tmp_path):
    lookup = layers.IntegerLookup()
    lookup.adapt(np.array([[7], [7], [9]]))
    model, path = model_of((1,), lookup, dtype="int64"), tmp_path / "frozen.pb"
    report = graphwright.rewrite(model, "inference", verify="require", output=path).report
    tables = [op.name for op in report.diff.after.ops if "HashTable" in op.name]
    assert tables == ["HashTableV2"]
    assert graphwright.verify(model, path).verdict == EQUIVALENT


def test_time_distributed_takes_any_number_of_steps(tmp_path):
    model = model_of((None, 4), layers.TimeDistributed(layers.Dense(2)))
    assert_served_as_predicted(model, tmp_path / "out", normal(2, 7, 4))
    assert "call" not in vars(model.layers[0])


def test_states_and_seeds_are_left_as_they_were(tmp_path):
    x = keras.Input((3, 4), batch_size=1, name="x")
    recurrent = layers.SimpleRNN(5, stateful=True)
    dropout = layers.Dropout(0.5)
    model = keras.Model(x, layers.Lambda(lambda y: dropout(y, training=True))(recurrent(x)))
    model.dropout = dropout
    model(normal(1, 3, 4))
    before = [variable.numpy() for variable in model.variables]
    graphwright.rewrite(model, "serving", verify="require", output=tmp_path / "out")
    np.testing.assert_equal([variable.numpy() for variable in model.variables], before)
    assert model.predict_function is None
    [answer] = in_python(tmp_path / "out", x=normal(1, 3, 4)).values()
    np.testing.assert_allclose(answer, model.predict(normal(1, 3, 4), verbose=0), atol=1e-5)


def test_a_wrong_export_is_never_equivalent(client, tmp_path):
    model = model_of((4,), exported_as(lambda x: x * 1.01))
    for call in (graphwright.rewrite, graphwright.tune, client.rewrite):
        with pytest.raises(graphwright.ModelsDifferError, match="not give what Keras predicts"):
            call(model, output=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    graphwright.rewrite(model, "", verify="off", output=tmp_path / "out")
    assert graphwright.verify(model, tmp_path / "out").verdict == DIFFERENT
    right = model_of((4,), layers.Identity())
    assert graphwright.verify(right, model).verdict == NOT_VERIFIED


def test_padding_and_samples_can_show_a_wrong_export():
    unpadded = exported_as(lambda x: tf.where(x == 0, 1.0, x))
    with pytest.raises(graphwright.ModelsDifferError):
        graphwright.rewrite(model_of((None, 2), unpadded), "")
    clipped = model_of((2,), exported_as(lambda x: tf.minimum(x, 100.0)))
    assert graphwright.rewrite(clipped, "").report.verification.verdict == EQUIVALENT
    check = graphwright.Check(samples=[{"x": np.array([[1, 500]], "f")}])
    with pytest.raises(graphwright.ModelsDifferError, match=r"is 100\.0, not 500\.0"):
        graphwright.rewrite(clipped, "", check=check)


def test_what_cannot_be_compared_is_not_verified():
    noisy = model_of((4,), layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x))))
    verdict = graphwright.rewrite(noisy, "").report.verification
    assert (verdict.verdict, "draws random numbers" in verdict.reason) == (NOT_VERIFIED, True)
    decode = layers.Lambda(lambda x: tf.io.decode_png(x[0])[None], (None, None, None))
    images = model_of((), decode, dtype="string")
    with pytest.raises(graphwright.NotVerifiedError, match="Supply a real sample"):
        graphwright.rewrite(images, "", verify="require")
    png = tf.io.encode_png(np.ones((2, 2, 3), np.uint8)).numpy()
    graphwright.rewrite(images, "", verify="require", check=graphwright.Check(samples={"x": [png]}))


def test_an_op_with_an_effect_does_not_run_for_the_check(tmp_path):
    def logged(x):
        tf.io.write_file(str(tmp_path / "log"), tf.as_string(x[0, 0]))
        return x

    result = graphwright.rewrite(model_of((4,), layers.Lambda(logged, (4,))), "")
    assert result.report.verification.verdict == NOT_VERIFIED
    assert not (tmp_path / "log").exists()
