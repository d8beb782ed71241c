"""The container's health check: exits with 0 only if the server beside it is serving."""

import os
import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc


def _is_serving(port: str) -> bool:
    # gRPC sends even loopback through `http_proxy`, which many clusters set in every container.
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            stub = health_pb2_grpc.HealthStub(channel)
            answer = stub.Check(health_pb2.HealthCheckRequest(), timeout=5)
        except grpc.RpcError:
            return False
    return bool(answer.status == answer.SERVING)


if __name__ == "__main__":
    sys.exit(not _is_serving(os.environ["GRAPHWRIGHT_HEALTH_LISTEN"].rpartition(":")[2]))
