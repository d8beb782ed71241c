"""What an object store's errors mean. Each store's library raises kinds of its own."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from http import HTTPStatus

from graphwright_protos.errors import GraphwrightError, UnavailableError, file_error
from graphwright_protos.v1.rewriter_pb2 import ErrorReason

NO_BUCKET = "specified bucket does not exist"

_NETWORK_ERROR = re.compile(
    "Connect|Disconnect|Timeout|Payload|IncompleteRead|HTTPClient|TransportError|ChunkedEncoding"
    "|ContentDecoding"
)
_BAD_CREDENTIALS = re.compile("Credentials|RefreshError")
_BAD_CHECKSUM = re.compile("Provided (MD5|CRC32C)|BadDigest|Content-MD5|did not match the calc")
# Google Cloud Storage gives some of its rate limits the status of a denial.
_RATE_LIMIT = re.compile("rate ?limit|bandwidth quota", re.IGNORECASE)
_QUERY = re.compile(r"""(://[^\s?'"]*)\?[^\s'"]*""")  # It may hold a signature.
_THROTTLED = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
_DENIED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


@contextlib.contextmanager
def store_errors(action: str, url: object) -> Iterator[None]:
    """The block holds nothing but calls to a store, so any error in it is the store's."""
    try:
        yield
    except GraphwrightError:
        raise
    except Exception as error:
        raise _explained(error, f"Cannot {action} {url}") from None


def lacks_bucket(error: BaseException) -> bool:
    return NO_BUCKET in str(error)


def is_denied(error: BaseException) -> bool:
    is_refusal = isinstance(error, PermissionError) or _http_status(error) in _DENIED
    return is_refusal and not _RATE_LIMIT.search(str(error))


def is_damaged(error: BaseException) -> bool:
    """Whether the store has taken an upload, and holds something else than was sent."""
    return type(error).__name__ == "ChecksumError"


def _explained(error: Exception, failure: str) -> GraphwrightError:
    causes = list(_causes(error))
    status = next(filter(None, map(_http_status, causes)), 0)
    kinds = " ".join(kind.__name__ for cause in causes for kind in type(cause).__mro__)
    said = getattr(error, "strerror", None) or str(error) or type(error).__name__
    said = " ".join(_QUERY.sub(r"\1", said).split()).rstrip(".")[:300]

    def invalid(problem: str) -> GraphwrightError:
        return file_error(f"{failure}: {problem}.")

    def unavailable(problem: str) -> GraphwrightError:
        return UnavailableError(ErrorReason.STORE_UNAVAILABLE, f"{failure}: {problem}.")

    if lacks_bucket(error):
        return invalid("there is no such bucket. Check its name, or make it")
    if is_damaged(error) or _BAD_CHECKSUM.search(said):
        return unavailable(
            f"it was damaged on the way, and its checksum is off ({said}). Try again"
        )
    if status == HTTPStatus.INSUFFICIENT_STORAGE:
        return unavailable(f"the store is full ({said}). Free some space there")
    if status in _THROTTLED or (status == HTTPStatus.FORBIDDEN and _RATE_LIMIT.search(said)):
        return unavailable(
            f"the store is throttling requests, or is busy ({said}). Try again later"
        )
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.REQUEST_TIMEOUT:
        return unavailable(f"the store failed ({said}). Try again later")
    if _NETWORK_ERROR.search(kinds):
        return unavailable(f"the store is unreachable ({said}). Check its endpoint, and try again")
    if isinstance(error, FileNotFoundError):
        return invalid("there is no such object")
    if any(map(is_denied, causes)) or _BAD_CREDENTIALS.search(kinds):
        return invalid(f"access is denied ({said}). Check the credentials and what they allow")
    return invalid(said)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _http_status(error: BaseException) -> int:
    """As botocore, aiohttp and gcsfs keep it. For two statuses, gcsfs keeps none."""
    if isinstance(error, OSError) and str(error).startswith("Forbidden: "):
        return HTTPStatus.FORBIDDEN
    if type(error).__name__ == "ProxyError" and not error.args:
        return HTTPStatus.BAD_GATEWAY
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
    status = str(getattr(error, "status", None) or getattr(error, "code", None))
    return int(status) if status.isdecimal() else 0
