"""Where the work is done: in this process, or on a server."""

from __future__ import annotations

from typing import Protocol

from graphwright._wire import Files
from graphwright_protos.v1.report_pb2 import Diff, Inspection, Report
from graphwright_protos.v1.rewriter_pb2 import ListPassesResponse, RewriteOptions


class Backend(Protocol):
    def rewrite(self, files: Files, options: RewriteOptions) -> tuple[Files, Report]: ...

    def inspect(self, files: Files) -> Inspection: ...

    def diff(self, before: Files, after: Files) -> Diff: ...

    def list_passes(self, only: str = "") -> ListPassesResponse: ...


def local_backend() -> Backend:
    # The engine imports TensorFlow, which takes seconds, so only local work may pay for it.
    from graphwright_rewriters import engine

    return engine
