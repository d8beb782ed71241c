"""Small SavedModels, and what a test needs to know of the files that come back."""

import numpy as np
import tensorflow as tf
from tensorflow.python.saved_model.loader_impl import parse_saved_model

from tests.support.graphs import v1


def save(folder, function, shape=(None, 4), **variables):
    """A model whose signature gives `y = function(x, **variables)`."""
    module = tf.Module()
    module.weights = {name: tf.Variable(value, name=name) for name, value in variables.items()}

    @tf.function(input_signature=[tf.TensorSpec(shape)], autograph=False)
    def serve(x):
        return {"y": function(x, **module.weights)}

    tf.saved_model.save(module, folder, serve)
    return folder


def save_v1(folder, make):
    """In TensorFlow 1's layout. `make` gives each signature's inputs and outputs, by key."""
    with tf.Graph().as_default(), v1.Session() as session:
        describe = v1.saved_model.predict_signature_def
        signatures = {key: describe(*tensors) for key, tensors in make().items()}
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(folder))
        setup = tf.group(v1.tables_initializer(), v1.local_variables_initializer())
        assets = v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS)
        builder.add_meta_graph_and_variables(session, ["serve"], signatures, assets, main_op=setup)
        builder.save()
    return folder


def matrix(*shape, seed=0):
    values = np.random.default_rng([seed, *shape]).normal(size=shape) / shape[0] ** 0.5
    return values.astype(np.float32)


def meta_graph(folder):
    return parse_saved_model(str(folder)).meta_graphs[0]


def stored(folder):
    """The shapes of the variables in the checkpoint."""
    listed = tf.train.list_variables(f"{folder}/variables/variables")
    return sorted(shape for key, shape in listed if key != "_CHECKPOINTABLE_OBJECT_GRAPH")


def in_python(folder, key="serving_default", **inputs):
    model = tf.saved_model.load(folder)
    answer = model.signatures[key](**{name: tf.constant(value) for name, value in inputs.items()})
    return {name: value.numpy() for name, value in answer.items()}


def in_session(folder, key="serving_default", **inputs):
    with tf.Graph().as_default(), v1.Session() as session:
        signature = v1.saved_model.load(session, ["serve"], str(folder)).signature_def[key]
        feeds = {signature.inputs[name].name: value for name, value in inputs.items()}
        return session.run({name: info.name for name, info in signature.outputs.items()}, feeds)


def assert_serves_alike(original, result, key="serving_default", **inputs):
    """Both of Python's loaders give the original's answers."""
    expected = in_session(original, key, **inputs)
    for answer in (in_python(result, key, **inputs), in_session(result, key, **inputs)):
        assert answer.keys() == expected.keys()
        for name, value in expected.items():
            if np.asarray(value).dtype.kind == "f":
                np.testing.assert_allclose(answer[name], value, rtol=1e-4, atol=1e-5)
            else:
                np.testing.assert_array_equal(answer[name], value)


def wasteful(folder):
    """A model that a rewrite makes many times quicker, so that no test rests on a close race.

    Each call multiplies its weights by each other, and a frozen model has done that.
    """

    def model(x, first, w):
        product = w
        for _ in range(6):
            product = tf.matmul(product, w, name="waste")
        return tf.nn.softmax(x @ first @ product * 0.5)

    return save(folder, model, first=matrix(4, 384), w=matrix(384, 384))
