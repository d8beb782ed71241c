"""The error for a Keras model that cannot be taken, in words that its user can act on."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.support.disk_space import lack_of_space

IF_TRUSTED = "If you trust it, load it in Python, and pass the model to `graphwright.rewrite`."

_ESCAPE_CODE = re.compile(r"\x1b\[\d+m")
_MAX_CAUSE_CHARACTERS = 300


class KerasModelError(Exception):
    """The message completes a sentence that starts with the model's name."""

    def about(self, title: str) -> InvalidInputError:
        message = f"{title} {self}".encode(errors="replace").decode()
        return InvalidInputError(ErrorReason.MALFORMED_MODEL, message)


@contextlib.contextmanager
def refusing(problem: str, advice: str) -> Iterator[None]:
    """Keras and HDF5 raise errors of any class on a bad file."""
    try:
        yield
    except KerasModelError:
        raise
    except Exception as error:
        if lack_of_space(error):
            raise
        raise KerasModelError(f"{problem} ({first_cause(error)}). {advice}") from None


def first_cause(error: BaseException) -> str:
    """Keras wraps an error in another for each level of the model, with its whole config."""
    while inner := error.__cause__ or error.__context__:
        if isinstance(inner, KeyError | AttributeError | ImportError):
            break
        error = inner
    lines = _ESCAPE_CODE.sub("", str(error)).strip().splitlines() or [type(error).__name__]
    return re.split(r"(?<=\.) (?=[A-Z])", lines[0])[0].rstrip(".")[:_MAX_CAUSE_CHARACTERS]
