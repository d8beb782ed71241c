"""Holds Keras to the allowlist while it builds and traces a stranger's layers.

A look at the finished graph would be too late. A layer whose arguments are constants runs at once,
and TensorFlow evaluates whatever a shape depends on as the node is made. Its callbacks come after
that, so the three calls that every op goes through are wrapped. That holds for the whole process.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.python import pywrap_tfe
from tensorflow.python.framework import op_def_registry, ops

from graphwright._files.keras.refusals import IF_TRUSTED, KerasModelError
from graphwright_rewriters.isolation.allowlist import is_listed, names_file

_refusals: list[KerasModelError] = []
"""Keras catches errors, and goes on or raises others."""


@contextlib.contextmanager
def only_allowed_ops() -> Iterator[None]:
    try:
        with (
            _screened(pywrap_tfe, "TFE_Py_FastPathExecute", _screen_fast_path),
            _screened(pywrap_tfe, "TFE_Py_Execute", _screen_execution),
            _screened(ops, "_create_c_op", _screen_node),
        ):
            yield
    finally:
        if _refusals:
            raise _refusals[0]


def is_forbidden(op: str) -> bool:
    return bool(op_def_registry.get(op)) and not is_listed(op)


def refuse_unless_allowed(op: str, *, has_attrs: bool = True) -> None:
    """Where the attributes are not looked at, an op that they could make harmful is refused."""
    if not (op_def := op_def_registry.get(op)):
        return  # It calls a function, whose own ops were seen as it was traced.
    is_open = names_file(op, lambda _: None) or any("func" in attr.type for attr in op_def.attr)
    if is_forbidden(op) or (is_open and not has_attrs):
        _refuse(op)


@contextlib.contextmanager
def _screened(owner: Any, name: str, screen: Callable[..., None]) -> Iterator[None]:
    original = getattr(owner, name)

    def screened(*arguments: Any, **keywords: Any) -> Any:
        screen(*arguments, **keywords)
        return original(*arguments, **keywords)

    setattr(owner, name, screened)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _screen_fast_path(context: Any, op: str, *rest: Any) -> None:
    refuse_unless_allowed(op, has_attrs=False)


def _screen_execution(context: Any, device: str, op: str | bytes, *rest: Any) -> None:
    refuse_unless_allowed(op.decode() if isinstance(op, bytes) else op, has_attrs=False)


def _screen_node(graph: Any, node: Any, *rest: Any, **keywords: Any) -> None:
    refuse_unless_allowed(node.op)
    if names_file(node.op, lambda name: node.attr.get(name, AttrValue()).s):
        _refuse(node.op)
    for value in node.attr.values():
        for function in (value.func, *value.list.func):
            # TensorFlow turns a branch or a body into a node whose op is that name.
            if function.name and op_def_registry.get(function.name):
                _refuse(function.name)


def _refuse(op: str) -> None:
    _refusals.append(KerasModelError(f"uses the op {op}, which is never run. {IF_TRUSTED}"))
    raise _refusals[0]
