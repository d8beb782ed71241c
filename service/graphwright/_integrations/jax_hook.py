"""Rewriting each module that a running JAX program compiles."""

from __future__ import annotations

from typing import Literal, Unpack

from graphwright._client.keywords import JobKeywords
from graphwright._client.options import JOB
from graphwright._client.signatures import takes
from graphwright._integrations.job import Hook, JobRewriter, job_options

_REPORTS_KEPT = 100
_TITLE = "the JAX module"


class JaxHook(Hook):
    """What `rewrite_jax_compiles` returns. It keeps the reports of the last 100 modules."""

    def __init__(self, rewriter: JobRewriter) -> None:
        import jax.extend.xla

        super().__init__(rewriter)
        self._xla = jax.extend.xla
        self._name = f"graphwright_{id(self)}"
        self._xla.register_hlo_module_transformation(
            self._rewrite, name=self._name, platforms="cpu"
        )

    def close(self) -> None:
        """Let later compiles go on without Graphwright. What is compiled stays as it is."""
        self._xla.clear_hlo_module_transformation(self._name, platforms="cpu")
        super().close()

    def _rewrite(self, module: bytes) -> bytes | None:
        # Verification compiles too, but in a process of its own, so this is never re-entered.
        with self._rewriter.tolerating(_TITLE):
            return self._rewriter.rewrite(_TITLE, module)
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
    options = job_options(pipeline, keywords)
    return JaxHook(JobRewriter(server, options, on_error, reports_kept=_REPORTS_KEPT))
