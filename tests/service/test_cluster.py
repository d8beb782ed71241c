"""A server behind proxies and names, and inside the limits of a container."""

import contextlib
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
import tensorflow as tf

import graphwright
from graphwright import Check, Client, Connection
from graphwright._client.remote import RemoteBackend
from graphwright._server import capacity
from graphwright._transport.addresses import stays_on_machine
from graphwright_rewriters.options import Options
from graphwright_rewriters.support import container
from tests.support.containers import limited_to, needs_private_mounts
from tests.support.graphs import EQUIVALENT, endless, of_x, refused
from tests.support.network import name_server, proxy
from tests.support.servers import closed_port, server_process, wait_until

ENDLESS = of_x(endless)
TOKEN = "a-secret-token"


@pytest.fixture(scope="module")
def aging():
    with server_process("--max-connection-age", 1, "--health-listen", "127.0.0.1:0") as running:
        yield running


def test_a_replica_that_joins_gets_its_share_of_a_clients_calls(aging):
    hosts, port = ["127.0.0.1"], aging.address.split(":")[1]
    with (
        name_server(hosts) as names,
        Client(f"dns://{names.address}/graphwright.test:{port}") as client,
    ):
        client.limits()
        with server_process("--max-connection-age", 1, listen=f"127.0.0.2:{port}") as joined:
            hosts.append("127.0.0.2")
            wait_until(lambda: client.limits() and joined.metric("requests_total"), 20)
            for _ in range(90):
                client.limits()
                time.sleep(0.03)
            assert 35 <= joined.metric("requests_total") <= 56


def test_a_long_call_outlives_its_connections_age_and_an_idle_proxy(aging):
    with (
        proxy(aging.address, idle_seconds=3) as between,
        Client(between.address, Connection(keepalive=1)) as client,
    ):
        misses = aging.metric("cache_lookups_total", result="miss")
        assert client.rewrite(ENDLESS, check=Check(max_seconds=14)).report.verification.seconds > 6
        # A call that was cut off would have been tried again.
        assert aging.metric("cache_lookups_total", result="miss") == misses + 1


@pytest.mark.very_slow
def test_default_settings_keep_a_call_open_through_a_proxy_that_waits_20_seconds(aging):
    with proxy(aging.address, idle_seconds=20) as between, Client(between.address) as client:
        misses = aging.metric("cache_lookups_total", result="miss")
        assert (
            client.rewrite(ENDLESS, check=Check(max_seconds=160)).report.verification.seconds > 70
        )
        assert aging.metric("cache_lookups_total", result="miss") == misses + 1


def test_a_call_leaves_a_frozen_server_for_another(aging, server):
    frozen = psutil.Process(aging.process.pid)
    hosts = f"{aging.address},{server}"
    with Client(hosts, Connection(keepalive=1, timeout=60)) as client:
        before = aging.metric("requests_total")
        wait_until(lambda: client.limits() and aging.metric("requests_total") > before)
        frozen.suspend()
        try:
            with ThreadPoolExecutor(4) as threads:
                assert all(threads.map(lambda _: client.inspect(ENDLESS).totals.nodes, range(4)))
        finally:
            frozen.resume()


@pytest.mark.parametrize("progress", [None, len])
def test_a_call_that_a_stopping_server_cancels_goes_to_another(server, progress):
    cancelled = []

    class Stopping(grpc.GenericRpcHandler):
        def service(self, details):
            cancelled.append(details.method)
            return grpc.stream_unary_rpc_method_handler(
                lambda _, context: context.abort(grpc.StatusCode.CANCELLED, "")
            )

    stopping = grpc.server(ThreadPoolExecutor(1), [Stopping()])
    address = f"127.0.0.1:{stopping.add_insecure_port('127.0.0.1:0')},{server}"
    stopping.start()
    files, options = {"m": ENDLESS.SerializeToString()}, Options(verify="off")
    with contextlib.closing(RemoteBackend(address)) as backend:
        wait_until(lambda: backend.rewrite(files, options, progress) and len(cancelled) > 3)
    stopping.stop(0)


def test_the_probe_and_a_client_on_loopback_ignore_a_proxy(aging, monkeypatch):
    def probe(address):
        environment = os.environ | {"GRAPHWRIGHT_HEALTH_LISTEN": address}
        command = [sys.executable, "-m", "graphwright._server.probe"]
        return subprocess.run(command, env=environment).returncode

    with closed_port() as nowhere:
        monkeypatch.setenv("http_proxy", f"http://{nowhere}")
        monkeypatch.delenv("no_proxy", raising=False)
        assert (probe(aging.others["health"]), probe(nowhere)) == (0, 1)
        with Client(aging.address) as client:
            assert client.limits().max_files


@pytest.fixture(scope="module")
def asks_for_token(tmp_path_factory):
    (tokens := tmp_path_factory.mktemp("tokens") / "tokens").write_text(TOKEN)
    with server_process("--token-file", tokens) as running:
        yield running.address


@pytest.fixture
def far_away(monkeypatch):
    """Gives a proxy through which the name `far.test` leads to a server."""
    with contextlib.ExitStack() as stack:

        def start(address):
            between = stack.enter_context(proxy(address, is_http=True))
            monkeypatch.setenv("grpc_proxy", f"http://{between.address}")
            return between

        yield start


def test_a_token_in_clear_needs_loopback_or_consent(asks_for_token, far_away, recwarn):
    far_away(asks_for_token)
    near = f"{asks_for_token},{asks_for_token.replace('127.0.0.1', 'localhost')}"
    for address, tls in ((asks_for_token, None), (near, None), ("far.test:1", False)):
        with Client(address, Connection(token=TOKEN, tls=tls)) as client:
            assert client.limits().max_files
    assert not recwarn


