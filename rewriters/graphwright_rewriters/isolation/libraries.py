"""Libraries of custom ops, which only whoever starts the process may load."""

from __future__ import annotations

from collections.abc import Iterable

import tensorflow as tf

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason


def load_op_libraries(paths: Iterable[str]) -> None:
    """Make the libraries' ops known, with their outputs and dtypes. They still never run."""
    for path in paths:
        try:
            tf.load_op_library(path)
        except (tf.errors.OpError, RuntimeError) as error:
            raise InvalidInputError(
                ErrorReason.FILE_ERROR, f"Cannot load the op library {path}: {error}"
            ) from None
