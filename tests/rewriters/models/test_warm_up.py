"""TensorFlow Serving's warm-up file. Its messages are declared here as the server declares them."""

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

import graphwright
from tests import c_loader
from tests.graphs import placeholder, refused, rewrite
from tests.saved_models import in_python, matrix, save, save_v1

FILE = "assets.extra/tf_serving_warmup_requests"
X = matrix(3, 4)
# For each message, its fields: a name, a number, and a type. A list of one type is repeated.
_MESSAGES = {
    "Spec": [("signature_name", 3, None)],
    "Entry": [("key", 1, None), ("value", 2, ".tensorflow.TensorProto")],
    "Predict": [("model_spec", 1, "Spec"), ("inputs", 2, ["Entry"]), ("output_filter", 3, [None])],
    "Examples": [("examples", 1, [None])],
    "Input": [("example_list", 1, "Examples")],
    "Regress": [("model_spec", 1, "Spec"), ("input", 2, "Input")],
    "Task": [("model_spec", 1, "Spec"), ("method_name", 2, None)],
    "Multi": [("tasks", 1, ["Task"]), ("input", 2, "Input")],
    **{f"{kind}Log": [("request", 1, kind)] for kind in ("Predict", "Regress", "Multi")},
    "Log": [("regress", 3, "RegressLog"), ("multi", 4, "MultiLog"), ("predict", 6, "PredictLog")],
}


def _log_type():
    needs = ["tensorflow/core/framework/tensor.proto"]
    file = descriptor_pb2.FileDescriptorProto(name="w.proto", package="w", dependency=needs)
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field, number, given in fields:
            kind, label = (given[0], 3) if isinstance(given, list) else (given, 1)
            typed = {"type": 11, "type_name": kind} if kind else {"type": 9}
            message.field.add(name=field, number=number, label=label, **typed)
    pool = descriptor_pool.Default()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("w.Log"))


Log = _log_type()


def predict(signature="", output_filter=(), **inputs):
    entries = [{"key": key, "value": tf.make_tensor_proto(value)} for key, value in inputs.items()]
    spec = {"signature_name": signature}
    request = {"model_spec": spec, "inputs": entries, "output_filter": output_filter}
    return Log(predict={"request": request})


def with_file(folder, *logs):
    (folder / FILE).parent.mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(folder / FILE)) as writer:
        for log in logs:
            writer.write(log.SerializeToString())
    return folder


def requests_in(folder):
    records = tf.data.TFRecordDataset(str(folder / FILE)).as_numpy_iterator()
    found = (Log.FromString(record).predict.request for record in records)
    return [(r.model_spec.signature_name, {e.key: e.value for e in r.inputs}) for r in found]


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
    "input": {"example_list": {"examples": [""]}},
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
    with refused("INVALID_OPTION", "--sample"):
        rewrite(model, "serving", warm_up=True)
    with refused("INVALID_OPTION", "Only a SavedModel"):
        rewrite(model, "serving", warm_up=True, check=whole, output=tmp_path / "f.pb")
    with refused("INVALID_SAMPLE", "lacks 'gain'"):
        rewrite(model, "serving", warm_up=True, check=part)


def test_a_sample_that_the_model_fails_on_is_refused(tmp_path):
    model = save(tmp_path, lambda x: tf.debugging.check_numerics(x, "bad"))
    check = graphwright.Check(samples=[{"x": X * np.inf}])
    with refused("INVALID_SAMPLE", "cannot be a warm-up request"):
        rewrite(model, "serving", warm_up=True, check=check, verify="auto")
