"""The `serve` command. Each flag also has an environment variable."""

from __future__ import annotations

import signal
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from graphwright._files.disk import read_plugins
from graphwright_rewriters.support.plugins import installed_plugins

_MIB = 1 << 20
_FITTED = "or what fits the memory."


def _setting(flag: str, text: str, **options: Any) -> Any:
    variable = "GRAPHWRIGHT_" + flag.upper().replace("-", "_")
    return typer.Option(f"--{flag}", envvar=variable, help=text, **options)


def serve(
    listen: Annotated[
        str, _setting("listen", "HOST:PORT. Port 0 picks a free one.")
    ] = "127.0.0.1:50051",
    health_listen: Annotated[
        str | None, _setting("health-listen", "Also serve health alone, without TLS.")
    ] = None,
    metrics_listen: Annotated[
        str | None, _setting("metrics-listen", "Serve Prometheus metrics here.")
    ] = None,
    workers: Annotated[
        int | None, _setting("workers", f"Requests worked on at once. 2, {_FITTED}", min=1)
    ] = None,
    queue: Annotated[int, _setting("queue", "Requests that may wait.", min=0)] = 64,
    max_seconds: Annotated[
        float, _setting("max-seconds", "The longest that a request may take.", min=0.001)
    ] = 1800,
    max_request: Annotated[
        int | None, _setting("max-request", f"The largest request, in MiB. 8192, {_FITTED}", min=1)
    ] = None,
    worker_memory: Annotated[
        int | None,
        _setting("worker-memory", f"The most memory for a worker, in MiB. 16384, {_FITTED}", min=1),
    ] = None,
    cache: Annotated[
        int | None, _setting("cache", f"The room for recent answers, in MiB. 512, {_FITTED}", min=0)
    ] = None,
    max_connection_age: Annotated[
        float,
        _setting(
            "max-connection-age",
            "Seconds after which a client reconnects, and so finds new replicas. 0 is never.",
            min=0,
        ),
    ] = 30,
    op_library: Annotated[
        list[Path] | None,
        _setting("op-library", "A library of custom ops for the workers to load."),
    ] = None,
    plugin: Annotated[
        list[Path] | None, _setting("plugin", "A Python file of passes for the workers to load.")
    ] = None,
    tls_cert: Annotated[
        Path | None, _setting("tls-cert", "The server's PEM certificate chain.")
    ] = None,
    tls_key: Annotated[Path | None, _setting("tls-key", "Its private key.")] = None,
    client_ca: Annotated[
        Path | None, _setting("client-ca", "Require client certificates from this authority.")
    ] = None,
    token_file: Annotated[
        Path | None, _setting("token-file", "Require one of the tokens in this file, one a line.")
    ] = None,
    insecure: Annotated[
        bool, _setting("insecure", "Listen beyond loopback without TLS and authentication.")
    ] = False,
) -> None:
    """Run the gRPC server. On SIGTERM or SIGINT it finishes its running requests, and stops."""
    from graphwright._server.capacity import sizes_within_limits
    from graphwright._server.logs import log_as_json, log_sizes
    from graphwright._server.server import running_server
    from graphwright._server.settings import Settings

    sizes = sizes_within_limits(workers, worker_memory, max_request, cache)
    settings = Settings(
        listen=listen,
        health_listen=health_listen,
        metrics_listen=metrics_listen,
        workers=sizes.workers,
        queue=queue,
        max_seconds=max_seconds,
        max_request_bytes=sizes.request_mib * _MIB,
        worker_memory_bytes=sizes.worker_mib * _MIB,
        cache_bytes=sizes.cache_mib * _MIB,
        connection_seconds=max_connection_age,
        op_libraries=[path.resolve() for path in op_library or ()],
        plugins=[*installed_plugins(), *read_plugins(plugin or ())],
        tls_cert=tls_cert,
        tls_key=tls_key,
        client_ca=client_ca,
        token_file=token_file,
        insecure=insecure,
    )
    log_as_json()
    log_sizes(sizes)
    with running_server(settings) as addresses:
        # Not an Event: a handler that sets one would wait for ever if this thread held its lock.
        received: list[int] = []
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: received.append(number))
        others = "".join(f" ({name} on {at})" for name, at in addresses.items() if name != "rpc")
        print(f"Listening on {addresses['rpc']}{others}", flush=True)
        # A signal may reach another thread, and its handler runs only once this one wakes.
        while not received:
            time.sleep(0.2)
