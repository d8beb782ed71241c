"""Telling a full disk from a fault of Graphwright's."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator

from graphwright_protos.errors import GraphwrightError, LimitError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason

# TensorFlow and HDF5 keep only the words of such an error. The last are those of `tempfile`.
_CAUSES = (
    *map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)),
    "No usable temporary directory",
)


def lack_of_space(error: BaseException) -> str | None:
    """The system's words, if the error is that of a full disk, a quota or a limit on files."""
    return next((cause for cause in _CAUSES if cause in str(error)), None)


@contextlib.contextmanager
def temporary_space() -> Iterator[None]:
    """For work that writes only to the temporary folder and to shared memory."""
    try:
        yield
    except GraphwrightError:
        raise
    except Exception as error:
        if not (cause := lack_of_space(error)):
            raise
        raise LimitError(
            ErrorReason.LIMIT_EXCEEDED,
            f"There is no room for temporary files: {cause}. Free some space on the machine that "
            "does the work, raise its quota, or set TMPDIR there to a larger disk.",
        ) from None
