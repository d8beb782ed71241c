"""What the integrations share: rewriting for a job that must be able to go on without it."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from graphwright._client.local import LocalBackend
from graphwright._client.remote import RemoteBackend
from graphwright_protos.errors import GraphwrightError, InvalidInputError
from graphwright_protos.v1.report_pb2 import Report
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, RewriteOptions, VerifyMode


class JobRewriter:
    def __init__(self, server: str | None, options: RewriteOptions, on_error: str) -> None:
        if on_error not in ("warn", "raise"):
            raise InvalidInputError(
                ErrorReason.INVALID_OPTION, f"on_error must be warn or raise, not {on_error!r}."
            )
        self._options = options
        self._raises = on_error == "raise"
        self._remote = None if server is None else RemoteBackend(server)
        will_verify = options.verify != VerifyMode.VERIFY_MODE_OFF
        self._backend = self._remote or LocalBackend(will_verify=will_verify)

    def close(self) -> None:
        if self._remote:
            self._remote.close()

    def rewrite(
        self, name: str, model: bytes, inputs: Sequence[str] = (), outputs: Sequence[str] = ()
    ) -> tuple[bytes, Report] | None:
        """The rewritten model, or None after a warning if the job has to run the original."""
        options = RewriteOptions(inputs=inputs, outputs=outputs)
        options.MergeFrom(self._options)
        try:
            files, report = self._backend.rewrite({name: model}, options)
        except GraphwrightError as error:
            if self._raises:
                raise
            message = f"Graphwright did not rewrite {name}, so the original runs. {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return None
        [content] = files.values()
        return bytes(content), report
