"""TLS, client certificates and bearer tokens."""

from __future__ import annotations

import hmac
from collections.abc import Callable
from typing import Any

import grpc
from grpc_health.v1 import health

from graphwright._files.disk import read_file
from graphwright._server import metrics
from graphwright._server.settings import Settings
from graphwright._transport.wire import to_status
from graphwright_protos.errors import UnauthenticatedError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason


def server_credentials(settings: Settings) -> grpc.ServerCredentials | None:
    if settings.tls_cert is None or settings.tls_key is None:
        return None
    pair = read_file(settings.tls_key), read_file(settings.tls_cert)
    authority = read_file(settings.client_ca) if settings.client_ca else None
    return grpc.ssl_server_credentials([pair], authority, require_client_auth=authority is not None)


class TokenCheck(grpc.ServerInterceptor):
    """Refuses every call but health's that lacks one of the tokens, before its request is read."""

    def __init__(self, tokens: list[str]) -> None:
        self._accepted = [f"Bearer {token}".encode() for token in tokens]

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        given = str(dict(details.invocation_metadata).get("authorization", "")).encode()
        is_open = details.method.startswith(f"/{health.SERVICE_NAME}/")
        if is_open or any(hmac.compare_digest(given, token) for token in self._accepted):
            return continuation(details)
        return grpc.stream_unary_rpc_method_handler(_refuse)


def _refuse(requests: object, context: grpc.ServicerContext) -> None:
    metrics.REQUESTS.labels("unknown", "UNAUTHENTICATED").inc()
    message = "The server needs a valid token. Set GRAPHWRIGHT_TOKEN, or pass one to the client."
    context.abort_with_status(to_status(UnauthenticatedError(ErrorReason.UNAUTHENTICATED, message)))
