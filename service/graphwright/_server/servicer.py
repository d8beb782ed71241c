"""The RPCs, as thin wrappers around the engine."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

import grpc

from graphwright._client.backend import Backend
from graphwright._wire import from_model, to_model, to_status
from graphwright_protos.errors import GraphwrightError, InternalError
from graphwright_protos.v1 import rewriter_pb2 as messages
from graphwright_protos.v1.rewriter_pb2_grpc import RewriterServicer

_log = logging.getLogger(__name__)


class Servicer(RewriterServicer):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def Rewrite(
        self, request: messages.RewriteRequest, context: grpc.ServicerContext
    ) -> messages.RewriteResponse:
        with _errors_as_status(context):
            files, report = self._backend.rewrite(from_model(request.model), request.options)
            return messages.RewriteResponse(model=to_model(files), report=report)

    def Inspect(
        self, request: messages.InspectRequest, context: grpc.ServicerContext
    ) -> messages.InspectResponse:
        with _errors_as_status(context):
            inspection = self._backend.inspect(from_model(request.model), request.choice)
            return messages.InspectResponse(inspection=inspection)

    def Diff(
        self, request: messages.DiffRequest, context: grpc.ServicerContext
    ) -> messages.DiffResponse:
        with _errors_as_status(context):
            diff = self._backend.diff(
                from_model(request.before), from_model(request.after), request.choice
            )
            return messages.DiffResponse(diff=diff)

    def Verify(
        self, request: messages.VerifyRequest, context: grpc.ServicerContext
    ) -> messages.VerifyResponse:
        with _errors_as_status(context):
            models = from_model(request.before), from_model(request.after)
            return messages.VerifyResponse(
                verification=self._backend.verify(*models, request.options)
            )

    def ListPasses(
        self, request: messages.ListPassesRequest, context: grpc.ServicerContext
    ) -> messages.ListPassesResponse:
        with _errors_as_status(context):
            return self._backend.list_passes(request.name)


@contextlib.contextmanager
def _errors_as_status(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except GraphwrightError as error:
        context.abort_with_status(to_status(error))
    except Exception as error:
        _log.exception("A request failed")
        message = f"Graphwright failed with {type(error).__name__}. The server's log has more."
        context.abort_with_status(
            to_status(InternalError(messages.ErrorReason.INTERNAL_ERROR, message))
        )
