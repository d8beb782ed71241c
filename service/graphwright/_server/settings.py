"""How a server is set up."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from graphwright._transport.addresses import is_loopback
from graphwright_protos.errors import invalid_option
from graphwright_protos.v1.rewriter_pb2 import Limits
from graphwright_rewriters.support import limits
from graphwright_rewriters.support.plugins import Plugin


@dataclass(frozen=True, kw_only=True)
class PoolSettings:
    workers: int
    queue: int
    max_seconds: float
    worker_memory_bytes: int
    op_libraries: list[Path]
    plugins: list[Plugin]


@dataclass(frozen=True, kw_only=True)
class Settings(PoolSettings):
    listen: str
    health_listen: str | None
    metrics_listen: str | None
    max_request_bytes: int
    cache_bytes: int
    connection_seconds: float
    tls_cert: Path | None
    tls_key: Path | None
    client_ca: Path | None
    token_file: Path | None
    insecure: bool

    def __post_init__(self) -> None:
        for address in filter(None, (self.health_listen, self.metrics_listen)):
            split_address(address)
        if bool(self.tls_cert) != bool(self.tls_key) or (self.client_ca and not self.tls_cert):
            raise invalid_option(
                "TLS needs both --tls-cert and --tls-key, and --client-ca needs TLS."
            )
        is_protected = self.tls_cert and (self.client_ca or self.token_file)
        if not (is_loopback(split_address(self.listen)[0]) or is_protected or self.insecure):
            raise invalid_option(
                f"Anyone who can reach {self.listen} could read models and run graphs. Add "
                "--tls-cert and --tls-key with --token-file or --client-ca, or else --insecure."
            )

    @property
    def limits(self) -> Limits:
        return Limits(
            max_request_bytes=self.max_request_bytes,
            max_text_bytes=limits.MAX_TEXT_BYTES,
            max_files=limits.MAX_FILES,
            max_nodes=limits.MAX_NODES,
            max_nesting=limits.MAX_NESTING,
            max_seconds=self.max_seconds,
            max_memory_bytes=self.worker_memory_bytes,
        )


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise invalid_option(
            f"Cannot listen on {address!r}. The form is HOST:PORT, such as 127.0.0.1:50051."
        )
    return host, int(port)
