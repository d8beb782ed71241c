"""The grammar of a pipeline string: `name name(key=value, key="a,b") repeat(name name)`."""

from __future__ import annotations

import re
from typing import NamedTuple

from graphwright_protos.errors import InvalidInputError, LimitError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.pipeline.repeat import REPEAT
from graphwright_rewriters.support.limits import MAX_PIPELINE_CHARACTERS, MAX_PIPELINE_NESTING

# A pipeline pasted from a script may hold comments, line continuations or a byte order mark.
_SPACE = re.compile(r"(?:[\s\ufeff]|\\\r?\n|#[^\n]*)*")
_NAME = re.compile(r"[A-Za-z_][\w-]*")
_KEY = re.compile(r"[\w./:-]+")
_BARE_VALUE = re.compile(r"""[^\s,()"']+""")
# As in the Graph Transform Tool, a backslash shields the next character, and stays in the value.
_QUOTED_VALUE = re.compile(r'"(?:[^"\\]|\\.)*"', re.DOTALL)
_VALUE = re.compile(f"{_QUOTED_VALUE.pattern}|'[^']*'|{_BARE_VALUE.pattern}", re.DOTALL)


class PassSpec(NamedTuple):
    """A pass or preset as it was written."""

    name: str
    arguments: dict[str, list[str]]
    body: tuple[PassSpec, ...] = ()
    """What a `repeat` holds."""


def parse_calls(text: str) -> list[PassSpec]:
    if len(text) > MAX_PIPELINE_CHARACTERS:
        raise LimitError(
            ErrorReason.LIMIT_EXCEEDED,
            f"The pipeline is over the limit of {MAX_PIPELINE_CHARACTERS:,} characters.",
        )
    scanner = _Scanner(text)
    calls = []
    while not scanner.at_end():
        calls.append(_parse_call(scanner, 0))
    return calls


def _parse_call(scanner: _Scanner, depth: int) -> PassSpec:
    call = PassSpec(scanner.expect(_NAME, "the name of a pass" + ", or ')'" * bool(depth)), {})
    if call.name == REPEAT:
        call = call._replace(body=_parse_body(scanner, depth + 1))
    elif scanner.accept("("):
        while not scanner.accept(")"):
            key = scanner.expect(_KEY, "the name of an option, or ')'")
            if not scanner.accept("="):
                raise scanner.error(f"'=' after {key!r}")
            value = scanner.expect(_VALUE, f"a value for {key!r}, with any quotes closed")
            call.arguments.setdefault(key, []).append(_unquote(value))
            scanner.accept(",")
    scanner.accept(",")
    return call


def _parse_body(scanner: _Scanner, depth: int) -> tuple[PassSpec, ...]:
    if depth > MAX_PIPELINE_NESTING:
        message = f"The pipeline nests {REPEAT} over the limit of {MAX_PIPELINE_NESTING} deep."
        raise LimitError(ErrorReason.LIMIT_EXCEEDED, message)
    if not scanner.accept("("):
        raise scanner.error(f"'(' and the passes to {REPEAT}")
    body = []
    while not scanner.accept(")"):
        body.append(_parse_call(scanner, depth))
    return tuple(body)


def is_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


def is_key(text: str) -> bool:
    return _KEY.fullmatch(text) is not None


def quote(value: str) -> str:
    """A value as a pipeline spells it."""
    if _BARE_VALUE.fullmatch(value) and not value.startswith("#"):
        return value
    return f'"{value}"' if _QUOTED_VALUE.fullmatch(f'"{value}"') else f"'{value}'"


def _unquote(value: str) -> str:
    return value[1:-1] if value[0] in "\"'" else value


class _Scanner:
    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0
        self._advance_to(0)

    def at_end(self) -> bool:
        return self._position == len(self._text)

    def accept(self, symbol: str) -> bool:
        found = self._text.startswith(symbol, self._position)
        if found:
            self._advance_to(self._position + len(symbol))
        return found

    def expect(self, pattern: re.Pattern[str], wanted: str) -> str:
        match = pattern.match(self._text, self._position)
        if match is None:
            raise self.error(wanted)
        self._advance_to(match.end())
        return match[0]

    def error(self, wanted: str) -> InvalidInputError:
        rest = self._text[self._position :][:20]
        return InvalidInputError(
            ErrorReason.INVALID_PIPELINE,
            f"The pipeline does not parse at character {self._position + 1}: expected {wanted}, "
            f"but found {repr(rest) if rest else 'the end'}. "
            'The form is: pass pass(key=value, key="a,b").',
        )

    def _advance_to(self, position: int) -> None:
        space = _SPACE.match(self._text, position)
        self._position = space.end() if space else position
