import dataclasses
import re
import shutil

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import graphwright
from graphwright import Client, Connection
from graphwright_protos.v1.rewriter_pb2 import DESCRIPTOR
from tests.support.network import make_certificate
from tests.support.servers import server_process, wait_until

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")

TOKEN = "a-secret-token"


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    for name in ("server", "client", "stranger"):
        make_certificate(folder, name)
    (folder / "tokens").write_text(f"\ufeffan-older-token\r\n{TOKEN}\r\n")
    return folder


@pytest.fixture(scope="module")
def guarded(keys):
    flags = [
        "--tls-cert",
        keys / "server.pem",
        "--tls-key",
        keys / "server.key",
        "--client-ca",
        keys / "client.pem",
    ]
    with (
        (keys / "log").open("w") as log,
        server_process(*flags, stderr=log, GRAPHWRIGHT_TOKEN_FILE=str(keys / "tokens")) as running,
    ):
        yield running.address


def connection(keys, name="client", token=TOKEN):
    identity = {"cert": keys / f"{name}.pem", "key": keys / f"{name}.key"} if name else {}
    return Connection(ca=keys / "server.pem", token=token, timeout=20, **identity)


def test_the_right_credentials_work_and_are_never_logged(guarded, keys, cli, monkeypatch):
    for name, value in {"CA": "server.pem", "CERT": "client.pem", "KEY": "client.key"}.items():
        monkeypatch.setenv(f"GRAPHWRIGHT_{name}", str(keys / value))
    assert cli("passes", "--server", guarded)[0] == 2
    monkeypatch.setenv("GRAPHWRIGHT_TOKEN", TOKEN)
    assert cli("passes", "--server", guarded)[0] == 0
    log = (keys / "log").read_text()
    assert "ListPasses" in log
    assert TOKEN not in log + repr(connection(keys))


@pytest.mark.parametrize("token", [None, "wrong", TOKEN[:-1]])
def test_every_rpc_but_health_needs_the_token(guarded, keys, token):
    files = ((keys / name).read_bytes() for name in ("server.pem", "client.key", "client.pem"))
    methods = [
        f"/graphwright.v1.Rewriter/{m.name}"
        for m in DESCRIPTOR.services_by_name["Rewriter"].methods
    ]
    metadata = [("authorization", f"Bearer {token}")] if token else []
    with grpc.secure_channel(guarded, grpc.ssl_channel_credentials(*files)) as channel:
        for method in (*methods, "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"):
            with pytest.raises(grpc.RpcError) as caught:
                list(channel.stream_stream(method)(iter([b""]), metadata=metadata))
            assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED, method
        assert (
            health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
        )
    with (
        Client(guarded, connection(keys, token=token)) as client,
        pytest.raises(graphwright.UnauthenticatedError),
    ):
        client.passes()


def test_tls_on_request_trusts_the_systems_roots(guarded, keys, monkeypatch):
    settings = dataclasses.replace(connection(keys), ca=None, tls=True)
    with Client(guarded, settings) as client, pytest.raises(graphwright.UnavailableError):
        client.limits()
    monkeypatch.setenv("SSL_CERT_FILE", str(keys / "server.pem"))
    with Client(guarded, settings) as client:
        assert client.limits().max_files


def test_a_wrong_or_missing_certificate_is_refused(guarded, keys):
    for settings in (connection(keys, "stranger"), connection(keys, None), Connection(token=TOKEN)):
        with Client(guarded, settings) as client, pytest.raises(graphwright.UnavailableError):
            client.limits()


@pytest.mark.parametrize(
    "flags",
    [[], ["--token-file", "tokens"], ["--tls-cert", "server.pem", "--tls-key", "server.key"]],
)
def test_listening_beyond_loopback_needs_encryption_and_authentication(
    cli, keys, flags, monkeypatch
):
    monkeypatch.chdir(keys)
    # The settings are refused before anything is bound, and this name could never be.
    status, printed = cli("serve", "--listen", "elsewhere.invalid:0", *flags)
    assert (status, "--insecure" in printed) == (2, True)


class Secrets:
    """Files as Kubernetes mounts them: links through `..data`, which it swaps in one step."""

    def __init__(self, folder, keys):
        self.folder, self._keys = folder, keys
        self.mount("server", "client", TOKEN)
        for name in ("cert", "key", "ca", "tokens"):
            (folder / name).symlink_to(f"..data/{name}")

    def mount(self, server, client, token):
        (version := self.folder / f"..{server}").mkdir()
        sources = {"cert": f"{server}.pem", "key": f"{server}.key", "ca": f"{client}.pem"}
        for name, source in sources.items():
            shutil.copy(self._keys / source, version / name)
        (version / "tokens").write_text(token)
        (self.folder / "..new").symlink_to(version.name)
        (self.folder / "..new").replace(self.folder / "..data")

    def logged(self, event):
        lines = (self.folder / "log").read_text().splitlines()
        return [line for line in lines if f'"event": "{event}"' in line]


def failure(address, settings):
    with Client(address, settings) as client:
        try:
            client.limits()
        except graphwright.GraphwrightError as error:
            return error.reason
    return None


def test_rotated_credentials_are_picked_up_and_bad_ones_leave_the_old(keys, tmp_path):
    secrets = Secrets(tmp_path, keys)
    flags = ["--tls-cert", tmp_path / "cert", "--tls-key", tmp_path / "key"]
    flags += ["--client-ca", tmp_path / "ca", "--token-file", tmp_path / "tokens"]
    with (tmp_path / "log").open("w") as log, server_process(*flags, stderr=log) as server:
        old = connection(keys)
        new = dataclasses.replace(connection(keys, "server", "newer"), ca=keys / "stranger.pem")
        assert failure(server.address, old) is None
        secrets.mount("stranger", "server", "newer")
        wait_until(lambda: len(secrets.logged("credentials reloaded")) == 2)
        for stale, reason in (
            ({}, None),
            ({"ca": old.ca}, "SERVER_UNAVAILABLE"),
            ({"cert": old.cert, "key": old.key}, "SERVER_UNAVAILABLE"),
            ({"token": TOKEN}, "UNAUTHENTICATED"),
        ):
            assert failure(server.address, dataclasses.replace(new, **stale)) == reason

        faults = [
            ("key", (keys / "client.key").read_bytes(), "not a PEM pair"),
            ("cert", (keys / "stranger.pem").read_bytes()[:500], "not a PEM pair"),
            ("ca", b"", "not a whole PEM certificate"),
            ("tokens", b"\n", "holds no token"),
            ("tokens", None, "Cannot read"),
        ]
        for count, (name, content, words) in enumerate(faults, start=1):
            file = (tmp_path / name).resolve()
            sound = file.read_bytes()
            file.unlink() if content is None else file.write_bytes(content)
            wait_until(lambda n=count: len(secrets.logged("old credentials kept")) == n)
            assert words in secrets.logged("old credentials kept")[-1]
            assert failure(server.address, new) is None
            file.write_bytes(sound)

        (tmp_path / "tokens").write_text("newest")
        wait_until(lambda: failure(server.address, new) == "UNAUTHENTICATED")
        assert failure(server.address, dataclasses.replace(new, token="newest")) is None
    assert not re.search("newe|PRIVATE KEY", (tmp_path / "log").read_text())
