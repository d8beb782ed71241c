"""Starting and stopping the gRPC server."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from graphwright._client.backend import local_backend
from graphwright._server.servicer import Servicer
from graphwright._wire import MESSAGE_SIZE_OPTIONS
from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1 import rewriter_pb2, rewriter_pb2_grpc

_SERVICE_NAME = rewriter_pb2.DESCRIPTOR.services_by_name["Rewriter"].full_name
_THREADS = 8
_GRACE_SECONDS = 30


@contextlib.contextmanager
def running_server(listen: str) -> Iterator[str]:
    """Serve on `HOST:PORT` while the block runs. Gives the address, with port 0 filled in."""
    host, _, port = listen.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise _cannot_listen(listen, "The form is HOST:PORT, such as 127.0.0.1:50051")
    # By default gRPC would share a port that is in use, and split the requests without a word.
    options = [*MESSAGE_SIZE_OPTIONS, ("grpc.so_reuseport", 0)]
    server = grpc.server(ThreadPoolExecutor(_THREADS), options=options)
    try:
        bound_port = server.add_insecure_port(listen)
    except RuntimeError:
        raise _cannot_listen(listen, "The port is in use, or the host is not this one") from None
    rewriter_pb2_grpc.add_RewriterServicer_to_server(
        Servicer(local_backend(will_verify=True)), server
    )
    status = health.HealthServicer()
    status.set(_SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    services = (_SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(services, server)
    server.start()
    try:
        yield f"{host}:{bound_port}"
    finally:
        status.enter_graceful_shutdown()
        server.stop(_GRACE_SECONDS).wait()


def _cannot_listen(listen: str, why: str) -> InvalidInputError:
    return InvalidInputError(
        rewriter_pb2.ErrorReason.INVALID_OPTION, f"Cannot listen on {listen!r}. {why}."
    )
