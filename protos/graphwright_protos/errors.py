"""The errors that a call raises, alike whether it ran here or on a server."""

from __future__ import annotations

from graphwright_protos.v1.report_pb2 import Verification
from graphwright_protos.v1.rewriter_pb2 import ErrorReason


class GraphwrightError(Exception):
    """A call failed. `reason` is the stable name of a `graphwright.v1.ErrorReason`."""

    def __init__(self, reason: ErrorReason.ValueType, message: str) -> None:
        super().__init__(reason, message)
        self.reason: str = ErrorReason.Name(reason)
        self.message = message

    def __str__(self) -> str:
        return self.message


class InvalidInputError(GraphwrightError):
    """The model, the pipeline or an option is at fault. The message names the fix."""


class LimitError(GraphwrightError):
    """The request is past a stated limit."""


class VerificationError(GraphwrightError):
    """Verification withheld a rewrite's result. `verification` has the details."""

    def __init__(
        self, reason: ErrorReason.ValueType, message: str, verification: Verification | None = None
    ) -> None:
        super().__init__(reason, message)
        self.verification = verification or Verification()


class ModelsDifferError(VerificationError):
    """The rewritten model computes something else."""


class NotVerifiedError(VerificationError):
    """Verification was required, and gave no answer."""


class UnauthenticatedError(GraphwrightError):
    """The server needs a token, and got none or a wrong one."""


class UnavailableError(GraphwrightError):
    """The server, or an object store, could not be reached in time."""


class InternalError(GraphwrightError):
    """Graphwright is at fault."""


def invalid_option(message: str) -> InvalidInputError:
    return InvalidInputError(ErrorReason.INVALID_OPTION, message)


def file_error(message: str) -> InvalidInputError:
    return InvalidInputError(ErrorReason.FILE_ERROR, message)