@pytest.mark.parametrize("address", ["far.test:1", "dns:///far.test:1", "127.0.0.1:1,far.test:1"])
def test_without_consent_nothing_is_sent(asks_for_token, far_away, address):
    between = far_away(asks_for_token)
    with refused("INVALID_OPTION", "in clear.*GRAPHWRIGHT_TLS=1.*trusted.*GRAPHWRIGHT_TLS=0"):
        Client(address, Connection(token=TOKEN))
    assert not between.sent


def test_no_command_or_job_sends_a_token_in_clear(
    asks_for_token, far_away, cli, tmp_path, monkeypatch
):
    between, remote = far_away(asks_for_token), ("--server", "far.test:1")
    monkeypatch.setenv("GRAPHWRIGHT_TOKEN", TOKEN)
    (tmp_path / "in").mkdir()
    (tmp_path / "in/m.pb").write_bytes(of_x(tf.tanh).SerializeToString())
    for command in (["passes"], ["batch", tmp_path / "in", "-o", tmp_path / "out"]):
        status, printed = cli(*command, *remote)
        assert (status, "in clear" in printed) == (2, True)
    with refused("INVALID_OPTION", "in clear"):
        graphwright.TransformGraph(of_x(tf.tanh), ["x"], ["y"], ["prune"], server="far.test:1")
    with pytest.warns(RuntimeWarning, match="the original runs.*in clear"):
        assert graphwright.rewrite_function("far.test:1")(lambda x: x + 1)(tf.ones([])) == 2
    assert not between.sent
    monkeypatch.setenv("GRAPHWRIGHT_TLS", "0")
    assert (cli("passes", "prune", *remote)[0], b"authorization" in between.sent) == (0, True)


def test_an_empty_authority_does_not_turn_tls_off(asks_for_token, tmp_path):
    (tmp_path / "ca.pem").touch()
    with refused("INVALID_OPTION", "ca.pem is empty"):
        Client(asks_for_token, Connection(token=TOKEN, ca=tmp_path / "ca.pem"))


def test_a_request_for_tls_never_falls_back(asks_for_token):
    with (
        proxy(asks_for_token) as between,
        Client(between.address, Connection(token=TOKEN, tls=True)) as client,
        pytest.raises(graphwright.UnavailableError),
    ):
        client.limits()
    assert between.sent and b"authorization" not in between.sent


@pytest.mark.parametrize(("name", "value"), [("TLS", "maybe"), ("KEEPALIVE", "0.1")])
def test_a_bad_setting_is_named(name, value, monkeypatch):
    monkeypatch.setenv(f"GRAPHWRIGHT_{name}", value)
    with pytest.raises(graphwright.InvalidInputError, match=f"(?i){name}"):
        Client("127.0.0.1:1")


def test_which_targets_stay_on_this_machine():
    near = ["localhost:1", "127.0.0.9:1", "[::1]:1", "unix:/a", "dns:///localhost:1", "localhost"]
    far = ["localhost.test:1", "127.0.0.1.test:1", "127.0.0.1:1,b:1", "dns://127.0.0.1:53/b:1"]
    far += ["dns://127.0.0.1:53/localhost:1", "unix:1,b:1", "::1:80"]
    assert [target for target in near + far if stays_on_machine(target)] == near


@needs_private_mounts
def test_a_server_fits_itself_into_a_small_container(tmp_path):
    with (
        (tmp_path / "log").open("w") as log,
        server_process(
            inside=limited_to(tmp_path, 3072, 1.5), stderr=log, GRAPHWRIGHT_WORKERS=""
        ) as running,
        Client(running.address) as client,
    ):
        limits = client.limits()
        assert (len(running.workers()), limits.max_request_bytes) == (1, 384 << 20)
        assert limits.max_memory_bytes == 1696 << 20
        assert client.rewrite(of_x(tf.tanh)).report.verification.verdict == EQUIVALENT
    first = json.loads((tmp_path / "log").read_text().splitlines()[0])
    assert (first["level"], first["total_mib"], first["limit_mib"]) == ("info", 3072, 3072)


@pytest.mark.parametrize("given", [{}, {"workers": 1}, {"worker_mib": 1024}, {"request_mib": 64}])
def test_whatever_is_not_given_fits_the_machine_or_its_container(given, tmp_path, monkeypatch):
    monkeypatch.setattr(container, "_GROUPS", tmp_path / "none")
    machine_mib = psutil.virtual_memory().total >> 20
    assert capacity.sizes_within_limits(**given).total_mib <= machine_mib
    monkeypatch.setattr(container, "_GROUPS", tmp_path)
    for mib in (1800, 2048, 3072, 5000, 16384, 8 * machine_mib):
        for cores in (0.5, 64):
            limited_to(tmp_path, mib, cores)
            sizes = capacity.sizes_within_limits(**given)
            assert sizes.total_mib <= min(mib, machine_mib)
            assert given.items() <= sizes._asdict().items()
            assert sizes.workers == 1 or cores > 1


@needs_private_mounts
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="a quota of one core is no less")
def test_timing_counts_the_cores_of_the_quota(tmp_path):
    (tmp_path / "m.pb").write_bytes(of_x(tf.tanh).SerializeToString())
    command = [sys.executable, "-m", "graphwright", "profile", "m.pb", "--report", "report.json"]
    subprocess.run([*limited_to(tmp_path, 4096, 0.5), *command], cwd=tmp_path, check=True)
    assert json.loads((tmp_path / "report.json").read_text())["profile"]["machine"]["cores"] == 1
