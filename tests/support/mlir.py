"""Reads a lowered program back from its text, with MLIR's own parser."""

import itertools
import re

import numpy as np
from jaxlib.mlir import ir

from graphwright_rewriters.corert import program
from graphwright_rewriters.corert.attributes import DTYPES


def read_program(text):
    with ir.Context() as context:
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(text.decode("ascii"))
        assert module.operation.verify()
        operations = [view.operation for view in module.body.operations]
        inputs, outputs = (
            [name.decode() for name in _attribute(operations[0].attributes[f"graphwright.{key}"])]
            for key in ("inputs", "outputs")
        )
        return program.Program(list(map(_function, operations)), inputs, outputs)


def _function(operation):
    [block] = operation.regions[0].blocks
    numbers, values = itertools.count(), {}

    def define(found):
        values.update((value, program.Value(next(numbers), str(value.type))) for value in found)
        return [values[value] for value in found]

    function = program.FuncOp(
        _attribute(operation.attributes["sym_name"]), define(list(block.arguments))
    )
    for op in (view.operation for view in block.operations):
        attrs = {name: _named_attribute(op, name) for name in op.attributes}
        source = op.location.name_str if isinstance(op.location, ir.NameLoc) else ""
        operands = [values[value] for value in op.operands]
        function.ops.append(
            program.Operation(op.name, operands, define(list(op.results)), attrs, source)
        )
    return function


def _named_attribute(op, name):
    # MLIR's bindings cannot hand over a complex tensor, so its own printing of one is read.
    printed = str(op) if op.name == "corert.const_dense_tensor" else ""
    if found := re.search(r"dense<(.*)> : tensor<([\dx]*)(complex<f\d+>)>", printed):
        sizes = tuple(int(size) for size in found[2].split("x") if size)
        return _from_printed(found[1], program.TypeAttr(found[3]), sizes)
    return _attribute(op.attributes[name])


def _from_printed(elements, kind, sizes):
    numbers = np.array([float(number) for number in re.findall(r"[-+.\de]+", elements)])
    numbers = numbers.view(complex) if kind.name.startswith("complex") else numbers
    return program.DenseAttr(kind, sizes, numbers.astype(DTYPES[kind].as_numpy_dtype).tobytes())


def _attribute(attr):
    if isinstance(attr, ir.ArrayAttr):
        return [_attribute(item) for item in attr]
    if isinstance(attr, ir.BoolAttr | ir.IntegerAttr):
        return attr.value
    if isinstance(attr, ir.StringAttr):
        return attr.value_bytes
    if isinstance(attr, ir.FloatAttr):
        return program.FloatAttr(int(np.float32(attr.value).view(np.uint32)))
    if isinstance(attr, ir.TypeAttr):
        return program.TypeAttr(str(attr.value))
    if isinstance(attr, ir.FlatSymbolRefAttr):
        return program.SymbolRefAttr(attr.value.encode())
    if isinstance(attr, ir.DenseElementsAttr):
        return _dense(attr)
    sizes = re.fullmatch(r"#corert.shape<(.*)>", str(attr))[1]
    return program.ShapeAttr(
        None if sizes == "*" else tuple(int(n) for n in sizes.replace("?", "-1").split("x") if n)
    )


def _dense(attr):
    kind, sizes = program.TypeAttr(str(attr.type.element_type)), tuple(attr.type.shape)
    if kind.name == "bf16":
        return _from_printed(str(attr).partition(" : ")[0].removeprefix("dense"), kind, sizes)
    return program.DenseAttr(kind, sizes, np.array(attr).tobytes() if 0 not in sizes else b"")


def normalized(lowered):
    """The program with every dense tensor written out, since MLIR shortens one that repeats."""

    def expand(value):
        if isinstance(value, list):
            return list(map(expand, value))
        if isinstance(value, program.DenseAttr) and len(value.content) == DTYPES[value.type].size:
            return program.DenseAttr(
                value.type, value.sizes, value.content * int(np.prod(value.sizes))
            )
        return value

    for function in lowered.functions:
        for op in function.ops:
            op.attrs = {key: expand(value) for key, value in op.attrs.items()}
    return lowered
