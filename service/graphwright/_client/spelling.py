"""Each interface's own names for the options that a message mentions.

The engine writes an option's field in backquotes, alone or with a Python literal: `check.samples`,
or `verify='off'`. A user's own text is in quotes, and nothing there is taken for an option.
"""

from __future__ import annotations

import ast
import contextlib
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from google.protobuf.message import Message

from graphwright._client.options import OPTIONS, OptionSpec
from graphwright_protos.errors import GraphwrightError, VerificationError
from graphwright_rewriters.options import MIB, Check

Spelling = Callable[[OptionSpec, Any], str]
"""Is given the value that is mentioned with the option, or else None."""

_BY_PATH = {option.path: option for option in OPTIONS.values()}
_QUOTED = r"""(?<!\w)(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")(?!\w)"""
_MENTION = re.compile(rf"{_QUOTED}|(?<![^\s(])`([a-z_.]+)(?:=([^`]+))?`(?=[.,;:)]*(?:\s|$))")
_PROSE = ("warnings", "notes", "reason", "detail", "error")
# These are all about the user's own nodes, and may be very long.
_WITHOUT_PROSE = ("diff", "explanations")


def as_keyword(option: OptionSpec, value: Any) -> str:
    if option.owner is Check:
        return f"`Check({option.name}={'...' if value is None else repr(value)})`"
    return f"`{option.key}`" if value is None else f"`{option.key}={value!r}`"


def as_flag(option: OptionSpec, value: Any) -> str:
    if isinstance(value, Mapping):
        pairs = (f"{name}={_word(part)}" for name, part in value.items())
        return " ".join(f"{option.flag} {shlex.quote(pair)}" for pair in pairs)
    if value is None or value is True:
        return option.flag
    return f"{option.flag} {shlex.quote(_word(_in_its_unit(option, value)))}"


def as_key(option: OptionSpec, value: Any) -> str:
    setting = "" if value is None else f" = {_toml(_in_its_unit(option, value))}"
    return f"`{option.key}{setting}` (in --config)"


def respell(text: str, spelling: Spelling) -> str:
    def spelled(mention: re.Match[str]) -> str:
        if option := _BY_PATH.get(mention[1]):
            with contextlib.suppress(ValueError, SyntaxError):  # A long message is cut short.
                return spelling(option, mention[2] and ast.literal_eval(mention[2]))
        return mention[0]

    return _MENTION.sub(spelled, text) if "`" in text else text


def respell_all(message: Message, spelling: Spelling) -> None:
    """The prose in an answer, at any depth."""
    for field, value in message.ListFields():
        if field.name in _PROSE and isinstance(value, str):
            setattr(message, field.name, respell(value, spelling))
        elif field.name in _PROSE:
            value[:] = [respell(text, spelling) for text in value]
        elif field.message_type and not (
            field.name in _WITHOUT_PROSE or isinstance(value, Mapping)
        ):
            for part in [value] if isinstance(value, Message) else value:
                respell_all(part, spelling)


@contextlib.contextmanager
def errors_respelled(spelling: Spelling) -> Iterator[None]:
    try:
        yield
    except GraphwrightError as error:
        error.message = respell(error.message, spelling)
        error.args = error.args[0], error.message
        if isinstance(error, VerificationError):
            respell_all(error.verification, spelling)
        raise


def _in_its_unit(option: OptionSpec, value: Any) -> Any:
    return -(-value >> 20) if option.metavar == MIB else value


def _word(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join("?" if part is None else str(part) for part in value)
    return str(value)


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{name!r} = {_toml(part)}' for name, part in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(_toml(-1 if part is None else part) for part in value)}]"
    return str(value).lower() if isinstance(value, bool) else repr(value)
