"""From the arguments of a Python call or a command to the messages of a request."""

from __future__ import annotations

from collections.abc import Iterable

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, RewriteOptions, VerifyMode

Names = str | Iterable[str]
"""Tensor names: a list, or one string with commas between them."""

_VERIFY_MODES = {
    "auto": VerifyMode.VERIFY_MODE_AUTO,
    "require": VerifyMode.VERIFY_MODE_REQUIRE,
    "off": VerifyMode.VERIFY_MODE_OFF,
}


def rewrite_options(
    pipeline: str | None, inputs: Names, outputs: Names, verify: str
) -> RewriteOptions:
    if verify not in _VERIFY_MODES:
        raise InvalidInputError(
            ErrorReason.INVALID_OPTION, f"verify must be auto, require or off, not {verify!r}."
        )
    return RewriteOptions(
        pipeline=pipeline,
        inputs=name_list(inputs),
        outputs=name_list(outputs),
        verify=_VERIFY_MODES[verify],
    )


def name_list(names: Names) -> list[str]:
    if isinstance(names, str):
        return [name.strip() for name in names.split(",") if name.strip()]
    return list(names)
