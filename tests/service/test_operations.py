"""A server under faults and load. Every process that is killed here was started here."""

import json
import random
import shutil
import signal
import subprocess
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest
import tensorflow as tf
from google.protobuf import text_format
from grpc_health.v1 import health_pb2, health_pb2_grpc

import graphwright
from graphwright import Check, Client, Connection
from graphwright_protos.v1 import rewriter_pb2 as messages
from graphwright_protos.v1.rewriter_pb2_grpc import RewriterStub
from graphwright_rewriters.options import Options
from tests.support.graphs import EQUIVALENT, NOT_VERIFIED, endless, of_x, rewrite_here, sketch, v1
from tests.support.random_graphs import random_graph
from tests.support.servers import server_process, wait_until

SMALL = of_x(tf.tanh)
ENDLESS = of_x(endless)


def answers(address, nonce=0):
    with Client(address) as client:
        return client.rewrite(of_x(lambda x: x + nonce), verify="off").report.diff.identical


def health_of(address):
    with grpc.insecure_channel(address) as channel:
        return health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="module")
def small(folder):
    """One worker, no queue, and small limits."""
    (folder / "tmp").mkdir()
    flags = [
        "--queue",
        0,
        "--worker-memory",
        2000,
        "--max-request",
        64,
        "--health-listen",
        "127.0.0.1:0",
    ]
    with (
        (folder / "log").open("w") as log,
        server_process(*flags, stderr=log, TMPDIR=str(folder / "tmp")) as running,
    ):
        yield running


def is_running(server, count=1):
    return lambda: server.metric("running_requests") == count


def assert_unharmed(server, folder):
    wait_until(is_running(server, 0))
    assert answers(server.address, random.random())
    assert health_of(server.address) == health_pb2.HealthCheckResponse.SERVING
    assert len(server.workers()) == len(list((folder / "tmp").iterdir())) == 1


def are_gone(processes):
    return lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes)


def test_100_equal_requests_are_rewritten_once_even_with_no_queue(small):
    misses = small.metric("cache_lookups_total", result="miss")
    content = random_graph(1).SerializeToString()
    with Client(small.address) as client, ThreadPoolExecutor(100) as threads:
        results = set(threads.map(lambda _: client.rewrite(content).model, range(100)))
        assert len(results) == 1
        assert small.metric("cache_lookups_total", result="miss") == misses + 1
        client.rewrite(content, "prune", verify="off")
    assert small.metric("cache_lookups_total", result="miss") == misses + 2


def test_a_full_queue_is_refused_and_a_client_waits_it_out(small, folder):
    with Client(small.address) as client, ThreadPoolExecutor(2) as threads:
        slow = threads.submit(client.rewrite, ENDLESS, check=Check(max_seconds=4))
        wait_until(is_running(small))
        with (
            grpc.insecure_channel(small.address) as channel,
            pytest.raises(grpc.RpcError) as caught,
        ):
            RewriterStub(channel).ListPasses(messages.ListPassesRequest())
        assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert answers(small.address, 1)
        assert slow.result().report.verification.verdict == NOT_VERIFIED
    assert_unharmed(small, folder)


@pytest.mark.parametrize("fault", ["aborted", "deadline"])
def test_stopped_work_fails_one_request_and_leaves_nothing_behind(small, folder, fault):
    [worker] = small.workers()
    family = [worker, *small.checkers()]
    connection = Connection(timeout=2 if fault == "deadline" else None)
    with Client(small.address, connection) as client, ThreadPoolExecutor(1) as threads:
        call = threads.submit(client.rewrite, ENDLESS)
        wait_until(is_running(small))
        if fault == "aborted":
            worker.send_signal(signal.SIGABRT)
        assert (
            call.exception().reason
            == {"aborted": "WORKER_CRASHED", "deadline": "DEADLINE_EXCEEDED"}[fault]
        )
    wait_until(are_gone(family))
    assert_unharmed(small, folder)


@pytest.mark.parametrize("kills", [2, 3])
def test_work_whose_worker_is_killed_starts_again_but_only_twice(small, folder, kills):
    replaced = small.metric("workers_replaced_total")
    with Client(small.address) as client, ThreadPoolExecutor(1) as threads:
        call = threads.submit(client.rewrite, ENDLESS, check=Check(max_seconds=3))
        for count in range(kills):
            wait_until(lambda n=count: small.metric("workers_replaced_total") == replaced + n)
            wait_until(lambda: is_running(small)() and small.workers())
            small.workers()[0].kill()
        assert call.result().model if kills == 2 else call.exception().reason == "WORKER_CRASHED"
    assert_unharmed(small, folder)


def test_a_killed_fork_server_is_replaced_with_all_that_it_forked(small, folder):
    [worker] = small.workers()
    worker.parent().kill()
    wait_until(are_gone([worker]))
    assert_unharmed(small, folder)


