"""The outline of a TFLite file: its signatures, its ops, and whether it may run."""

from __future__ import annotations

import math
import struct
from collections import Counter
from typing import Any, NamedTuple

from tensorflow.lite.python import schema_py_generated as schema

from graphwright_rewriters.graph.tensors import Shape
from graphwright_rewriters.support import limits

_OPS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_DTYPES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
# Each stands for code that is not the interpreter's own. A Flex op is a custom one.
_FOREIGN_OPS = ("CUSTOM", "DELEGATE", "STABLEHLO_CUSTOM_CALL")
_NARROW_DTYPES = ("float16", "bfloat16", "int8", "uint8", "int4")
_MAX_RANK = 64


class Port(NamedTuple):
    """An input or an output."""

    tensor: str
    dtype: str
    shape: Shape | None


class LiteSignature(NamedTuple):
    """A signature. A file with none has one with no key, whose ports have their tensors' names."""

    inputs: dict[str, Port]
    outputs: dict[str, Port]


class Outline(NamedTuple):
    signatures: dict[str, LiteSignature]
    routines: int
    """The subgraphs that signatures run. Several keys may stand for one."""
    ops: Counter[str]
    functions: int
    """The subgraphs that only ops call: branches, loops and set-ups."""
    parameters: int
    keeps_state: bool
    """Whether an op, such as a fused LSTM, carries its state into the next call."""
    is_quantized: bool
    obstacle: str
    """Why it may not run, if it may not."""


def read_outline(content: bytes | memoryview) -> Outline:
    """A `ValueError` if the file is damaged."""
    try:
        return _outline(schema.Model.GetRootAs(content, 0), len(content))
    except (struct.error, IndexError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(error) from None


def _outline(model: Any, size: int) -> Outline:
    # Lists may share their entries, so a small file could describe a huge model.
    allowance = min(size // 4, 4 * limits.MAX_NODES)

    def listed(owner: Any, field: str) -> list[Any]:
        nonlocal allowance
        count = getattr(owner, f"{field}Length")()
        if (allowance := allowance - count) < 0:
            raise ValueError(field)
        return list(map(getattr(owner, field), range(count)))

    def port(graph: Any, index: int) -> Port:
        tensor = graph.Tensors(index)
        sizes = listed(tensor, "ShapeSignature") or listed(tensor, "Shape")
        shape = tuple(None if size < 0 else size for size in sizes)
        is_ranked = bool(sizes) or tensor.HasRank()
        return Port(_text(tensor.Name()), _DTYPES[tensor.Type()], shape if is_ranked else None)

    codes, graphs = list(map(_op_name, listed(model, "OperatorCodes"))), listed(model, "Subgraphs")
    signatures = listed(model, "SignatureDefs")
    interfaces = {
        _text(signature.SignatureKey()): LiteSignature(
            *(
                {
                    _text(entry.Name()): port(
                        graphs[signature.SubgraphIndex()], entry.TensorIndex()
                    )
                    for entry in listed(signature, role)
                }
                for role in ("Inputs", "Outputs")
            )
        )
        for signature in signatures
    }
    if not interfaces:
        ports = ([port(graphs[0], i) for i in listed(graphs[0], r)] for r in ("Inputs", "Outputs"))
        interfaces[""] = LiteSignature(*({port.tensor: port for port in found} for found in ports))
    tensors = [tensor for graph in graphs for tensor in listed(graph, "Tensors")]
    filled = [buffer.DataLength() > 0 or buffer.Size() > 0 for buffer in listed(model, "Buffers")]
    weights = {t.Buffer(): t for t in tensors if filled[t.Buffer()] and t.ShapeLength() < _MAX_RANK}
    foreign = [name for name, is_foreign in codes if is_foreign]
    obstacle = f"it has the custom or Flex op {foreign[0]!r}" if foreign else ""
    if model.ExternalBuffersLength() or model.ExternalBufferGroupsLength():
        obstacle = "it reads its weights from other files"
    routines = len({signature.SubgraphIndex() for signature in signatures}) or 1
    return Outline(
        interfaces,
        routines,
        Counter(
            codes[op.OpcodeIndex()][0] for graph in graphs for op in listed(graph, "Operators")
        ),
        len(graphs) - routines,
        sum(abs(math.prod(listed(tensor, "Shape"))) for tensor in weights.values()) % 2**63,
        any(tensor.IsVariable() for tensor in tensors),
        any(_DTYPES.get(tensor.Type()) in _NARROW_DTYPES for tensor in weights.values()),
        obstacle,
    )


def _op_name(code: Any) -> tuple[str, bool]:
    """With whether it is foreign. Old files have the number in another field."""
    names = [_OPS.get(number) for number in (code.BuiltinCode(), code.DeprecatedBuiltinCode())]
    name = _OPS.get(max(code.BuiltinCode(), code.DeprecatedBuiltinCode()), "UNKNOWN")
    is_foreign = any(found is None or found in _FOREIGN_OPS for found in names)
    return _text(code.CustomCode()) or name if is_foreign else name, is_foreign


def _text(content: bytes | None) -> str:
    return (content or b"").decode(errors="replace")
