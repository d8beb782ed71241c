"""Starting and stopping the gRPC server."""

from __future__ import annotations

import contextlib
import resource
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
import prometheus_client
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from graphwright._server.security import TokenCheck, server_credentials
from graphwright._server.servicer import Servicer
from graphwright._server.settings import Settings, split_address
from graphwright._server.worker_queue import WorkerQueue
from graphwright._workers.versions import require_supported_tensorflow
from graphwright_protos.errors import invalid_option
from graphwright_protos.v1 import rewriter_pb2, rewriter_pb2_grpc
from graphwright_rewriters.isolation import sandbox
from graphwright_rewriters.support import memory
from graphwright_rewriters.support.limits import MAX_PROTO_BYTES

_SERVICE_NAME = rewriter_pb2.DESCRIPTOR.services_by_name["Rewriter"].full_name
# Threads only wait: for a worker, or for the answer to an equal request. They start as needed.
_SPARE_THREADS = 1024
# The time that results get to reach their callers, once the work is done.
_FAREWELL_SECONDS = 10
_OPTIONS = (
    ("grpc.max_send_message_length", -1),
    # By default gRPC would share a port that is in use, and split the requests without a word.
    ("grpc.so_reuseport", 0),
    # Pings keep a silent call open through a proxy, for any client, and find one that has vanished.
    ("grpc.keepalive_time_ms", 15_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    # By default gRPC hangs up on a client that pings more often than every five minutes.
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
)
# gRPC and protobuf copy each chunk several times over.
_REUSED_BYTES = 16 << 20
_FOREVER_MS = 2**31 - 1


@contextlib.contextmanager
def running_server(settings: Settings) -> Iterator[dict[str, str]]:
    """Serve while the block runs, and then let running requests finish. Gives the addresses."""
    require_supported_tensorflow("A server", "Install Graphwright in an environment of its own.")
    # Each large request in hand holds a descriptor.
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    memory.reuse_freed(_REUSED_BYTES)
    status = health.HealthServicer()
    status.set(_SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
    threads = settings.workers + settings.queue + _SPARE_THREADS
    largest = ("grpc.max_receive_message_length", min(settings.max_request_bytes, MAX_PROTO_BYTES))
    token_checks = [TokenCheck(settings.token_file)] if settings.token_file else []
    server = grpc.server(
        ThreadPoolExecutor(threads),
        interceptors=[*token_checks],
        options=[*_OPTIONS, largest, *_aging(settings.connection_seconds)],
        maximum_concurrent_rpcs=threads,
    )
    with contextlib.ExitStack() as stack:
        for check in token_checks:
            stack.enter_context(check.headers.kept_current())
        credentials = stack.enter_context(server_credentials(settings))
        addresses = {"rpc": _bind(server, settings.listen, credentials)}
        workers = stack.enter_context(contextlib.closing(WorkerQueue(settings)))
        workers.start()
        sandbox.start_fork_servers()  # Any sooner, the checkers' would slow the workers' start.
        if settings.metrics_listen:
            addresses["metrics"] = stack.enter_context(_metrics_server(settings.metrics_listen))
        if settings.health_listen:
            addresses["health"] = stack.enter_context(
                _health_server(settings.health_listen, status)
            )
        rewriter_pb2_grpc.add_RewriterServicer_to_server(Servicer(settings, workers), server)
        health_pb2_grpc.add_HealthServicer_to_server(status, server)
        services = (_SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(services, server)
        server.start()
        try:
            yield addresses
        finally:
            status.enter_graceful_shutdown()
            stopped = server.stop(settings.max_seconds)
            # A health watch never ends by itself, so only the workers' work is waited for in full.
            while not stopped.wait(_FAREWELL_SECONDS) and workers.is_busy():
                pass
            if not stopped.wait(_FAREWELL_SECONDS):
                server.stop(0).wait()


def _aging(seconds: float) -> list[tuple[str, int]]:
    """A client looks for new replicas only when a connection ends."""
    age = int(min(seconds * 1000, _FOREVER_MS)) or _FOREVER_MS
    # The time in the queue has no bound, so any other grace could cut a call off.
    return [("grpc.max_connection_age_ms", age), ("grpc.max_connection_age_grace_ms", _FOREVER_MS)]


@contextlib.contextmanager
def _health_server(address: str, status: health.HealthServicer) -> Iterator[str]:
    """Health alone and without TLS, which the probes of Kubernetes do not speak."""
    server = grpc.server(ThreadPoolExecutor(4), options=_OPTIONS)
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    bound = _bind(server, address, None)
    server.start()
    try:
        yield bound
    finally:
        server.stop(0).wait()


@contextlib.contextmanager
def _metrics_server(address: str) -> Iterator[str]:
    host, port = split_address(address)
    try:
        server, _ = prometheus_client.start_http_server(port, host.strip("[]"))
    except OSError as error:
        raise invalid_option(f"Cannot listen on {address!r}: {error.strerror}.") from None
    with server:
        try:
            yield f"{host}:{server.server_port}"
        finally:
            server.shutdown()


def _bind(server: grpc.Server, address: str, credentials: grpc.ServerCredentials | None) -> str:
    try:
        port = (
            server.add_secure_port(address, credentials)
            if credentials
            else server.add_insecure_port(address)
        )
    except RuntimeError:
        raise invalid_option(
            f"Cannot listen on {address!r}. The port is in use, or the host is not this one"
            + (", or the certificate and its key are not a PEM pair." if credentials else ".")
        ) from None
    return f"{split_address(address)[0]}:{port}"
