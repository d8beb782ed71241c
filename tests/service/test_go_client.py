"""The Go example, built from the protos alone, as a client of a real server."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
import tensorflow as tf

from graphwright._transport.releases import RELEASE_TRAILER
from graphwright_protos.v1 import rewriter_pb2, rewriter_pb2_grpc
from tests.support import saved_models
from tests.support.graphs import assert_close_answers, normal, of_x, v1
from tests.support.network import make_certificate, proxy
from tests.support.servers import server_process

ROOT = Path(__file__).parents[2]
DEBIAN_GOPATH = Path("/usr/share/gocode")
TOOLS = ("go", "gofmt", "protoc", "protoc-gen-go", "protoc-gen-go-grpc")
LIBRARIES = (
    "google.golang.org/genproto",
    "google.golang.org/grpc",
    "google.golang.org/protobuf",
    # Only golang-github-golang-protobuf-1-5-dev has this. With 1.3, gRPC panics on a response.
    "github.com/golang/protobuf/proto/registry.go",
)

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, TOOLS))
    or not all((DEBIAN_GOPATH / "src" / name).exists() for name in LIBRARIES),
    reason="needs Go, protoc with its Go plug-ins, and Debian's Go libraries for gRPC",
)


@pytest.fixture(scope="module")
def go_client(tmp_path_factory):
    """Runs the example, which is built in GOPATH mode so that nothing is downloaded."""
    gopath = tmp_path_factory.mktemp("go")
    source = gopath / "src/graphwright-client"
    source.mkdir(parents=True)
    for name in ("main.go", "generate.sh"):
        shutil.copy(ROOT / "examples/go" / name, source)
    (source.parents[1] / "protos").symlink_to(ROOT / "protos")
    environment = os.environ | {
        "GO111MODULE": "off",
        "GOPATH": f"{gopath}{os.pathsep}{DEBIAN_GOPATH}",
        "GOCACHE": str(gopath / "cache"),
        "CGO_ENABLED": "0",
    }
    for command in (["sh", "generate.sh"], ["go", "build"], ["go", "vet"]):
        subprocess.run(command, cwd=source, env=environment, check=True)
    assert not subprocess.check_output(["gofmt", "-d", source / "main.go"], text=True)

    def run(address, model, output, *flags):
        command = [source / source.name, "-server", address, "-output", output, *flags, model]
        return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)

    return run


def wasteful(x, weights):
    return tf.identity(tf.identity(x) @ weights) * (tf.constant(2.0) + tf.constant(1.0))


def test_a_graph_past_grpcs_default_limit_is_rewritten(go_client, server, tmp_path):
    before = of_x(lambda x: wasteful(x, saved_models.matrix(1100, 1000)), (None, 1100))
    (tmp_path / "in.pb").write_bytes(before.SerializeToString())
    done = go_client(server, tmp_path / "in.pb", tmp_path / "out.pb", "-pipeline", "serving")
    assert done.returncode == 0, done.stderr
    after = v1.GraphDef.FromString((tmp_path / "out.pb").read_bytes())
    assert after.ByteSize() > 4 << 20
    assert len(after.node) < len(before.node)
    assert done.stdout.startswith("VERDICT_EQUIVALENT: ")
    assert f"nodes: {len(before.node)} -> {len(after.node)}\n" in done.stdout
    assert_close_answers(before, after, x=normal(3, 1100))


def test_a_saved_model_is_rewritten(go_client, server, tmp_path):
    before = saved_models.save(tmp_path / "in", wasteful, weights=saved_models.matrix(4, 3))
    after = tmp_path / "out"
    done = go_client(server, before, after, "-pipeline", "serving")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("VERDICT_EQUIVALENT: ")
    nodes_before, nodes_after = map(int, done.stdout.split("nodes: ")[-1].split("->"))
    assert nodes_after < nodes_before
    assert saved_models.meta_graph(after).graph_def != saved_models.meta_graph(before).graph_def
    saved_models.assert_serves_alike(before, after, x=normal(3, 4))


@pytest.mark.parametrize(
    ("length", "flags", "reason"),
    [(-9, [], "MALFORMED_MODEL"), (None, ["-pipeline", "no_such_pass"], "UNKNOWN_PASS")],
)
def test_a_refusal_gives_its_reason(go_client, server, tmp_path, length, flags, reason):
    (tmp_path / "in.pb").write_bytes(of_x(tf.tanh).SerializeToString()[:length])
    done = go_client(server, tmp_path / "in.pb", tmp_path / "out.pb", *flags)
    assert done.returncode == 1
    assert done.stderr.startswith(f"{reason}: ")
    assert not (tmp_path / "out.pb").exists()


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_a_token_goes_only_over_tls(go_client, tmp_path, monkeypatch):
    cert, key = make_certificate(tmp_path, "server")
    (tokens := tmp_path / "tokens").write_text("a-secret-token\n")
    (model := tmp_path / "in.pb").write_bytes(of_x(tf.tanh).SerializeToString())
    monkeypatch.setenv("SSL_CERT_FILE", str(cert))
    with (
        server_process("--tls-cert", cert, "--tls-key", key, "--token-file", tokens) as running,
        proxy(running.address) as between,
    ):
        arguments = between.address, model, tmp_path / "out.pb", "-token-file", tokens
        assert (go_client(*arguments).returncode, between.sent) == (1, b"")
        done = go_client(*arguments, "-tls")
    assert done.returncode == 0, done.stderr


def test_a_name_that_leaves_the_output_is_refused(go_client, tmp_path):
    class Stray(rewriter_pb2_grpc.RewriterServicer):
        def Rewrite(self, request, context):  # noqa: N802
            context.set_trailing_metadata([RELEASE_TRAILER])
            return rewriter_pb2.RewriteResponse(model={"files": [{"name": "../stray"}]})

    (tmp_path / "in").mkdir()
    mock = grpc.server(ThreadPoolExecutor(1))
    rewriter_pb2_grpc.add_RewriterServicer_to_server(Stray(), mock)
    port = mock.add_insecure_port("127.0.0.1:0")
    mock.start()
    try:
        done = go_client(f"127.0.0.1:{port}", tmp_path / "in", tmp_path / "out")
    finally:
        mock.stop(None).wait()
    assert done.returncode == 1
    assert "not local" in done.stderr
    assert not (tmp_path / "stray").exists()
