"""A SavedModel goes through `tf.saved_model.load` and the model server's loader themselves."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.saved_model.loader_impl import parse_saved_model

import graphwright
import graphwright_rewriters
from graphwright_protos.v1.report_pb2 import RuntimeResult
from tests.support.graphs import DIFFERENT, EQUIVALENT, of_x
from tests.support.saved_models import in_python, in_session, matrix, save

PYTHON, SERVER = "tf.saved_model.load", "the model server's loader"
SESSIONS = {"a session that trusts declared shapes", "a session with the model server's settings"}
X = matrix(2, 4)


def loaders(verification):
    """Those with oneDNN off and on, in all of which the models must have agreed."""
    assert verification.verdict == EQUIVALENT, verification.reason
    assert {row.outcome for row in verification.runtimes} == {RuntimeResult.OUTCOME_AGREED}
    return [set(row.loaders) for row in verification.runtimes[1:]]


def edited(folder, edit):
    """A copy, with an edit of its Python objects alone."""
    copy = shutil.copytree(folder, folder.with_name(edit.__name__))
    model = parse_saved_model(str(copy))
    edit(model.meta_graphs[0].object_graph_def)
    (copy / "saved_model.pb").write_bytes(model.SerializeToString())
    return copy


def swap_variables(objects):
    for function in objects.concrete_functions.values():
        function.bound_inputs[:] = function.bound_inputs[::-1]


def rename_output(objects):
    for function in objects.concrete_functions.values():
        if "y" in (fields := function.output_signature.dict_value.fields):
            fields["z"].CopyFrom(fields.pop("y"))


def misname_function(objects):
    for node in objects.nodes:
        if node.HasField("bare_concrete_function"):
            node.bare_concrete_function.concrete_function_name = "absent"


def widen_variable(objects):
    next(node for node in objects.nodes if node.HasField("variable")).variable.shape.dim[0].size = 5


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loaders") / "m"
    return save(folder, lambda x, a, b: x @ a @ b, a=matrix(4, 4), b=matrix(4, 4, seed=1))


def test_the_report_names_what_loaded_the_result(model):
    result = graphwright.rewrite(model, "serving")
    assert loaders(result.report.verification) == [{PYTHON, SERVER}] * 2


@pytest.mark.parametrize("edit", [swap_variables, rename_output])
def test_a_wrong_answer_in_python_alone_is_a_difference(model, edit):
    broken = edited(model, edit)
    expected = in_python(model, x=X)["y"]
    np.testing.assert_allclose(in_session(broken, x=X)["y"], expected, atol=1e-6)
    assert not np.allclose(in_python(broken, x=X).get("y", 0), expected)
    found = graphwright.verify(model, broken, signatures=["serving_default"])
    assert (found.verdict, list(found.runtimes[-1].loaders)) == (DIFFERENT, [PYTHON])


def test_a_result_that_python_alone_refuses_is_different(model):
    broken = edited(model, widen_variable)
    with pytest.raises(ValueError, match="shape"):
        tf.saved_model.load(broken)
    found = graphwright.verify(model, broken)
    assert (found.verdict, found.difference.runtime) == (DIFFERENT, PYTHON)


def test_a_session_stands_in_where_python_refuses_the_original_too(model):
    broken = edited(model, misname_function)
    found = graphwright.verify(broken, broken)
    assert loaders(found) == [{SERVER, "a session that trusts declared shapes"}] * 2
    assert f"could not be run through {PYTHON}" in found.notes[0]


def leaking(path, *, is_served):
    module, spec = tf.Module(), [tf.TensorSpec([None, 4])]
    module.a, module.b = tf.Variable(matrix(4, 4)), tf.Variable(matrix(4, 4, seed=1))

    @tf.function(input_signature=spec, autograph=False)
    def leak(x):
        tf.io.write_file(str(path / "leak"), "x")
        return {"y": x}

    serve = tf.function(lambda x: {"y": x @ module.a @ module.b}, spec, autograph=False)
    module.leak, signatures = (
        leak,
        {"serving_default": serve} | ({"leak": leak} if is_served else {}),
    )
    tf.saved_model.save(module, path / "m", signatures)
    return path / "m"


def test_no_loader_is_given_a_top_level_with_an_op_that_is_never_run(tmp_path):
    folder = leaking(tmp_path, is_served=True)
    found = graphwright.verify(folder, folder, signatures=["serving_default"])
    assert loaders(found) == [SESSIONS] * 2
    assert not (tmp_path / "leak").exists()


def test_such_an_op_in_an_unused_method_does_not_keep_the_loaders_away(tmp_path):
    folder = leaking(tmp_path, is_served=False)
    assert loaders(graphwright.verify(folder, folder)) == [{PYTHON, SERVER}] * 2
    assert graphwright.verify(folder, edited(folder, swap_variables)).verdict == DIFFERENT
    assert not (tmp_path / "leak").exists()


def test_an_asset_in_a_folder_that_the_model_lacks_is_missing(tmp_path):
    (tmp_path / "word.txt").write_text("word")
    module = tf.Module()
    module.word = tf.saved_model.Asset(tmp_path / "word.txt")
    read = tf.function(lambda: {"y": tf.io.read_file(module.word)}, [], autograph=False)
    tf.saved_model.save(module, folder := tmp_path / "m", read)
    moved = parse_saved_model(str(copy := shutil.copytree(folder, tmp_path / "moved")))
    moved.meta_graphs[0].asset_file_def[0].filename = "nowhere/word.txt"
    (copy / "saved_model.pb").write_bytes(moved.SerializeToString())
    with pytest.raises(tf.errors.NotFoundError):
        in_python(copy)
    assert graphwright.verify(folder, folder).verdict == EQUIVALENT
    assert graphwright.verify(folder, copy).verdict == DIFFERENT


def test_assets_that_only_python_has_swapped_are_a_difference(tmp_path):
    module = tf.Module()
    for name in "ab":
        (tmp_path / name).write_text(name)
        setattr(module, name, tf.saved_model.Asset(tmp_path / name))
    read = tf.function(
        lambda: {"y": tf.io.read_file(module.a) + tf.io.read_file(module.b)}, [], autograph=False
    )
    tf.saved_model.save(module, folder := tmp_path / "m", read)
    swapped = parse_saved_model(str(copy := shutil.copytree(folder, tmp_path / "swapped")))
    for saved in swapped.meta_graphs[0].object_graph_def.nodes:
        if saved.HasField("asset"):
            saved.asset.asset_file_def_index ^= 1
    (copy / "saved_model.pb").write_bytes(swapped.SerializeToString())
    assert (in_python(folder)["y"], in_python(copy)["y"]) == (b"ab", b"ba")
    assert graphwright.verify(folder, folder).verdict == EQUIVALENT
    for pair in ((folder, copy), (copy, folder)):
        assert "Python reads the asset" in graphwright.verify(*pair).reason


def test_what_a_call_without_inputs_writes_is_compared_in_a_session(tmp_path):
    module = tf.Module()
    module.count = tf.Variable(1.0)
    step = tf.function(lambda: {"y": 0 * module.count.assign_add(2.0)}, [], autograph=False)
    tf.saved_model.save(module, tmp_path, step)
    for names in loaders(graphwright.verify(tmp_path, tmp_path)):
        assert names > {PYTHON, SERVER}


@pytest.mark.parametrize(
    "function",
    [lambda x, n: x + n.assign_add(1.0), lambda x, n: x * tf.random.normal([4]) + n],
    ids=["writes", "draws"],
)
def test_loaders_make_the_first_call_of_a_model_with_state(tmp_path, function):
    folder = save(tmp_path / "m", function, n=1.0)
    assert loaders(graphwright.verify(folder, folder)) == [{PYTHON, SERVER, *SESSIONS}] * 2


def test_a_near_tie_is_excused_under_the_loaders_too(tmp_path):
    first = save(tmp_path / "a", lambda x, d: tf.floor(x / d), d=41.0)
    second = save(tmp_path / "b", lambda x, d: tf.floor(x * (1 / d)), d=41.0)
    x = 41 * np.arange(400, dtype=np.float32).reshape(-1, 4)
    assert (in_python(first, x=x)["y"] != in_python(second, x=x)["y"]).any()
    found = graphwright.verify(first, second, check=graphwright.Check(samples=[{"x": x}]))
    assert loaders(found) == [{PYTHON, SERVER}] * 2 and found.near_ties


def test_loaders_take_and_give_every_kind_of_tensor(tmp_path):
    @tf.function(autograph=False)
    def serve(text, x):
        narrow = tf.cast(x, tf.bfloat16)
        words = {"words": tf.strings.split(text), "joined": tf.strings.reduce_join(text) + "\0"}
        return words | {"sparse": tf.sparse.from_dense(x), "narrow": narrow, "sign": x > 0}

    specs = tf.TensorSpec([None], tf.string), tf.TensorSpec([None, 4])
    tf.saved_model.save(tf.Module(), folder := tmp_path / "m", serve.get_concrete_function(*specs))
    assert loaders(graphwright.verify(folder, folder)) == [{PYTHON, SERVER}] * 2


NEW_RUNTIME = """
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.runtimes.base import FileRuntime
from graphwright_rewriters.runtimes.session import DefaultSession


