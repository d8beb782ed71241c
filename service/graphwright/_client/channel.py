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
from graphwright._transport.addresses import stays_on_machine
from graphwright_protos.errors import InvalidInputError, UnavailableError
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
# An older server hangs up on a client that keeps pinging, but itself breaks the silence each 60 s.
_KEEPALIVE_SECONDS = 65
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
    """True uses TLS with the system's roots. False lets a token go in clear. `GRAPHWRIGHT_TLS`."""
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
            raise _invalid(f"The {name} must be a number of seconds.") from None

    if (keepalive := seconds("keepalive")) and not 1 <= keepalive < math.inf:
        raise _invalid("The keepalive must be at least 1 second.")
    word = os.environ.get("GRAPHWRIGHT_TLS", "").strip().lower()
    if word and word not in _SWITCH:
        raise _invalid(f"GRAPHWRIGHT_TLS is {word!r}. Set it to 1 or 0.")
    token = (setting("token") or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise _invalid("The token must be printable ASCII.")
    return Connection(
        timeout=seconds("timeout"),
        token=token,
        ca=setting("ca"),
        cert=setting("cert"),
        key=setting("key"),
        tls=_SWITCH.get(word) if given.tls is None else given.tls,
        keepalive=keepalive,
    )


def exposes_token(address: str, connection: Connection) -> bool:
    """Whether a token would cross the network in clear, and nobody has said that it may."""
    is_decided = connection.ca or connection.cert or connection.tls is not None
    return bool(connection.token) and not is_decided and not stays_on_machine(address)


def open_channel(address: str, connection: Connection) -> grpc.Channel:
    """`address` is `HOST:PORT`, whose DNS records may be several, or a list with commas."""
    target, options = address, [*_OPTIONS, *_pinging(connection.keepalive or _KEEPALIVE_SECONDS)]
    if stays_on_machine(address):  # gRPC would send even that through `http_proxy`.
        options.append(("grpc.enable_http_proxy", 0))
    if "," in address:
        replicas = [part.strip() for part in address.split(",")]
        target = "ipv4:" + ",".join(map(_resolve, replicas))
        options.append(("grpc.default_authority", replicas[0]))
    ca, cert, key = (
        read_file(Path(p)) if p else None for p in (connection.ca, connection.cert, connection.key)
    )
    if bool(cert) != bool(key):
        raise _invalid("A client certificate and its key go together.")
    if connection.tls and not ca and (roots := ssl.get_default_verify_paths().cafile):
        ca = read_file(Path(roots))  # gRPC's own list lacks what a company has added.
    if ca or cert or connection.tls:
        return grpc.secure_channel(target, grpc.ssl_channel_credentials(ca, key, cert), options)
    return grpc.insecure_channel(target, options)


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


def _invalid(message: str) -> InvalidInputError:
    return InvalidInputError(ErrorReason.INVALID_OPTION, message)
