"""Functions whose `**keywords` are options, and that show each as a parameter of its own.

`help()` and `inspect.signature` read what is set here. Type checkers read keywords.py.
"""

from __future__ import annotations

import functools
import inspect
import textwrap
from collections.abc import Callable, Iterable
from inspect import Parameter
from typing import Any, ParamSpec, TypeVar

from graphwright._client.options import OPTIONS, OptionSpec, value_type
from graphwright._client.spelling import as_keyword, errors_respelled, respell
from graphwright_rewriters.targets import Target

_P = ParamSpec("_P")
_R = TypeVar("_R")


def takes(keys: Iterable[str]) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Makes a public Python function, whose errors name the options as its keywords."""

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(function)
        def call(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
            for name in sorted(keywords.keys() - signature.parameters.keys()):
                problem = f"got an unexpected keyword argument {name!r}"
                raise TypeError(f"{function.__qualname__}() {problem}")
            with errors_respelled(as_keyword):
                return function(*arguments, **keywords)

        options = keywords_among(keys)
        signature = set_parameters(call, map(_parameter, options))
        call.__doc__ = f"{inspect.getdoc(function)}\n\nKeyword Args:\n" + "\n".join(
            map(_doc, options)
        )
        return call

    return decorate


def keywords_among(keys: Iterable[str]) -> list[OptionSpec]:
    """A pipeline may also be given by position, so each function declares it."""
    return [OPTIONS[key] for key in keys if key != "pipeline"]


def set_parameters(function: Any, parameters: Iterable[Parameter]) -> inspect.Signature:
    """They take the place of `**keywords`, and come before its own keyword-only parameters."""
    signature = inspect.signature(function)
    own = [p for p in signature.parameters.values() if p.kind is not Parameter.VAR_KEYWORD]
    listed = sorted([*parameters, *own], key=lambda parameter: parameter.kind)
    function.__signature__ = signature = signature.replace(parameters=listed)
    hints = {p.name: p.annotation for p in listed} | {"return": signature.return_annotation}
    function.__annotations__ = {name: h for name, h in hints.items() if h is not Parameter.empty}
    return signature


def _parameter(option: OptionSpec) -> Parameter:
    default = None if option.type is Target else option.default
    annotation = value_type(option).annotation
    return Parameter(option.key, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _doc(option: OptionSpec) -> str:
    text = f"{option.key}: {respell(option.help, as_keyword)}"
    return textwrap.fill(text, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
