"""Rewriting each module that a running JAX program compiles."""

from __future__ import annotations

import collections
from typing import Literal, Self, Unpack

from graphwright._client.keywords import JobKeywords
from graphwright._client.options import JOB
from graphwright._client.signatures import takes
from graphwright._integrations.job import JobRewriter, job_options
from graphwright_protos.v1.report_pb2 import Report

_REPORTS_KEPT = 100
_TITLE = "the JAX module"


class JaxHook:
    """What `rewrite_jax_compiles` returns. It stays in force until it is closed."""

    def __init__(self, rewriter: JobRewriter) -> None:
        import jax.extend.xla

        self._xla = jax.extend.xla
        self._rewriter = rewriter
        self._reports: collections.deque[Report] = collections.deque(maxlen=_REPORTS_KEPT)
        self._name = f"graphwright_{id(self)}"
        self._xla.register_hlo_module_transformation(
            self._rewrite, name=self._name, platforms="cpu"
        )

    @property
    def reports(self) -> list[Report]:
        """The reports of the last 100 modules that were rewritten, the oldest first."""
        return list(self._reports)

    def close(self) -> None:
        """Let later compiles go on without Graphwright. What is compiled stays as it is."""
        self._xla.clear_hlo_module_transformation(self._name, platforms="cpu")
        self._rewriter.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _rewrite(self, module: bytes) -> bytes | None:
        # Verification compiles too, but in a process of its own, so this is never re-entered.
        with self._rewriter.tolerating(_TITLE):
            rewritten, report = self._rewriter.rewrite(_TITLE, module)
            self._reports.append(report)
            return rewritten
        return None


@takes(JOB)
def rewrite_jax_compiles(
    server: str | None = None,
    pipeline: str | None = None,
    *,
    on_error: Literal["warn", "raise"] = "warn",
    **keywords: Unpack[JobKeywords],
) -> JaxHook:
    """From now on, rewrite each module that JAX compiles for the CPU.

    Args:
        server: The `HOST:PORT` of a server. By default, modules are rewritten locally.
        pipeline: By default `prepare_cpu_parallelism`, for this machine's cores.
        on_error: What to do if a module cannot be rewritten, as when the server is down:
            `"warn"` and compile the original, or `"raise"` and fail the compile.
    """
    return JaxHook(JobRewriter(server, job_options(pipeline, keywords), on_error))
