import base64
import json
import shutil
import subprocess
import sys

import grpc
import numpy as np
import pytest
import tensorflow as tf
from google.rpc import error_details_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_status import rpc_status

import graphwright
from graphwright_protos.v1 import rewriter_pb2, rewriter_pb2_grpc
from tests.support.graphs import build, placeholder, refused, sketch


def model():
    two = tf.constant(2.0, name="two")
    tf.add(placeholder() * two, two, name="y")


GRAPH = build(model)


def test_the_server_gives_the_same_bytes_as_a_local_call(client):
    content = GRAPH.SerializeToString()
    remote, local = client.rewrite(content), graphwright.rewrite(content)
    assert remote.model == local.model != content
    assert remote.report.diff == local.report.diff


def test_a_message_comes_back_as_a_message_and_is_not_changed(client):
    size = len(GRAPH.node)
    result = client.rewrite(GRAPH, "prune clone_constants", outputs=["y"])
    assert (len(GRAPH.node), len(result.model.node)) == (size, size + 1)
    assert client.diff(GRAPH, result.model).added_count == 1
    assert client.inspect(GRAPH).likely_outputs[0].name == "y"
    assert "prune" in [info.name for info in client.passes().passes]


def test_a_100_mb_graph_needs_no_settings(client):
    weights = np.arange(25_000_000, dtype=np.float32)
    graph_def = build(lambda: tf.reduce_max(tf.constant(weights)))
    result = client.rewrite(graph_def)
    assert result.report.diff.before.bytes > 100_000_000
    assert result.model == graph_def


def test_bad_input_is_invalid_argument_with_a_stable_reason(server):
    request = rewriter_pb2.RewriteRequest()
    request.model.files.add(name="m.pb", content=sketch(a="Neg gone").SerializeToString())
    with grpc.insecure_channel(server) as channel, pytest.raises(grpc.RpcError) as caught:
        rewriter_pb2_grpc.RewriterStub(channel).Rewrite(request)
    info = error_details_pb2.ErrorInfo()
    rpc_status.from_call(caught.value).details[0].Unpack(info)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert (info.domain, info.reason) == ("graphwright", "MISSING_INPUT")
    assert "m.pb: Node 'a' reads 'gone'" in caught.value.details()


def test_an_error_about_a_very_long_name_still_arrives(client):
    with refused("MISSING_INPUT", "(?s)Node 'éé.*does not exist"):
        client.rewrite(sketch(**{"é" * 50_000: "Neg gone"}))


def test_health(server):
    with grpc.insecure_channel(server) as channel:
        for service in ("", "graphwright.v1.Rewriter"):
            request = health_pb2.HealthCheckRequest(service=service)
            answer = health_pb2_grpc.HealthStub(channel).Check(request)
            assert answer.status == answer.SERVING


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_lists_and_calls_the_service(server):
    def grpcurl(*arguments, request=""):
        command = ["grpcurl", "-plaintext", *arguments]
        return subprocess.run(command, input=request, capture_output=True, text=True, check=True)

    assert "graphwright.v1.Rewriter" in grpcurl(server, "list").stdout
    file = {"name": "m.pb", "content": base64.b64encode(GRAPH.SerializeToString()).decode()}
    request = json.dumps({"model": {"files": [file]}})
    answer = grpcurl("-d", "@", server, "graphwright.v1.Rewriter/Rewrite", request=request)
    assert json.loads(answer.stdout)["report"]["diff"]["added_count"] == 1


def test_the_client_side_never_imports_tensorflow(server, tmp_path):
    (tmp_path / "m.pb").write_bytes(GRAPH.SerializeToString())
    script = f"""
import contextlib, sys, graphwright
from graphwright._cli.main import main
assert graphwright.Client({server!r}).rewrite("m.pb").report.diff.added_count == 1
for arguments in (["--help"], ["rewrite", "m.pb", "-o", "out.pb", "--server", {server!r}]):
    with contextlib.suppress(SystemExit):
        main(arguments)
assert "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (tmp_path / "out.pb").exists()
