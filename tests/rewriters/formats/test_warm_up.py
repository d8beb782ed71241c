"""Which warm-up requests a result gets, and which of its own it keeps."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.saved_model.loader_impl import parse_saved_model

import graphwright
from tests.support import c_loader
from tests.support.graphs import placeholder, refused, rewrite
from tests.support.saved_models import in_python, matrix, save, save_v1
from tests.support.warm_up import FILE, Log, predict, requests_in, with_file

X = matrix(3, 4)


@pytest.fixture
def model(tmp_path):
    def make():
        x, gain = placeholder("x", (None, 4)), placeholder("gain", ())
        text = placeholder("text", (None,), tf.string)
        lengths = tf.cast(tf.strings.length(text), tf.float32)
        return {
            "serving_default": ({"x": x, "gain": gain}, {"y": x * gain, "z": tf.sin(x)}),
            "regress": ({"inputs": text}, {"outputs": lengths}),
        }

    return save_v1(tmp_path / "in", make)


REGRESS = {
    "model_spec": {"signature_name": "regress"},
    "input": {"example_list": {"examples": [b""]}},
}
TASK = {"model_spec": REGRESS["model_spec"], "method_name": "tensorflow/serving/regress"}
FITTING = (
    predict(x=X, gain=2.0, output_filter=["z"]),
    Log(regress={"request": REGRESS}),
    Log(multi={"request": {"tasks": [TASK], "input": REGRESS["input"]}}),
)


def test_a_file_that_still_fits_is_kept(model):
    result = rewrite(with_file(model, *FITTING), "serving")
    assert result.model[FILE] == (model / FILE).read_bytes()
    assert not any("warm" in warning for warning in result.report.warnings)


@pytest.mark.parametrize(
    ("pipeline", "options", "reason"),
    [
        ("pin_inputs(gain=2) serving", {}, "request 1 gives the input 'gain'"),
        ('pin_inputs(shape="x=1,4") serving', {}, "float32[3,4] for 'x', which is float32[1,4]"),
        ('pin_inputs(shape="text=2") serving', {}, "request 2 gives string[1]"),
        ("serving", {"signatures": "serving_default"}, "request 2 is for the signature 'regress'"),
        ("serving", {"outputs": "y"}, "request 1 asks for the output 'z'"),
    ],
)
def test_a_file_that_no_longer_fits_is_left_out_with_a_warning(model, pipeline, options, reason):
    result = rewrite(with_file(model, *FITTING), pipeline, **options)
    assert FILE not in result.model
    assert any(reason in warning for warning in result.report.warnings), result.report.warnings


@pytest.mark.parametrize("damage", [lambda file: file[:-3], lambda file: b"junk" * 9, None])
def test_a_damaged_or_overlong_file_is_left_out_too(model, damage):
    with_file(model, *FITTING * (1 if damage else 334))
    if damage:
        (model / FILE).write_bytes(damage((model / FILE).read_bytes()))
    result = rewrite(model, "inference")
    assert FILE not in result.model
    assert any(FILE in warning for warning in result.report.warnings)


def test_samples_become_requests_that_the_servers_loader_runs(model, cli, server, tmp_path):
    np.savez(tmp_path / "a.npz", x=X.astype(np.float64), gain=2)
    (tmp_path / "b.txt").write_text("four")
    samples = ["--sample", tmp_path / "a.npz", "--sample", f"inputs={tmp_path / 'b.txt'}"]
    flags = ["-p", "pin_inputs(gain=2) serving", "--warm-up", "--server", server, *samples]
    status, printed = cli("rewrite", with_file(model, *FITTING), "-o", tmp_path / "out", *flags)
    assert status == 0, printed
    loaded = c_loader.Loaded(tmp_path / "out")
    first, second = (loaded.run(*request) for request in requests_in(tmp_path / "out"))
    np.testing.assert_allclose(first["y"], in_python(model, x=X, gain=2.0)["y"])
    assert second["outputs"].tolist() == [4]


def test_a_batch_writes_them_for_a_model_that_is_not_frozen(cli, tmp_path):
    save(tmp_path / "store/m/1", tf.sin)
    np.save(tmp_path / "x.npy", X)
    (tmp_path / "c.toml").write_text('[m]\nsamples = "x.npy"\nwarm_up = true\n')
    flags = ["--config", tmp_path / "c.toml", "--workers", 1]
    assert cli("batch", tmp_path / "store", "-o", tmp_path / "out", *flags)[0] == 0
    assert requests_in(tmp_path / "out/m/1") == [
        ("serving_default", {"x": tf.make_tensor_proto(X)})
    ]


def test_what_cannot_make_a_request_is_refused(model, tmp_path):
    whole, part = (graphwright.Check(samples=[s]) for s in ({"x": X, "gain": 1}, {"x": X}))
    with refused("INVALID_OPTION", "Check.samples="):
        rewrite(model, "serving", warm_up=True)
    with refused("INVALID_OPTION", "Only a SavedModel"):
        rewrite(model, "serving", warm_up=True, check=whole, output=tmp_path / "f.pb")
    with refused("INVALID_SAMPLE", "lacks 'gain'"):
        rewrite(model, "serving", warm_up=True, check=part)


@pytest.mark.parametrize("verify", ["auto", "off"])
def test_a_sample_that_the_model_fails_on_is_refused(tmp_path, verify):
    model = save(tmp_path, lambda x: tf.debugging.check_numerics(x, "bad"))
    check = graphwright.Check(samples=[{"x": X * np.inf}])
    with refused("INVALID_SAMPLE", "cannot be a warm-up request"):
        rewrite(model, "serving", warm_up=True, check=check, verify=verify)


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    module, folder = tf.Module(), tmp_path_factory.mktemp("awkward")
    module.total = tf.Variable(0.0)
    bodies = {
        "serving_default": lambda x: {"y": x + module.total},
        "sparse": lambda x: {"y": tf.sparse.from_dense(x), "z": -x},
        "ragged": lambda x: {"y": tf.RaggedTensor.from_tensor(x)},
        "silent": lambda x: {},
        "strict": lambda x: {"y": tf.debugging.check_numerics(x / 0, "bad")},
        "train": lambda x: {"y": module.total.assign_add(tf.reduce_sum(x))},
        "writes": lambda x: (tf.io.write_file(str(folder / "log"), "?"), {"y": -x})[1],
    }
    spec = tf.TensorSpec([None, 4], name="x")
    functions = {key: tf.function(body, [spec], autograph=False) for key, body in bodies.items()}
    tf.saved_model.save(module, folder, functions)
    return folder


@pytest.mark.parametrize("pipeline", ["", "serving"])
def test_only_signatures_that_answer_and_change_nothing_get_requests(awkward, tmp_path, pipeline):
    check = graphwright.Check(samples=[{"x": X}])
    report = rewrite(awkward, pipeline, warm_up=True, check=check, output=tmp_path / "out").report
    [(key, inputs)] = requests_in(tmp_path / "out")
    np.testing.assert_array_equal(c_loader.Loaded(tmp_path / "out").run(key, inputs)["y"], X)
    assert sum("has no warm-up request" in warning for warning in report.warnings) == 6
    assert not (awkward / "log").exists()


@pytest.mark.parametrize(
    ("log", "reason"),
    [
        (predict("sparse", x=X, output_filter=["z"]), None),
        (Log(), None),
        (predict("sparse", x=X), "not one dense tensor"),
        (predict("silent", x=X), "no outputs"),
        (predict(x=X, output_filter=["y", "y"]), "twice"),
    ],
)
def test_a_file_is_kept_just_if_the_server_can_answer_it(awkward, tmp_path, log, reason):
    result = rewrite(with_file(shutil.copytree(awkward, tmp_path / "in"), log), "inference")
    assert (FILE in result.model) == (reason is None)
    assert not reason or any(reason in warning for warning in result.report.warnings)


def test_a_sample_warms_each_signature_whose_shapes_it_fits(tmp_path):
    specs = {"serving_default": [None, 4], "three": [3, 4], "two": [2, 4]}
    traces = {
        key: tf.function(lambda x: {"y": -x}, [tf.TensorSpec(shape, name="x")], autograph=False)
        for key, shape in specs.items()
    }
    tf.saved_model.save(tf.Module(), tmp_path / "in", traces)
    check = graphwright.Check(samples=[{"x": X}])
    rewrite(tmp_path / "in", "serving", warm_up=True, check=check, output=tmp_path / "out")
    assert [key for key, _ in requests_in(tmp_path / "out")] == ["serving_default", "three"]


def test_defaults_are_spelled_out_and_an_input_that_is_an_output_is_refused(tmp_path):
    def make():
        x, gain = placeholder("x", (None, 4)), placeholder("gain", ())
        echo = {"x": x}
        return {"serving_default": ({"x": x, "gain": gain}, {"y": x * gain}), "echo": (echo, echo)}

    saved = parse_saved_model(str(model := save_v1(tmp_path / "in", make)))
    defaults = saved.meta_graphs[0].signature_def["serving_default"].defaults
    defaults["gain"].CopyFrom(tf.make_tensor_proto(2.0))
    (model / "saved_model.pb").write_bytes(saved.SerializeToString())
    check = graphwright.Check(samples=[{"x": X}])
    rewrite(model, "serving", warm_up=True, check=check, output=tmp_path / "out")
    [request] = requests_in(tmp_path / "out")
    np.testing.assert_array_equal(c_loader.Loaded(tmp_path / "out").run(*request)["y"], 2 * X)
    with pytest.raises(RuntimeError, match="both fed and fetched"):
        c_loader.Loaded(model).run("echo", {"x": tf.make_tensor_proto(X)})
