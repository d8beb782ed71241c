"""TLS, client certificates and bearer tokens, from files that may be rotated while it serves."""

from __future__ import annotations

import contextlib
import hmac
import logging
import os
import ssl
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import grpc
from grpc_health.v1 import health

from graphwright._files.disk import read_file
from graphwright._server import metrics
from graphwright._server.settings import Settings
from graphwright._transport.wire import to_status
from graphwright_protos.errors import InvalidInputError, UnauthenticatedError, invalid_option
from graphwright_protos.v1.rewriter_pb2 import ErrorReason

_Value = TypeVar("_Value")

_POLL_SECONDS = 0.5

_log = logging.getLogger(__name__)


class _Credential(Generic[_Value]):
    """What was parsed from some files when they were last sound."""

    def __init__(
        self, paths: Sequence[Path], parse: Callable[[Mapping[Path, bytes]], _Value]
    ) -> None:
        self._paths, self._parse = dict.fromkeys(paths), parse
        self._first = {path: read_file(path) for path in self._paths}
        self.value = parse(self._first)

    @contextlib.contextmanager
    def kept_current(self) -> Iterator[None]:
        stopped = threading.Event()
        if all(path.is_file() for path in self._paths):  # A pipe can be read only once.
            threading.Thread(target=self._poll, args=[stopped], daemon=True).start()
        try:
            yield
        finally:
            stopped.set()

    def _poll(self, stopped: threading.Event) -> None:
        """It compares contents, since a file may be written over, replaced, or linked anew."""
        seen: dict[Path, bytes] | str
        tried: dict[Path, bytes] | str
        seen = tried = self._first
        while not stopped.wait(_POLL_SECONDS):
            earlier = seen
            try:
                seen = {path: read_file(path) for path in self._paths}
            except InvalidInputError as error:
                seen = str(error)
            # Until two looks agree, a file may be half written, or its partner not yet.
            if seen == earlier and seen != tried:
                self._take(tried := seen)

    def _take(self, contents: Mapping[Path, bytes] | str) -> None:
        fields = {"files": list(map(str, self._paths))}
        try:
            if isinstance(contents, str):
                raise invalid_option(contents)
            self.value = self._parse(contents)
        except (InvalidInputError, OSError) as error:
            _log.error("old credentials kept", extra={"fields": {**fields, "problem": str(error)}})
        else:
            _log.info("credentials reloaded", extra={"fields": fields})


@contextlib.contextmanager
def server_credentials(settings: Settings) -> Iterator[grpc.ServerCredentials | None]:
    """Each new connection gets the latest certificate, and is held to the latest authority."""
    cert, key, authority = settings.tls_cert, settings.tls_key, settings.client_ca
    if cert is None or key is None:
        yield None
        return

    def parse(pem: Mapping[Path, bytes]) -> grpc.ServerCertificateConfiguration:
        # gRPC would find a fault only at a handshake, and tell nobody.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_ciphers("DEFAULT:@SECLEVEL=0")  # Which keys are too short is gRPC's to say.
        with _as_file(pem[cert] + b"\n" + pem[key], f"{cert} and {key} are not a PEM pair") as file:
            context.load_cert_chain(file, password=b"")
        if authority:
            with _as_file(pem[authority], f"{authority} is not a whole PEM certificate") as file:
                context.load_verify_locations(file)
        roots = pem[authority] if authority else None
        return grpc.ssl_server_certificate_configuration([(pem[key], pem[cert])], roots)

    secret = _Credential(list(filter(None, (cert, key, authority))), parse)
    in_use = secret.value

    def if_new() -> Any:
        nonlocal in_use
        earlier, in_use = in_use, secret.value
        return None if in_use is earlier else in_use

    with secret.kept_current():
        yield grpc.dynamic_ssl_server_credentials(in_use, if_new, authority is not None)


@contextlib.contextmanager
def _as_file(pem: bytes, problem: str) -> Iterator[str]:
    """`ssl` takes only paths, and a key must reach no disk."""
    with os.fdopen(os.memfd_create("pem"), "wb", buffering=0) as file:
        file.write(pem)
        try:
            yield f"/proc/self/fd/{file.fileno()}"
        except ssl.SSLError:
            raise invalid_option(f"{problem}.") from None


class TokenCheck(grpc.ServerInterceptor):
    """Refuses every call but health's that lacks one of the tokens, before its request is read."""

    def __init__(self, token_file: Path) -> None:
        self.headers = _Credential([token_file], _accepted_headers)

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        given = str(dict(details.invocation_metadata).get("authorization", "")).encode()
        is_open = details.method.startswith(f"/{health.SERVICE_NAME}/")
        if is_open or any(hmac.compare_digest(given, header) for header in self.headers.value):
            return continuation(details)
        return grpc.stream_unary_rpc_method_handler(_refuse)


def _accepted_headers(files: Mapping[Path, bytes]) -> list[bytes]:
    [(path, content)] = files.items()
    tokens = content.decode("utf-8-sig", "replace").split()
    if not any(token.isascii() and token.isprintable() for token in tokens):
        raise invalid_option(f"{path} holds no token. Write one on each line.")
    return [f"Bearer {token}".encode() for token in tokens]


def _refuse(requests: object, context: grpc.ServicerContext) -> None:
    metrics.REQUESTS.labels("unknown", "UNAUTHENTICATED").inc()
    message = "The server needs a valid token. Set GRAPHWRIGHT_TOKEN, or pass one to the client."
    context.abort_with_status(to_status(UnauthenticatedError(ErrorReason.UNAUTHENTICATED, message)))
