"""Models from TensorFlow 2.13, rewritten here and run on real installs of older versions."""

import json
import subprocess
import sys

import pytest
import tensorflow as tf
from tensorflow.python.framework.kernels import get_registered_kernels_for_op

from graphwright_rewriters.analysis.host_needs import NEWER_OPS
from graphwright_rewriters.isolation.allowlist import is_listed
from graphwright_rewriters.targets import Target
from tests.support.graphs import rewrite, sketch
from tests.support.installs import OLDER, SCRIPTS, assert_run_alike, python_of

OLDEST = python_of(f"tensorflow-{OLDER[0]}")
ATTENTION = {"batches of products fused", "softmaxes replaced"}
LIST_ATTRIBUTES = """
import json
from tensorflow.core.framework.op_def_pb2 import OpList
from tensorflow.python.client.pywrap_tf_session import TF_GetAllOpList, TF_GetBuffer
ops = OpList.FromString(TF_GetBuffer(TF_GetAllOpList())).op
print(json.dumps({op.name: [attr.name for attr in op.attr] for op in ops}))
"""
CONVERT_TO_INT8 = """
import sys, numpy as np, tensorflow as tf
converter = tf.lite.TFLiteConverter.from_saved_model(sys.argv[1])
converter.optimizations = [tf.lite.Optimize.DEFAULT]
samples = np.random.default_rng(0).normal(size=(4, 1, 6, 8)).astype(np.float32)
converter.representative_dataset = lambda: ([sample] for sample in samples)
converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
open(sys.argv[2], "wb").write(converter.convert())
"""


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keras2")
    subprocess.run([OLDEST, SCRIPTS / "export_keras2.py", folder], check=True)
    return {path.name: path for path in sorted(folder.iterdir()) if path.is_dir()}


@pytest.fixture(scope="module")
def pairs(originals, tmp_path_factory):
    folder, found = tmp_path_factory.mktemp("results"), []
    for name, original in originals.items():
        for result, pipeline in (
            ("inference", "inference"),
            ("serving", "serving"),
            ("constants", "serving(keep_constants=true)"),
            ("inference.pb", "inference"),
            ("serving.pb", "serving"),
        ):
            rewrite(original, pipeline, output=folder / f"{name} {result}")
            found.append((original, folder / f"{name} {result}"))
    return found


@pytest.mark.parametrize("onednn", "01")
@pytest.mark.parametrize("version", OLDER)
def test_every_result_runs_where_its_original_does(pairs, version, onednn):
    assert len(pairs) == 45
    assert_run_alike(python_of(f"tensorflow-{version}"), pairs, onednn)


@pytest.fixture(scope="module")
def for_x86(originals, tmp_path_factory):
    """By model and size of request, the result and what `use_onednn` did to it."""
    if obstacle := Target.named("x86").obstacle_here():
        pytest.skip(obstacle)
    folder, found = tmp_path_factory.mktemp("x86"), {}
    for name, original in originals.items():
        for size, pipeline in (("large", "serving"), ("small", "serving(input_elements=32)")):
            output = folder / f"{name} {size}"
            runs = rewrite(original, pipeline, target="x86", output=output).report.passes
            changes = {c.name for run in runs if run.name == "use_onednn" for c in run.changes}
            found[name, size] = output, changes
    return found


@pytest.mark.parametrize(
    ("name", "size", "changes"),
    [
        ("mobile", "large", {"convolutions fused", "swishes fused"}),
        ("mobile", "small", {"convolutions fused", "small ops kept on one thread"}),
        ("masked_transformer", "large", {*ATTENTION, "products fused", "layer norms fused"}),
        ("masked_transformer", "small", {*ATTENTION, "small ops kept on one thread"}),
    ],
)
def test_the_results_for_x86_have_onednns_kernels(for_x86, name, size, changes):
    assert changes <= for_x86[name, size][1]


@pytest.mark.parametrize("onednn", "01")
@pytest.mark.parametrize("version", OLDER)
def test_onednns_kernels_give_the_originals_answers(originals, for_x86, version, onednn):
    pairs = [(originals[name], result) for (name, _), (result, _) in for_x86.items()]
    assert_run_alike(python_of(f"tensorflow-{version}"), pairs, onednn)


def test_no_default_attribute_is_added_that_the_oldest_runtime_lacks():
    printed = subprocess.run([OLDEST, "-c", LIST_ATTRIBUTES], capture_output=True, check=True)
    known = {op: names for op, names in json.loads(printed.stdout).items() if is_listed(op)}
    graph_def = sketch(**{f"n{number}": op for number, op in enumerate(known)})
    for node in rewrite(graph_def, "add_default_attrs").model.node:
        assert set(node.attr) <= set(known[node.op]), node.op


@pytest.mark.parametrize("version", NEWER_OPS)
def test_inspect_knows_the_ops_that_an_older_release_lacks(version):
    def registered(python):
        printed = subprocess.run([python, "-c", LIST_ATTRIBUTES], capture_output=True, check=True)
        return json.loads(printed.stdout).keys()

    lacking = registered(sys.executable) - registered(python_of(f"tensorflow-{version}"))
    listed = {op for known, ops in NEWER_OPS.items() if known >= version for op in ops.split()}
    assert listed <= lacking
    assert not [op for op in lacking - listed if get_registered_kernels_for_op(op).kernel]


def test_an_lstm_still_converts_to_one_int8_kernel(originals, tmp_path):
    rewrite(originals["lstm"], "inference", output=tmp_path / "out", verify="require")
    converted = tmp_path / "lstm.tflite"
    subprocess.run([sys.executable, "-c", CONVERT_TO_INT8, tmp_path / "out", converted], check=True)
    kernels = {op["op_name"] for op in tf.lite.Interpreter(str(converted))._get_ops_details()}
    assert "UNIDIRECTIONAL_SEQUENCE_LSTM" in kernels
