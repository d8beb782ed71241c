"""The backend that calls a server."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import grpc

from graphwright import _wire
from graphwright._wire import Files, from_model, to_model
from graphwright_protos.v1 import rewriter_pb2 as messages
from graphwright_protos.v1.report_pb2 import Diff, Inspection, Report, Verification
from graphwright_protos.v1.rewriter_pb2_grpc import RewriterStub

_Request = TypeVar("_Request")
_Response = TypeVar("_Response")


class RemoteBackend:
    def __init__(self, address: str) -> None:
        self._address = address
        self._channel = grpc.insecure_channel(address, options=_wire.MESSAGE_SIZE_OPTIONS)
        self._stub = RewriterStub(self._channel)

    def close(self) -> None:
        self._channel.close()

    def rewrite(self, files: Files, options: messages.RewriteOptions) -> tuple[Files, Report]:
        request = messages.RewriteRequest(model=to_model(files), options=options)
        response = self._call(self._stub.Rewrite, request)
        # A part of a message keeps the whole of it alive, and with it a copy of the model.
        return from_model(response.model), Report.FromString(response.report.SerializeToString())

    def inspect(self, files: Files, choice: messages.Choice) -> Inspection:
        request = messages.InspectRequest(model=to_model(files), choice=choice)
        return self._call(self._stub.Inspect, request).inspection

    def diff(self, before: Files, after: Files, choice: messages.Choice) -> Diff:
        request = messages.DiffRequest(
            before=to_model(before), after=to_model(after), choice=choice
        )
        return self._call(self._stub.Diff, request).diff

    def verify(self, before: Files, after: Files, options: messages.VerifyOptions) -> Verification:
        request = messages.VerifyRequest(
            before=to_model(before), after=to_model(after), options=options
        )
        return self._call(self._stub.Verify, request).verification

    def list_passes(self, only: str = "") -> messages.ListPassesResponse:
        return self._call(self._stub.ListPasses, messages.ListPassesRequest(name=only))

    def _call(self, method: Callable[[_Request], _Response], request: _Request) -> _Response:
        try:
            return method(request)
        except grpc.RpcError as error:
            raise _wire.from_rpc_error(error, self._address) from None