def test_requests_with_the_same_checksum_get_their_own_answers(small):
    graphs = [sketch(**{name: "NoOp"}) for name in ("plumless", "buckeroo")]
    assert len({zlib.crc32(graph.SerializeToString()) for graph in graphs}) == 1
    with Client(small.address) as client:
        assert [client.rewrite(graph, "", verify="off").model for graph in graphs] == graphs


def test_the_cache_tells_targets_apart(small):
    hits, targets = small.metric("cache_lookups_total", result="hit"), ["portable", "gpu"] * 2
    with Client(small.address) as client:
        results = [client.rewrite(SMALL, target=target, verify="off") for target in targets]
    assert [result.report.target for result in results] == targets
    assert small.metric("cache_lookups_total", result="hit") == hits + 2


def test_a_request_past_the_memory_cap_fails_alone(small, folder):
    # Three million small nodes are 50 MB, and gigabytes once parsed.
    node = v1.GraphDef(node=[{"name": "n", "op": "A", "attr": {"a": {}}}]).SerializeToString()
    with Client(small.address) as client, pytest.raises(graphwright.LimitError) as caught:
        client.rewrite(node * 3_000_000)
    assert caught.value.reason == "MEMORY_EXCEEDED"
    assert_unharmed(small, folder)


def test_a_checkers_memory_counts_against_the_cap_and_its_verdict_is_not_cached(small, folder):
    # The worker and the checker would each fit by themselves.
    greedy = of_x(lambda x: x + tf.reduce_sum(tf.cumsum(tf.fill([210_000_000], x[0, 0]))))
    misses = small.metric("cache_lookups_total", result="miss")
    with Client(small.address) as client:
        for _ in range(2):
            found = client.rewrite(greedy, "prune").report.verification
            assert (found.verdict, found.interrupted) == (NOT_VERIFIED, True)
        assert client.verify(SMALL, SMALL).verdict == EQUIVALENT
    assert small.metric("cache_lookups_total", result="miss") == misses + 3
    assert_unharmed(small, folder)


def test_broken_uploads_are_refused_or_forgotten(small, folder):
    def upload(size, *chunks, then=None):
        request = messages.InspectRequest(model={"files": [{"name": "m", "size": size}]})
        yield messages.StreamRequest(inspect=request)
        yield from (messages.StreamRequest(chunk=chunk) for chunk in chunks)
        if then:
            then.wait(30)

    good = messages.Chunk(data=b"abc", crc32=zlib.crc32(b"abc"))
    with grpc.insecure_channel(small.address) as channel:
        stream = RewriterStub(channel).Stream
        for parts, words in (
            (upload(3, messages.Chunk(data=b"abd", crc32=good.crc32)), "damaged"),
            (upload(9, good), "after 3 of 9"),
            (upload(1 << 40), "limit"),
        ):
            with pytest.raises(grpc.RpcError, match=words):
                list(stream(parts))
        received, release = small.metric("received_bytes_total"), threading.Event()
        ended = small.metric("requests_total", rpc="Stream")
        vanishing = stream(upload(60 << 20, good, then=release))
        wait_until(lambda: small.metric("received_bytes_total") > received)
        vanishing.cancel()
        release.set()
    # gRPC may show the server the stream's end before the cancellation, so either outcome is right.
    wait_until(lambda: small.metric("requests_total", rpc="Stream") > ended)
    assert_unharmed(small, folder)


def test_limits_are_listed_and_held(small):
    with Client(small.address) as client:
        assert client.limits().max_request_bytes == 64 << 20
        with pytest.raises(graphwright.LimitError, match="limit is 67,108,864"):
            client.inspect(bytes(65 << 20))


def test_large_models_stream_both_ways_with_progress(small):
    graph_def = of_x(lambda x: x + tf.reduce_sum(np.arange(3e6, dtype=np.float32)))
    streams, stages = small.metric("requests_total", rpc="Stream", outcome="OK"), []
    with Client(small.address) as client:
        assert client.rewrite(graph_def, verify="off").model == graph_def
        assert client.diff(graph_def, graph_def).identical
        options = Options(pipeline="prune", verify="off")
        client._backend.rewrite({"m": SMALL.SerializeToString()}, options, stages.append)
    assert stages == ["upload", "load", "prune", "save", "diff", "download"]
    wait_until(lambda: small.metric("requests_total", rpc="Stream", outcome="OK") == streams + 3)


