"""A channel to one server or to several replicas, with its credentials and its retries."""

from __future__ import annotations

import json
import os
import socket
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from graphwright._files.disk import read_file
from graphwright_protos.errors import InvalidInputError, UnavailableError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason

ATTEMPTS = 4

_RETRIES = {
    "maxAttempts": ATTEMPTS,
    "initialBackoff": "0.1s",
    "maxBackoff": "2s",
    "backoffMultiplier": 2,
    "retryableStatusCodes": ["UNAVAILABLE"],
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


def with_environment(given: Connection | None) -> Connection:
    given = given or Connection()

    def setting(name: str) -> str | None:
        return getattr(given, name) or os.environ.get(f"GRAPHWRIGHT_{name.upper()}") or None

    try:
        timeout = float(setting("timeout") or 0) or None
    except ValueError:
        raise _invalid("The timeout must be a number of seconds.") from None
    token = (setting("token") or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise _invalid("The token must be printable ASCII.")
    return Connection(
        timeout=timeout, token=token, ca=setting("ca"), cert=setting("cert"), key=setting("key")
    )


def open_channel(address: str, connection: Connection) -> grpc.Channel:
    """`address` is `HOST:PORT`, whose DNS records may be several, or a list with commas."""
    target, options = address, list(_OPTIONS)
    if "," in address:
        replicas = [part.strip() for part in address.split(",")]
        target = "ipv4:" + ",".join(map(_resolve, replicas))
        options.append(("grpc.default_authority", replicas[0]))
    ca, cert, key = (
        read_file(Path(p)) if p else None for p in (connection.ca, connection.cert, connection.key)
    )
    if bool(cert) != bool(key):
        raise _invalid("A client certificate and its key go together.")
    if ca or cert:
        return grpc.secure_channel(target, grpc.ssl_channel_credentials(ca, key, cert), options)
    return grpc.insecure_channel(target, options)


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
