"""Rewrite TensorFlow graphs, with an exact diff and a check that the answers held.

The names below are the whole public Python interface. Importing them does not import TensorFlow.
"""

from graphwright._client.api import Client, Result, rewrite
from graphwright_protos.errors import (
    GraphwrightError,
    InternalError,
    InvalidInputError,
    LimitError,
    NotVerifiedError,
    UnavailableError,
)

__all__ = [
    "Client",
    "GraphwrightError",
    "InternalError",
    "InvalidInputError",
    "LimitError",
    "NotVerifiedError",
    "Result",
    "UnavailableError",
    "rewrite",
]
