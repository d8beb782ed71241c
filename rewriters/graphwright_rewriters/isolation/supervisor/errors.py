"""The ways in which a call into another process can end with no result."""

from __future__ import annotations

from typing import Any

from graphwright_protos.errors import InternalError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason


class StoppedError(Exception):
    """The call gave no result. The message completes a sentence such as "The check ..."."""


class TimeLimitError(StoppedError):
    """The call took more than its seconds."""


class MemoryLimitError(StoppedError):
    """The process passed its cap on memory, or an allocation failed."""


class CrashedError(StoppedError):
    """The process died."""

    mark: Any = None
    """The last that the call gave to `child.mark`."""
    stderr = ""
    """The end of its standard error, if its role keeps that."""


class StartError(CrashedError):
    """The process died before it could take a call."""

    def as_internal(self) -> InternalError:
        cause = self.stderr.strip().rpartition("\n")[2]
        message = f"The process that loads TensorFlow could not start: {cause:.300}"
        return InternalError(ErrorReason.WORKER_CRASHED, message)


class FailedError(StoppedError):
    """The function raised an exception that nothing expected, and that no budget would help."""

    traceback = ""

    def as_internal(self) -> InternalError:
        message = f"Graphwright {self}, which is a fault of its own."
        return InternalError(ErrorReason.INTERNAL_ERROR, message)
