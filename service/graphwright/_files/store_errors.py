"""What an object store's errors mean. Each store's library raises kinds of its own."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from http import HTTPStatus

from graphwright_protos.errors import GraphwrightError, InvalidInputError, UnavailableError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason

_NETWORK_ERROR = re.compile("Connect|Disconnect|Timeout|Payload|IncompleteRead|HTTPClient")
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
    return "specified bucket does not exist" in str(error)


def _explained(error: Exception, failure: str) -> GraphwrightError:
    causes = list(_causes(error))
    status = next(filter(None, map(_http_status, causes)), 0)
    kinds = " ".join(kind.__name__ for cause in causes for kind in type(cause).__mro__)
    said = getattr(error, "strerror", None) or str(error) or type(error).__name__
    said = " ".join(_QUERY.sub(r"\1", said).split()).rstrip(".")[:300]

    def invalid(problem: str) -> GraphwrightError:
        return InvalidInputError(ErrorReason.FILE_ERROR, f"{failure}: {problem}.")

    def unavailable(problem: str) -> GraphwrightError:
        return UnavailableError(ErrorReason.STORE_UNAVAILABLE, f"{failure}: {problem}.")

    if lacks_bucket(error):
        return invalid("there is no such bucket. Check its name, or make it")
    if status in _THROTTLED:
        return unavailable(
            f"the store is throttling requests, or is busy ({said}). Try again later"
        )
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return unavailable(f"the store failed ({said}). Try again later")
    if _NETWORK_ERROR.search(kinds):
        return unavailable(f"the store is unreachable ({said}). Check its endpoint, and try again")
    if isinstance(error, FileNotFoundError):
        return invalid("there is no such object")
    if isinstance(error, PermissionError) or status in _DENIED or "Credentials" in kinds:
        return invalid(f"access is denied ({said}). Check the credentials and what they allow")
    return invalid(said)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _http_status(error: BaseException) -> int:
    """As botocore, aiohttp and gcsfs keep it."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
    status = getattr(error, "status", None) or getattr(error, "code", None)
    return status if isinstance(status, int) else 0
