"""Where the work is done: in this process, or on a server."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from graphwright._wire import Files
from graphwright_protos.v1.report_pb2 import Diff, Inspection, Report, Verification
from graphwright_protos.v1.rewriter_pb2 import (
    Choice,
    ListPassesResponse,
    RewriteOptions,
    VerifyOptions,
)


class Backend(Protocol):
    def rewrite(
        self, files: Files, options: RewriteOptions, progress: Callable[[str], None] = ...
    ) -> tuple[Files, Report]: ...

    def inspect(self, files: Files, choice: Choice) -> Inspection: ...

    def diff(self, before: Files, after: Files, choice: Choice) -> Diff: ...

    def verify(self, before: Files, after: Files, options: VerifyOptions) -> Verification: ...

    def list_passes(self, only: str = "") -> ListPassesResponse: ...


def local_backend(*, will_verify: bool = False) -> Backend:
    if will_verify:
        from graphwright_rewriters import sandbox

        sandbox.warm_up()
    # The engine imports TensorFlow, which takes seconds, so only local work may pay for it.
    from graphwright_rewriters import engine

    return engine