def test_mutated_models_and_pipelines_give_only_clean_errors(small):
    rng = random.Random(0)

    def mutated(content):
        content = bytearray(content)
        for _ in range(rng.randint(1, 3)):
            place = rng.randrange(len(content))
            content[place : place + rng.randint(0, 2)] = rng.choice(
                [rng.randbytes(1), content[place - 3 : place]]
            )
        return bytes(content)

    graphs = [random_graph(seed) for seed in (2, 5)]
    models = [g.SerializeToString() for g in graphs] + [
        text_format.MessageToString(graphs[0]).encode()
    ]
    pipeline = 'pin_inputs(value="training=true") clone_constants(max_elements=3) inference'
    with Client(small.address) as client:
        for _ in range(300):
            model, text = (
                rng.choice(models),
                rng.choice(["inference", "training", "lower_to_corert"]),
            )
            if rng.random() < 0.2:
                text = mutated(pipeline.encode()).decode(errors="replace")
            else:
                model = mutated(model)
            try:
                client.rewrite(model, text, verify="off")
            except graphwright.GraphwrightError as error:
                assert isinstance(error, graphwright.InvalidInputError), (text, str(error))


def test_the_log_is_json_and_names_each_request(small, folder):
    with grpc.insecure_channel(small.address) as channel:
        call = RewriterStub(channel).GetLimits.with_call(
            messages.GetLimitsRequest(), metadata=[("x-request-id", 'my "id"')]
        )[1]
    assert dict(call.trailing_metadata())["x-request-id"] == 'my "id"'
    entries = [json.loads(line) for line in (folder / "log").read_text().splitlines()]
    assert (entries[-1]["request_id"], entries[-1]["outcome"]) == ('my "id"', "OK")


def test_calls_take_turns_among_replicas(small, server):
    before = small.metric("requests_total", rpc="GetLimits")
    with Client(f"{small.address},{server}") as client:
        wait_until(lambda: len({client.limits().max_request_bytes for _ in range(2)}) == 2)
    assert small.metric("requests_total", rpc="GetLimits") > before


def test_sigterm_lets_a_request_finish_and_a_client_outlives_the_restart(small, folder):
    family = psutil.Process(small.process.pid).children(recursive=True)
    with Client(small.address) as client, ThreadPoolExecutor(1) as threads:
        call = threads.submit(client.rewrite, ENDLESS, check=Check(max_seconds=5))
        wait_until(is_running(small))
        small.process.terminate()
        wait_until(
            lambda: health_of(small.others["health"]) == health_pb2.HealthCheckResponse.NOT_SERVING
        )
        assert call.result().model
        assert small.process.wait(60) == 0
        wait_until(are_gone(family))
        with server_process(
            "--max-seconds", 2, listen=small.address, TMPDIR=str(folder / "tmp")
        ) as again:
            assert client.inspect(SMALL).totals.nodes == 3
            with pytest.raises(graphwright.LimitError, match="limit of 2 s"):
                client.rewrite(ENDLESS)
            family = psutil.Process(again.process.pid).children(recursive=True)
            again.process.kill()
    wait_until(are_gone(family))
    assert not list((folder / "tmp").iterdir())


def test_a_model_past_the_limit_of_nodes_is_refused(monkeypatch):
    monkeypatch.setattr("graphwright_rewriters.support.limits.MAX_NODES", 2)
    with pytest.raises(graphwright.LimitError, match="3 nodes"):
        rewrite_here(SMALL.SerializeToString(), "")


@pytest.mark.skipif(not shutil.which("g++"), reason="no C++ compiler")
@pytest.mark.very_slow
def test_a_custom_op_library_makes_its_ops_known(tmp_path, cli):
    (tmp_path / "op.cc").write_text(
        '#include "tensorflow/c/ops.h"\n'
        "static bool registered = [] {\n"
        '  TF_OpDefinitionBuilder* op = TF_NewOpDefinitionBuilder("Mine");\n'
        '  TF_OpDefinitionBuilderAddOutput(op, "out: int64");\n'
        "  TF_RegisterOpDefinition(op, TF_NewStatus());\n"
        "  return true;\n"
        "}();\n"
    )
    flags = [*tf.sysconfig.get_compile_flags(), *tf.sysconfig.get_link_flags()]
    subprocess.run(
        ["g++", "-shared", "-fPIC", "op.cc", "-o", "op.so", *flags], cwd=tmp_path, check=True
    )
    with (
        server_process("--op-library", tmp_path / "op.so") as running,
        Client(running.address) as client,
    ):
        inspection = client.inspect(sketch(mine="Mine"))
        assert (inspection.unknown_ops, inspection.likely_outputs[0].dtype) == ([], "int64")
    script = (
        "import graphwright, tensorflow as tf\n"
        "tf.load_op_library('./op.so')\n"
        "graph = tf.compat.v1.GraphDef(node=[{'name': 'mine', 'op': 'Mine'}])\n"
        "graph.node.add(name='y', op='Neg', input=['mine:1'])\n"
        "graphwright.rewrite(graph, verify='off')"
    )
    ran = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert b"output 1 of 'mine'" in ran.stderr
