"""What the integrations share: rewriting for a job that must be able to go on without it."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Self

from graphwright._client.backend import Backend
from graphwright._client.calls import Invocation
from graphwright._client.channel import with_environment
from graphwright._client.keywords import JobKeywords
from graphwright._client.local import LocalBackend
from graphwright._client.options import Arguments, read_values, resolve
from graphwright._client.remote import RemoteBackend
from graphwright_protos.errors import GraphwrightError, invalid_option
from graphwright_protos.v1.report_pb2 import Report
from graphwright_rewriters.options import Options

# A server that takes a call and never answers must not hold a job for ever.
_MIN_DEADLINE_SECONDS = 300
_DEADLINE_IN_CHECKS = 2.5


class JobRewriter:
    def __init__(
        self,
        server: str | None,
        options: Options,
        on_error: str,
        *,
        background: bool = False,
        reports_kept: int | None = None,
    ) -> None:
        if on_error not in ("warn", "raise"):
            raise invalid_option(f"on_error must be warn or raise, not {on_error!r}.")
        self.raises, self.background = on_error == "raise", background
        self.reports = collections.deque[Report](maxlen=reports_kept)
        self._server, self._options = server, options
        # Local processes start while the job traces. A failure comes again with the first request.
        with contextlib.suppress(*() if self.raises else (Exception,)):
            _ = self._backend

    def with_own_reports(self) -> JobRewriter:
        other = copy.copy(self)
        other.reports = collections.deque()
        return other

    def close(self) -> None:
        if isinstance(backend := vars(self).get("_backend"), RemoteBackend):
            backend.close()

    def rewrite(
        self, name: str, model: bytes, inputs: Sequence[str] = (), outputs: Sequence[str] = ()
    ) -> bytes:
        options = dataclasses.replace(self._options, inputs=inputs, outputs=outputs)
        call = Invocation(Arguments(options=options), {name: model}, backend=self._backend)
        files, report = call.rewrite()
        [content] = files.values()
        self.reports.append(report)
        return bytes(content)

    @contextlib.contextmanager
    def tolerating(self, name: str) -> Iterator[None]:
        """Unless the job asked for errors, any failure in the block ends it with a warning."""
        try:
            yield
        except Exception as error:
            if self.raises:
                raise
            warn_of(error, name)

    @functools.cached_property
    def _backend(self) -> Backend:
        if self._server is None:
            return LocalBackend(will_verify=self._options.verify != "off")
        connection = with_environment(None)
        checks = _DEADLINE_IN_CHECKS * (self._options.check.max_seconds or 0)
        timeout = connection.timeout or max(_MIN_DEADLINE_SECONDS, checks)
        return RemoteBackend(self._server, dataclasses.replace(connection, timeout=timeout))


class Hook:
    """It stays in force until it is closed."""

    def __init__(self, rewriter: JobRewriter) -> None:
        self._rewriter = rewriter

    @property
    def reports(self) -> list[Report]:
        """Those of what has been rewritten, the oldest first."""
        return list(self._rewriter.reports)

    def close(self) -> None:
        self._rewriter.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def job_options(pipeline: str | None, keywords: JobKeywords) -> Options:
    return resolve(read_values({**keywords, "pipeline": pipeline})).options


def step_options(pipeline: str | None, keywords: JobKeywords) -> Options:
    options = job_options("train_step" if pipeline is None else pipeline, keywords)
    return options.with_check(as_step=True)


def warn_of(error: Exception, name: str) -> None:
    cause = error if isinstance(error, GraphwrightError) else f"{error!r:.500}"
    message = f"Graphwright did not rewrite {name}, so the original runs. {cause}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