class Peer(FileRuntime):
    name, title, precedence = "a peer", "the peer's loader", 0

    def serves(self, model):
        return isinstance(model, GraphModel)

    def package(self, model):
        return DefaultSession().package(model)

    def bind(self, *arguments):
        return DefaultSession().bind(*arguments)

    def load(self, program):
        return DefaultSession().load(program)
"""


@pytest.mark.very_slow
def test_one_new_file_adds_a_runtime_to_verify_and_to_time_in(tmp_path):
    package = Path(graphwright_rewriters.__file__).parent
    copy = shutil.copytree(package, tmp_path / "code" / package.name)
    (copy / "runtimes/peer.py").write_text(NEW_RUNTIME)
    (graph := tmp_path / "g.pb").write_bytes(of_x(tf.tanh).SerializeToString())
    paths = os.pathsep.join([str(copy.parent), *sys.path])

    def report_of(*command):
        arguments = [sys.executable, "-m", "graphwright", *command, "--report", tmp_path / "r.json"]
        subprocess.run(arguments, env=os.environ | {"PYTHONPATH": paths}, check=True)
        return (tmp_path / "r.json").read_text()

    rows = json.loads(report_of("verify", graph, graph))["verification"]["runtimes"]
    assert {row["name"]: row["outcome"] for row in rows}["a peer"] == "OUTCOME_AGREED"
    assert "the peer's loader" in report_of("profile", graph)
