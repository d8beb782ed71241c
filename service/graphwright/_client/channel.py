"""A channel to one server or to several replicas, with its credentials and its retries."""

from __future__ import annotations

import json
import math
import os
import socket
import ssl
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from graphwright._files.disk import read_file
from graphwright._transport.addresses import is_unix_socket, stays_on_machine
from graphwright_protos.errors import UnavailableError, invalid_option
from graphwright_protos.v1.rewriter_pb2 import ErrorReason

ATTEMPTS = 4
DROPPED = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
"""A server that stops cancels the calls that have arrived and not yet begun."""

_RETRIES = {
    "maxAttempts": ATTEMPTS,
    "initialBackoff": "0.1s",
    "maxBackoff": "2s",
    "backoffMultiplier": 2,
    "retryableStatusCodes": [code.name for code in DROPPED],
}
_SERVICE_CONFIG = {
    "loadBalancingConfig": [{"round_robin": {}}],
    "methodConfig": [{"name": [{"service": "graphwright.v1.Rewriter"}], "retryPolicy": _RETRIES}],
}
STREAMING_BYTES = 4 << 20
"""Requests from this size up go in chunks. gRPC keeps smaller ones, so that it can retry them."""

_OPTIONS = (
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.per_rpc_retry_buffer_size", 2 * STREAMING_BYTES),
    ("grpc.service_config", json.dumps(_SERVICE_CONFIG)),
    # A restarted server is found within a second or two, not after gRPC's default of minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # By default gRPC stops after two pings, and a rewrite may be silent for half an hour.
    ("grpc.http2.max_pings_without_data", 0),
)
# Longer than the server waits to ping, so that a client pings only one that has fallen silent.
_KEEPALIVE_SECONDS = 20
_PING_SECONDS = 20
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)

_File = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Connection:
    """How to reach a server. What is not given comes from the environment variable named here."""

    timeout: float | None = None
    """The deadline of each call, in seconds. `GRAPHWRIGHT_TIMEOUT`, or else none."""
    token: str | None = field(default=None, repr=False)
    """A bearer token. `GRAPHWRIGHT_TOKEN`."""
    ca: _File | None = None
    """The PEM authority of the server's certificate, which turns TLS on. `GRAPHWRIGHT_CA`."""
    cert: _File | None = None
    """The client's PEM certificate chain, for mutual TLS. `GRAPHWRIGHT_CERT`."""
    key: _File | None = None
    """Its private key. `GRAPHWRIGHT_KEY`."""
    tls: bool | None = None
    """True uses TLS with the system's roots. False says that the network is trusted, so that a
    token may cross it in clear. `GRAPHWRIGHT_TLS`."""
    keepalive: float | None = None
    """The seconds of silence after which a call pings the server. `GRAPHWRIGHT_KEEPALIVE`."""


def with_environment(given: Connection | None) -> Connection:
    given = given or Connection()

    def setting(name: str) -> str | None:
        return getattr(given, name) or os.environ.get(f"GRAPHWRIGHT_{name.upper()}") or None

    def seconds(name: str) -> float | None:
        try:
            return float(setting(name) or 0) or None
        except ValueError:
            raise invalid_option(f"The {name} must be a number of seconds.") from None

    if (keepalive := seconds("keepalive")) and not 1 <= keepalive < math.inf:
        raise invalid_option("The keepalive must be at least 1 second.")
    word = os.environ.get("GRAPHWRIGHT_TLS", "").strip().lower()
    if word and word not in _SWITCH:
        raise invalid_option(f"GRAPHWRIGHT_TLS is {word!r}. Set it to 1 or 0.")
    token = (setting("token") or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise invalid_option("The token must be printable ASCII.")
    return Connection(
        timeout=seconds("timeout"),
        token=token,
        ca=setting("ca"),
        cert=setting("cert"),
        key=setting("key"),
        tls=_SWITCH.get(word) if given.tls is None else given.tls,
        keepalive=keepalive,
    )


def clear_metadata(connection: Connection) -> tuple[tuple[str, str], ...]:
    """The token, on a network that is said to be trusted. Otherwise the channel carries it."""
    is_sent = connection.token and connection.tls is False and not _uses_tls(connection)
    return (("authorization", f"Bearer {connection.token}"),) if is_sent else ()


def open_channel(address: str, connection: Connection) -> grpc.Channel:
    """`address` is `HOST:PORT`, whose DNS records may be several, or a list with commas."""
    credentials = _credentials(address, connection)
    target, options = address, [*_OPTIONS, *_pinging(connection.keepalive or _KEEPALIVE_SECONDS)]
    if stays_on_machine(address):  # gRPC would send even that through `http_proxy`.
        options.append(("grpc.enable_http_proxy", 0))
    if "," in address:
        replicas = [part.strip() for part in address.split(",")]
        target = "ipv4:" + ",".join(map(_resolve, replicas))
        options.append(("grpc.default_authority", replicas[0]))
    if credentials is None:
        return grpc.insecure_channel(target, options)
    if connection.token:  # gRPC sends this only over TLS, or to a peer that it finds to be local.
        token = grpc.access_token_call_credentials(connection.token)
        credentials = grpc.composite_channel_credentials(credentials, token)
    return grpc.secure_channel(target, credentials, options)


def _uses_tls(connection: Connection) -> bool:
    return bool(connection.tls or connection.ca or connection.cert or connection.key)


def _credentials(address: str, connection: Connection) -> grpc.ChannelCredentials | None:
    if _uses_tls(connection):
        if bool(connection.cert) != bool(connection.key):
            raise invalid_option("A client certificate and its key go together.")
        ca = connection.ca
        if connection.tls and not ca:  # gRPC's own list lacks what a company has added.
            ca = ssl.get_default_verify_paths().cafile
        return grpc.ssl_channel_credentials(*map(_pem, (ca, connection.key, connection.cert)))
    if not connection.token or clear_metadata(connection):
        return None
    if not stays_on_machine(address):
        raise invalid_option(
            f"The token would go to {address} in clear, so nothing was sent. Set GRAPHWRIGHT_TLS=1 "
            "(`Connection(tls=True)`) or GRAPHWRIGHT_CA for TLS. Only if the network is trusted, "
            "set GRAPHWRIGHT_TLS=0 (`tls=False`). If the server needs no token, give none."
        )
    kinds = grpc.LocalConnectionType
    return grpc.local_channel_credentials(kinds.UDS if is_unix_socket(address) else kinds.LOCAL_TCP)


def _pem(path: _File | None) -> bytes | None:
    content = read_file(Path(path)) if path else None
    if content == b"":
        raise invalid_option(f"{path} is empty. TLS needs a PEM file there.")
    return content


def _pinging(seconds: float) -> list[tuple[str, int]]:
    patience = int(1000 * min(_PING_SECONDS, 4 * seconds))
    return [
        ("grpc.keepalive_time_ms", int(min(1000 * seconds, 2**31 - 1))),
        # Which of these two counts depends on the version of gRPC.
        ("grpc.keepalive_timeout_ms", patience),
        ("grpc.http2.ping_timeout_ms", patience),
    ]


def _resolve(address: str) -> str:
    host, _, port = address.rpartition(":")
    try:
        return f"{socket.gethostbyname(host)}:{port}"
    except OSError as error:
        raise UnavailableError(
            ErrorReason.SERVER_UNAVAILABLE, f"Cannot find {host!r}: {error}."
        ) from None
