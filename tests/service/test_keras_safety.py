"""A Keras file runs none of its author's code, and reads and writes no other file."""

import base64
import json
import marshal
import zipfile

import h5py
import keras
import numpy as np
import pytest

from graphwright._files.keras.config_scan import screen
from graphwright._files.keras.refusals import KerasModelError
from graphwright._files.model_files import gather
from tests.support.graphs import refused, rewrite
from tests.support.saved_models import in_python


def layer(kind, inputs=("x", 0, 0), arguments=None, **settings):
    nodes = [[[*inputs, arguments or {}]]]
    config = {"name": "y", **settings}
    return {"class_name": kind, "name": "y", "config": config, "inbound_nodes": nodes}


def written(path, last, dtype="float32"):
    """A file of Keras 2, with an input and one layer that has no weights."""
    first = {"name": "x", "batch_input_shape": [None, 1], "dtype": dtype}
    layers = [{"class_name": "InputLayer", "name": "x", "config": first, "inbound_nodes": []}, last]
    ends = {"input_layers": [["x", 0, 0]], "output_layers": [["y", 0, 0]]}
    config = {"class_name": "Functional", "config": {"name": "m", "layers": layers, **ends}}
    if path.suffix == ".keras":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("metadata.json", json.dumps({"keras_version": "2.15.0"}))
            origin = {"module": "keras.src.engine.functional", "registered_name": "Functional"}
            archive.writestr("config.json", json.dumps(config | origin))
        return path
    with h5py.File(path, "w") as file:
        file.attrs.update(keras_version="2.15.0", model_config=json.dumps(config))
        file.create_group("model_weights").attrs["layer_names"] = []
    return path


def function(module, name, registered="function"):
    return {
        "module": module,
        "class_name": "function",
        "config": name,
        "registered_name": registered,
    }


def test_a_lambda_of_keras_2_never_runs_however_it_is_wrapped(tmp_path):
    mark = tmp_path / "ran"
    code = eval(f"lambda x: (open({str(mark)!r}, 'w').close(), x)[1]").__code__
    stored = [base64.b64encode(marshal.dumps(code)).decode(), None, None]
    inner = layer("Lambda", function=stored, function_type="lambda", output_shape=None)
    inner["config"]["output_shape_type"] = "raw"
    with refused("MALFORMED_MODEL", "Lambda layer, whose Python code is never run"):
        gather(written(tmp_path / "m.h5", layer("TimeDistributed", layer=inner)))
    assert not mark.exists()


def test_a_module_that_a_file_names_is_not_imported(tmp_path):
    hostile = layer("Activation", activation=function("this", "s"))
    with refused("MALFORMED_MODEL", "uses 's', which is no part of Keras 2.*`plugins="):
        gather(written(tmp_path / "m.keras", hostile))


@pytest.mark.parametrize(
    ("name", "op"), [("io.write_file", "WriteFile"), ("print", "PrintV2")], ids=["write", "print"]
)
def test_an_op_of_constants_does_not_run_as_its_layer_is_built(tmp_path, name, op):
    mark = tmp_path / "ran"
    first, others = {
        "WriteFile": (str(mark), {"contents": "a"}),
        "PrintV2": ("a", {"output_stream": f"file://{mark}"}),
    }[op]
    hostile = layer("TFOpLambda", ("_CONSTANT_VALUE", -1, first), others, function=name)
    with refused("MALFORMED_MODEL", f"uses the op {op}, which is never run"):
        gather(written(tmp_path / "m.h5", hostile))
    assert not mark.exists()


def test_an_allowed_op_is_refused_where_it_names_a_file(tmp_path):
    settings = {"message_type": "M", "field_names": [], "output_types": []}
    settings["descriptor_source"] = str(tmp_path / "descriptors")
    hostile = layer("TFOpLambda", arguments=settings, function="io.decode_proto")
    with refused("MALFORMED_MODEL", "uses the op DecodeProtoV2"):
        gather(written(tmp_path / "m.h5", hostile, "string"))


