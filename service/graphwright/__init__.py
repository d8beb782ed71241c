"""Rewrite TensorFlow graphs, with an exact diff and a check that the answers held.

The names below are the whole public Python interface. Importing them does not import TensorFlow.
"""

from graphwright._client.api import Client, profile, rewrite, tune, verify
from graphwright._client.channel import Connection
from graphwright._client.reduction import reduce
from graphwright._client.result import Result
from graphwright._integrations.jax_hook import JaxHook, rewrite_jax_compiles
from graphwright._integrations.keras_hook import KerasHook, rewrite_keras
from graphwright._integrations.tf_function import RewrittenFunction, rewrite_function
from graphwright._integrations.transform_graph import TransformGraph
from graphwright_protos.errors import (
    GraphwrightError,
    InternalError,
    InvalidInputError,
    LimitError,
    ModelsDifferError,
    NotVerifiedError,
    UnauthenticatedError,
    UnavailableError,
    VerificationError,
)
from graphwright_rewriters.options import Check
from graphwright_rewriters.reduction import Reduction

__all__ = [
    "Check",
    "Client",
    "Connection",
    "GraphwrightError",
    "InternalError",
    "InvalidInputError",
    "JaxHook",
    "KerasHook",
    "LimitError",
    "ModelsDifferError",
    "NotVerifiedError",
    "Reduction",
    "Result",
    "RewrittenFunction",
    "TransformGraph",
    "UnauthenticatedError",
    "UnavailableError",
    "VerificationError",
    "profile",
    "reduce",
    "rewrite",
    "rewrite_function",
    "rewrite_jax_compiles",
    "rewrite_keras",
    "tune",
    "verify",
]
