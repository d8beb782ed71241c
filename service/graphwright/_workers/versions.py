"""The one TensorFlow on which models are rewritten. Clients run beside older ones too."""

from __future__ import annotations

import functools
from importlib import metadata

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason

_SUPPORTED = "2.22"
_ADVICE = (
    "Run `graphwright serve` in an environment that has it, and give that address with --server, "
    "or as server=ADDRESS in Python."
)


def require_supported_tensorflow(work: str = "Rewriting here", advice: str = _ADVICE) -> None:
    version = _installed()
    if version and not version.startswith(f"{_SUPPORTED}."):
        raise InvalidInputError(
            ErrorReason.UNSUPPORTED_TENSORFLOW,
            f"{work} needs TensorFlow {_SUPPORTED}, and this environment has {version}. {advice}",
        )


@functools.cache
def _installed() -> str | None:
    """Found without an import, which would take seconds."""
    names = ("tensorflow", "tensorflow-cpu")
    found = (package for name in names for package in metadata.distributions(name=name))
    return next((package.version for package in found), None)