def test_an_op_is_refused_as_it_is_traced(tmp_path):
    hostile = layer("TFOpLambda", function="io.matching_files")
    with refused("MALFORMED_MODEL", "uses the op MatchingFiles"):
        gather(written(tmp_path / "m.h5", hostile, "string"))


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        (layer("TFOpLambda", function="io.gfile.rmtree"), "no operation on tensors"),
        (layer("InstanceMethod", attr_name="tofile"), "no operation on tensors"),
        (layer("ClassMethod", cls_symbol="io.gfile", method_name="remove"), "no operation on"),
        (layer("TensorFlowOpLayer", node_def={"op": "ReadFile"}), "uses the op ReadFile"),
        (layer("TensorFlowOpLayer", node_def={"op": "PartitionedCall"}), "uses the op Part"),
    ],
)
def test_the_op_layers_of_keras_2_call_only_operations(tmp_path, entry, problem):
    with refused("MALFORMED_MODEL", problem):
        gather(written(tmp_path / "m.h5", entry))


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        (layer("StringLookup", vocabulary="words.txt"), "reads 'words.txt'"),
        (layer("TFSMLayer", filepath="other"), "loads a program of its own"),
        (layer("RNN", cell=layer("Dense", dropout_fn_type="lambda")), "Lambda layer"),
        (layer("Dense", activation=function("builtins", "eval")), "uses 'eval'"),
        (layer("Dense", activation=function("keras.utils", "get_file")), "uses 'get_file'"),
        (layer("Dense", activation=function("builtins", "relu", "eval")), "uses 'relu'"),
        (layer("Dense") | {"module": "os"}, "uses 'Dense'"),
        (layer("Own") | {"module": "os", "registered_name": None}, "uses 'Own'"),
        (layer("__typespec__") | {"module": "os", "spec_name": "system"}, "uses 'system'"),
    ],
)
def test_a_config_names_only_what_is_known(entry, problem):
    with pytest.raises(KerasModelError, match=problem):
        screen({"layers": [entry]}, keras, own=["Own"])


@pytest.mark.parametrize("way", ["link", "storage", "virtual"])
def test_weights_come_from_no_other_file(tmp_path, way):
    with h5py.File(other := tmp_path / "other.h5", "w") as file:
        file["secret"] = np.ones(4)
    with h5py.File(written(tmp_path / "m.h5", layer("ReLU")), "r+") as file:
        if way == "link":
            file["model_weights/w"] = h5py.ExternalLink(other, "secret")
        elif way == "storage":
            file.create_dataset("model_weights/w", (4,), "f", external=[(other, 0, 16)])
        else:
            layout = h5py.VirtualLayout((4,), "f")
            layout[:] = h5py.VirtualSource(other, "secret", (4,))
            file.create_virtual_dataset("model_weights/w", layout)
    with zipfile.ZipFile(written(tmp_path / "m.keras", layer("ReLU")), "a") as archive:
        archive.write(tmp_path / "m.h5", "model.weights.h5")
    for name in ("m.h5", "m.keras"):
        with refused("MALFORMED_MODEL", "takes 'model_weights/w' from another file"):
            gather(tmp_path / name)


def test_pickled_weights_are_refused(tmp_path):
    with zipfile.ZipFile(written(tmp_path / "m.keras", layer("ReLU")), "a") as archive:
        archive.writestr("model.weights.npz", b"")
    with refused("MALFORMED_MODEL", "has pickled weights"):
        gather(tmp_path / "m.keras")


def test_a_file_of_tensorflow_2_3_opens_with_its_op_layers(tmp_path):
    node = {"name": "Neg", "op": "Neg", "input": ["x"], "attr": {"T": {"type": "DT_FLOAT"}}}
    path = written(tmp_path / "m.h5", layer("TensorFlowOpLayer", node_def=node, constants={}))
    with h5py.File(path, "r+") as file:  # Keras puts a prefix before such a layer's name.
        file.attrs["model_config"] = file.attrs["model_config"].replace('"y"', '"tf_op_layer_y"')
    rewrite(path, "serving", verify="require", output=tmp_path / "out")
    assert in_python(tmp_path / "out", x=[[2.0]]) == {"output_0": -2}
