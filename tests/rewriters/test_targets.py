"""What a target lets passes emit, where it is verified, and what `inspect` says of a host."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright_protos.v1.report_pb2 import Verification
from graphwright_rewriters.targets import Feature, Target
from tests.support.graphs import (
    EQUIVALENT,
    assert_same_answers,
    of_x,
    ops,
    refused,
    rewrite,
    sketch,
    weights,
)
from tests.support.saved_models import assert_serves_alike, matrix, save

needs_x86 = pytest.mark.skipif(
    Target.named("x86").obstacle_here() is not None, reason="this processor lacks AVX2"
)


def chain(x):
    return tf.tanh(x * 2 + 1) * tf.sigmoid(x) - tf.exp(-x)


def layer(x):
    return tf.nn.bias_add(tf.matmul(x, weights(4, 4)), weights(4))


def needs(client, model):
    inspection = client.inspect(model)
    return inspection.least_target, {need.what: list(need.nodes) for need in inspection.needs}


@pytest.mark.parametrize(
    "text", ["portable", "x86", "x86-vnni", "x86-bf16+xla", "gpu", " Portable + XLA"]
)
def test_a_target_is_spelled_as_it_was_given(text):
    assert str(Target.parse(text)) == text.replace(" ", "").lower()


@pytest.mark.parametrize("text", ["x68", "", "+xla", "xla", "litert", "x86+xla+xla"])
def test_an_unknown_target_lists_the_known_ones(text):
    with refused("INVALID_OPTION", "Choose among portable, x86, .*host"):
        Target.parse(text)


@needs_x86
def test_the_host_is_no_more_than_onednn_may_use(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert str(Target.parse("host+xla")) == "x86+xla"
    assert "int8 instructions" in Target.parse("x86-vnni").obstacle_here()
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "SSE41")
    assert not Target.parse("host").has(Feature.ONEDNN)


@pytest.mark.parametrize(
    "variables",
    [
        {"ONEDNN_MAX_CPU_ISA": "avx2_vnni"},
        {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_VNNI"},
        {"DNNL_MAX_CPU_ISA": "AVX512_CORE"},
        {"ONEDNN_MAX_CPU_ISA": "ALL", "DNNL_MAX_CPU_ISA": "AVX2"},
    ],
    ids=lambda variables: " ".join(map("=".join, variables.items())),
)
@needs_x86
def test_the_host_has_the_instructions_that_onednn_says_it_uses(variables, monkeypatch):
    for name, value in {"CUDA_VISIBLE_DEVICES": "", "ONEDNN_MAX_CPU_ISA": "", **variables}.items():
        monkeypatch.setenv(name, value)
    environment = os.environ | {"ONEDNN_VERBOSE": "1", "TF_ENABLE_ONEDNN_OPTS": "1"}
    command = [sys.executable, "-c", "import tensorflow as tf; tf.nn.softmax([[1.0, 2.0]])"]
    printed = subprocess.run(command, env=environment, capture_output=True, text=True).stdout
    [isa] = re.findall(r"info,cpu,isa:(.*)", printed)
    has_int8 = "DL Boost" in isa or "AVX10" in isa or "AVX 10" in isa
    has_bfloat16 = has_int8 and "AVX2" not in isa and re.search(r"bfloat16|AVX ?10", isa)
    assert str(Target.parse("host")) == "x86" + ("-bf16" if has_bfloat16 else "-vnni" * has_int8)


def test_naming_xlas_pass_asks_for_xla_unless_a_target_was_chosen():
    graph_def = of_x(chain)
    asked = rewrite(graph_def, "compile_with_xla")
    assert asked.report.target == "portable+xla" and asked.model.library.function
    chosen = rewrite(graph_def, "compile_with_xla", target="portable")
    assert chosen.report.target == "portable" and chosen.model == graph_def
    assert chosen.report.warnings == [
        "compile_with_xla was left out, since the target portable does not offer XLA."
    ]


def test_a_result_for_a_gpu_has_no_cpu_kernel_and_is_not_called_verified():
    graph_def = of_x(layer)
    assert "_FusedMatMul" in ops(rewrite(graph_def, "serving").model)
    result = rewrite(graph_def, "serving", target="gpu", verify="auto")
    assert "_FusedMatMul" not in ops(result.model)
    assert result.report.verification.verdict == Verification.VERDICT_NOT_VERIFIED
    assert "needs a GPU" in result.report.verification.reason
    assert_same_answers(graph_def, result.model, "y:0", x=matrix(2, 4))
    with pytest.raises(graphwright.NotVerifiedError, match="needs a GPU"):
        rewrite(graph_def, "serving", target="gpu", verify="require")


def test_a_lossy_result_for_a_gpu_still_has_its_error_measured():
    pipeline = "quantize_weights(minimum_size=16)"
    verdict = rewrite(of_x(layer), pipeline, target="gpu", verify="auto").report.verification
    assert verdict.verdict == Verification.VERDICT_NOT_VERIFIED and "agreed" not in verdict.reason
    assert 0 < verdict.accuracy.outputs[0].max_relative_error < 0.05


def test_a_wrong_model_is_different_whatever_its_target():
    verdict = graphwright.verify(of_x(tf.tanh), of_x(tf.sigmoid), target="gpu")
    assert verdict.verdict == Verification.VERDICT_DIFFERENT


def test_no_pass_may_add_an_op_that_the_target_lacks():
    pipeline = "rename_op(old_op_name=Softmax, new_op_name=_MklSoftmax)"
    with refused("INVALID_OPTION", "adds the op _MklSoftmax.*such as x86"):
        rewrite(of_x(tf.nn.softmax), pipeline, verify="off")
    result = rewrite(of_x(tf.nn.softmax), pipeline, verify="off", target="x86")
    assert "_MklSoftmax" in ops(result.model)


def test_no_pass_may_add_an_op_that_the_oldest_tensorflow_of_the_target_lacks():
    def renamed(op, target, **others):
        pipeline = f"rename_op(old_op_name=AddN, new_op_name={op})"
        inputs = "x" if op == "CheckPinned" else "x x x"
        graph_def = sketch(x="Placeholder", y=f"AddN {inputs}", **others)
        graph_def.node[1].attr["Thost_inputs"].list.type.extend([tf.float32.as_datatype_enum] * 3)
        return ops(rewrite(graph_def, pipeline, verify="off", target=target).model)

    with refused("INVALID_OPTION", r"adds the op FFTND.*newer than 2\.13.*\. Leave out"):
        renamed("FFTND", "x86")
    assert "FFTND" in renamed("FFTND", "x86-vnni")
    with refused("INVALID_OPTION", r"newer than 2\.16.*such as x86-vnni"):
        renamed("_QuantizedMatMul", "x86")
    assert "_QuantizedMatMul" in renamed("_QuantizedMatMul", "x86-vnni")
    with refused("INVALID_OPTION", r"newer than 2\.17"):
        renamed("CheckPinned", "x86-bf16")
    assert "FFTND" in renamed("FFTND", "portable", z="CheckPinned x")


def test_no_pass_may_give_a_kernel_a_type_that_the_target_lacks():
    graph_def = of_x(lambda x: tf.nn.softmax(tf.cast(x, tf.bfloat16)))
    pipeline = "rename_op(old_op_name=Softmax, new_op_name=_MklSoftmax)"
    with refused("INVALID_OPTION", "bfloat16 instructions.*such as x86-bf16"):
        rewrite(graph_def, pipeline, verify="off", target="x86-vnni")
    assert "_MklSoftmax" in ops(rewrite(graph_def, pipeline, verify="off", target="x86-bf16").model)


def test_inspect_finds_the_needs_in_the_attributes_of_onednns_kernels(client):
    graph_def = sketch(x="Placeholder", int8="_QuantizedMatMul x", mixed="_QuantizedMatMul x")
    graph_def.node[-1].attr["Tout"].type = tf.bfloat16.as_datatype_enum
    swish = {"fused_ops": {"list": {"s": [b"BiasAdd", b"_FusedHardSwish"]}}}
    graph_def.node.add(name="conv", op="_MklNativeFusedConv2D", input=["x"], attr=swish)
    assert needs(client, graph_def) == (
        "x86-bf16",
        {
            "oneDNN on x86-64 Linux with AVX2": ["int8", "mixed", "conv"],
            "a processor with int8 instructions (VNNI)": ["int8", "mixed"],
            "a processor with bfloat16 instructions": ["mixed"],
            "a TensorFlow that is newer than 2.16": ["int8", "mixed"],
            "a TensorFlow that is newer than 2.15": ["conv"],
        },
    )


def test_a_tflite_file_has_a_target_of_its_own(tmp_path):
    with refused("INVALID_OPTION", r"cannot have the target portable\+xla"):
        graphwright.rewrite(of_x(layer), output=tmp_path / "m.tflite", target="portable+xla")


@needs_x86
@pytest.mark.parametrize("pipeline", ["serving", "training", ""])
def test_a_saved_model_records_its_target_and_still_serves(pipeline, tmp_path, client):
    original = save(tmp_path / "in", lambda x, w: tf.nn.relu(x @ w), w=matrix(4, 4))
    report = client.rewrite(original, pipeline, target="x86", output=tmp_path / "out").report
    assert (report.target, report.verification.verdict) == ("x86", EQUIVALENT)
    assert client.inspect(tmp_path / "out").recorded_target == "x86"
    assert not client.inspect(original).recorded_target
    assert_serves_alike(original, tmp_path / "out", x=matrix(3, 4))


def test_a_record_outlasts_later_rewrites_until_another_target_is_chosen(client):
    made = rewrite(of_x(layer), "", target="x86", verify="off").model
    for chosen, recorded in [({}, "x86"), ({"target": "gpu"}, "gpu"), ({"target": "portable"}, "")]:
        later = rewrite(made, "serving", verify="off", **chosen).model
        assert client.inspect(later).recorded_target == recorded
        assert later.SerializeToString().count(b"_graphwright_target") == bool(recorded)


def test_inspect_tells_what_any_model_needs(client, cli, tmp_path):
    assert needs(client, of_x(layer)) == ("portable", {})
    compiled = of_x(tf.function(chain, jit_compile=True))
    assert needs(client, compiled) == ("portable+xla", {"XLA": ["PartitionedCall"]})

    def awkward(x):
        with tf.device("/gpu:0"):
            pooled = tf.nn.max_pool2d(x, 2, 2, "SAME", data_format="NCHW", name="pool")
        return tf.raw_ops.Conv(
            input=pooled, filter=np.ones((1, 1, 2, 1), "f"), strides=[1] * 4, padding="SAME"
        )

    graph_def = of_x(awkward, (1, 3, 4, 4))
    graph_def.node.add(name="own", op="MyOwnOp")
    graph_def.node.add(name="low", op="_MklSoftmax", input=["x"], attr={"T": {"type": 14}})
    least, found = needs(client, graph_def)
    assert least == "x86-bf16"
    assert found == {
        "oneDNN switched on, or a GPU, for channels-first images": ["pool"],
        "a GPU, unless the session allows soft placement": ["pool"],
        "a TensorFlow that is newer than 2.13": ["Conv"],
        "the library that defines the op MyOwnOp": ["own"],
        "oneDNN on x86-64 Linux with AVX2": ["low"],
        "a processor with bfloat16 instructions": ["low"],
    }
    (path := tmp_path / "compiled.pb").write_bytes(compiled.SerializeToString())
    status, printed = cli("inspect", path)
    assert status == 0 and "portable+xla" in printed and "XLA, for 1 node" in printed
