"""A program as MLIR text, in the generic syntax, which needs no knowledge of its dialects."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from graphwright_rewriters.corert import program
from graphwright_rewriters.corert.program import DenseAttr, FloatAttr, FuncOp, Program, Value

_NEEDS_ESCAPE = re.compile(rb'[^ -~]|["\\]')


def print_program(lowered: Program) -> bytes:
    entry = {
        "graphwright.inputs": [name.encode() for name in lowered.inputs],
        "graphwright.outputs": [name.encode() for name in lowered.outputs],
    }
    lines = ['"builtin.module"() ({']
    for function in lowered.functions:
        lines += _function(function, entry if function is lowered.functions[0] else {})
    return "\n".join([*lines, "}) : () -> ()", ""]).encode()


def _function(function: FuncOp, attrs: dict[str, Any]) -> Iterator[str]:
    yield '  "func.func"() ({'
    yield f"  ^bb0({', '.join(f'%{value.number}: {value.type}' for value in function.arguments)}):"
    for op in function.ops:
        results = f"{_names(op.results)} = " if op.results else ""
        attributes = f" {{{_entries(op.attrs)}}}" if op.attrs else ""
        location = f" loc({_string(op.source.encode())})" if op.source else ""
        signature = _signature(op.operands, op.results)
        yield f'    {results}"{op.name}"({_names(op.operands)}){attributes} : {signature}{location}'
    signature = _signature(function.arguments, function.ops[-1].operands)
    named = _entries({"sym_name": function.name, **attrs})
    yield f"  }}) {{function_type = {signature}, {named}}} : () -> ()"


def _names(values: Iterable[Value]) -> str:
    return ", ".join(f"%{value.number}" for value in values)


def _signature(operands: Iterable[Value], results: Iterable[Value]) -> str:
    return f"({', '.join(v.type for v in operands)}) -> ({', '.join(v.type for v in results)})"


def _entries(attrs: dict[str, Any]) -> str:
    return ", ".join(f"{key} = {_attribute(value)}" for key, value in attrs.items())


def _attribute(value: Any) -> str:
    match value:
        case bool():
            return str(value).lower()
        case int():
            return f"{value} : i64"
        case bytes():
            return _string(value)
        case list():
            return f"[{', '.join(map(_attribute, value))}]"
        case FloatAttr(bits):
            [number] = struct.unpack(">f", bits.to_bytes(4))
            return f"{number:.8e} : f32" if math.isfinite(number) else f"0x{bits:08X} : f32"
        case program.TypeAttr(name):
            return name
        case program.SymbolRefAttr(name):
            return f"@{_string(name)}"
        case program.ShapeAttr(sizes):
            spelled = "*" if sizes is None else "x".join(str(n).replace("-1", "?") for n in sizes)
            return f"#corert.shape<{spelled}>"
    return _dense(value)


def _dense(dense: DenseAttr) -> str:
    if not dense.content:
        elements = ""
    elif dense.type.name == "i1":
        # Versions of MLIR disagree on how booleans are packed into hexadecimal.
        flags = np.frombuffer(dense.content, bool)
        elements = str(
            flags.item() if flags.size == 1 else flags.reshape(dense.sizes).tolist()
        ).lower()
    else:
        elements = f'"0x{dense.content.hex().upper()}"'
    return f"dense<{elements}> : tensor<{''.join(f'{n}x' for n in dense.sizes)}{dense.type.name}>"


def _string(content: bytes) -> str:
    escaped = _NEEDS_ESCAPE.sub(lambda match: b"\\%02X" % ord(match[0]), content)
    return f'"{escaped.decode()}"'
