"""A SavedModel is run as a loader runs it: by key, and with only what its own files hold."""

import contextlib
import shutil

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import graphwright
from graphwright import Check
from tests.support.graphs import DIFFERENT, EQUIVALENT, NOT_VERIFIED, placeholder, rewrite, v1


class Model(tf.Module):
    def __init__(self, vocabulary):
        self.gain = tf.Variable([2.0, 3.0])
        self.words = tf.lookup.StaticHashTable(
            tf.lookup.TextFileInitializer(str(vocabulary), tf.string, -2, tf.int64, -1), -1
        )

    @tf.function(input_signature=[tf.TensorSpec([None, 2])] * 2, autograph=False)
    def serve(self, a, b):
        return {"low": a * self.gain - b, "high": a * self.gain + b}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
    def look_up(self, text):
        return {"ids": self.words.lookup(text)}

    @tf.function(input_signature=[tf.TensorSpec([2])], autograph=False)
    def unserved(self, x):
        return tf.sin(x) * self.gain


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("signatures")
    (folder / "words.txt").write_text("cat\ndog\n")
    model = Model(folder / "words.txt")
    signatures = {"serving_default": model.serve, "look_up": model.look_up}
    tf.saved_model.save(model, folder / "model", signatures)
    return folder / "model"


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


@contextlib.contextmanager
def edited(folder):
    model = SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    yield model.meta_graphs[0]
    (folder / "saved_model.pb").write_bytes(model.SerializeToString())


def swap(infos):
    first, second = infos.values()
    first.name, second.name = second.name, first.name


def swap_outputs(meta):
    swap(meta.signature_def["serving_default"].outputs)


def swap_inputs(meta):
    swap(meta.signature_def["serving_default"].inputs)


def lose_output(meta):
    del meta.signature_def["serving_default"].outputs["low"]


def lose_signature(meta):
    del meta.signature_def["look_up"]


def lose_init_op(meta):
    del meta.signature_def["__saved_model_init_op"]
    meta.collection_def.pop("saved_model_main_op", None)


def change_saved_function(meta):
    bodies = (function.node_def for function in meta.graph_def.library.function)
    [node] = (node for body in bodies for node in body if node.op == "Sin")
    node.op = "Cos"


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (swap_outputs, "'serving_default': 'high' differs"),
        (swap_inputs, "'serving_default': 'high' differs"),
        (lose_output, "no output 'low'"),
        (lose_signature, "no signature 'look_up'"),
        (lose_init_op, "'look_up': 'ids' differs"),
        (change_saved_function, "saved function 'unserved'"),
    ],
)
def test_a_fault_that_only_a_loader_shows_is_a_difference(saved, copy, fault, words):
    with edited(copy) as meta:
        fault(meta)
    found = graphwright.verify(saved, copy)
    assert (found.verdict, words in found.reason) == (DIFFERENT, True), found.reason


@pytest.mark.parametrize("part", ["variables", "assets"])
def test_nothing_is_lent_to_a_result_that_lacks_its_files(saved, copy, part):
    shutil.rmtree(copy / part)
    assert graphwright.verify(saved, copy).verdict == DIFFERENT


def test_other_tensor_names_under_the_same_keys_are_equivalent(saved, copy):
    with edited(copy) as meta:
        outputs = meta.signature_def["serving_default"].outputs
        attrs = {"T": {"type": tf.float32.as_datatype_enum}}
        meta.graph_def.node.add(name="new", op="Identity", input=[outputs["low"].name], attr=attrs)
        outputs["low"].name = "new:0"
    assert graphwright.verify(saved, copy).verdict == EQUIVALENT


def test_saved_functions_are_run_only_where_more_than_copies_of_constants_changed(tmp_path):
    def body(x):
        shared = tf.constant(2.0)
        return tf.sin(x * shared) + shared

    module, original = tf.Module(), tmp_path / "original"
    module.served = tf.function(lambda x: tf.tanh(x), [tf.TensorSpec([2])], autograph=False)
    module.other = tf.function(body, [tf.TensorSpec([2])], autograph=False)
    tf.saved_model.save(module, original, module.served)
    report = rewrite(original, "clone_constants", output=tmp_path / "out", verify="require").report
    assert report.passes[0].changes
    assert "saved function" not in report.verification.reason
    with edited(tmp_path / "out") as meta:
        bodies = (function.node_def for function in meta.graph_def.library.function)
        tensors = (n.attr["value"].tensor for body in bodies for n in body if n.op == "Const")
        next(tensor for tensor in tensors if tensor.float_val == [2.0]).float_val[0] = 3.0
    assert graphwright.verify(original, tmp_path / "out").verdict == DIFFERENT


def test_a_sample_goes_to_the_signature_that_has_its_keys(saved):
    samples = [{"text": [b"dog"]}, {"a": np.ones((1, 2)), "b": np.ones((1, 2))}]
    assert graphwright.verify(saved, saved, check=Check(samples=samples)).sample_trials == 2


def test_a_frozen_graph_that_reads_an_unset_variable_is_refused(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        kept, lost = (v1.Variable(2.0, name=name) for name in ("kept", "lost"))
        tf.identity(placeholder() * kept + lost, name="y")
        session.run(v1.global_variables_initializer())
        v1.train.Saver([kept]).save(session, str(tmp_path / "m"))
    with pytest.raises(graphwright.InvalidInputError, match="no value for 'lost'"):
        graphwright.rewrite(tmp_path / "m", "inference", outputs="y", output=tmp_path / "out.pb")


@pytest.fixture(params=[False, True], ids=["binary", "text"])
def meta_with_vocabulary(tmp_path, request):
    """Its graph names a folder that is gone, as one from another machine does."""
    folder = tmp_path / "mon modèle"
    folder.mkdir()
    (folder / "mots é.txt").write_bytes(b"cat\r\ndog\r\n")
    with tf.Graph().as_default():
        path = str(tmp_path / "gone" / "mots é.txt")
        words = tf.lookup.StaticHashTable(
            tf.lookup.TextFileInitializer(path, tf.string, -2, tf.int64, -1), -1
        )
        tf.add(words.lookup(placeholder("x", [None], tf.string)), tf.cast(1, "int64"), name="y")
        v1.train.export_meta_graph(str(folder / "m.meta"), as_text=request.param)
    return folder / "m.meta"


@pytest.mark.parametrize(
    ("pipeline", "name"), [("training", "out.meta"), ("inference", "out.pb"), ("inference", "out")]
)
def test_a_vocabulary_beside_a_meta_is_used(meta_with_vocabulary, tmp_path, pipeline, name):
    before = set(tmp_path.iterdir())
    options = {"outputs": "y", "output": tmp_path / name, "verify": "require"}
    assert not rewrite(
        meta_with_vocabulary, pipeline, **options
    ).report.verification.unmoved_outputs
    assert set(tmp_path.iterdir()) - before == {tmp_path / name}


def test_a_vocabulary_elsewhere_is_never_read(meta_with_vocabulary, tmp_path):
    (tmp_path / "gone").mkdir()
    (tmp_path / "gone" / "mots é.txt").write_text("bird\n")
    found = graphwright.verify(meta_with_vocabulary, meta_with_vocabulary, outputs="y")
    assert (found.verdict, "beside the model" in found.reason) == (NOT_VERIFIED, True)
