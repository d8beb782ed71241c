"""Compiles and runs an HLO module on XLA's CPU backend, with its partitions in force.

jaxlib compiles only StableHLO, which has no partitions. But it hands a hook the module at the end
of its passes, and compiles what the hook returns. That gives two routes:

- A module that has been through those passes replaces an empty one of the same signature.
- Any other goes through them, with its partitions in attributes that survive, and the hook puts
  them back on the loops that its instructions end up in.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.extend.xla
import numpy as np
from jaxlib import _hlo, _jax
from tensorflow.compiler.xla.service.hlo_pb2 import HloModuleProto
from tensorflow.compiler.xla.xla_data_pb2 import ShapeProto

from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.hlo import Module, partitions, shapes
from graphwright_rewriters.isolation import xla_harness as harness
from graphwright_rewriters.isolation.allowlist import forbidden_instruction
from graphwright_rewriters.isolation.session import RunError

_PARTITIONS_ATTRIBUTE = "graphwright_partitions"
_HOOK = "graphwright_check"


def is_optimized(module: Module) -> bool:
    """Whether the module has been through XLA's passes, and so cannot go back to StableHLO."""
    return any(i.opcode in ("fusion", "bitcast") for i in module.instructions())


class CompiledModule:
    """A compiled module. It takes and gives the arrays in its parameters and result, in order."""

    def __init__(self, proto: HloModuleProto, *, is_stock: bool = False) -> None:
        """With `is_stock`, one that goes through XLA's passes gets XLA's own partitions."""
        module = Module(HloModuleProto.FromString(proto.SerializeToString()))
        assert forbidden_instruction(module) is None
        self.partitions_in_force = 0
        optimized = is_optimized(module)
        harness.prepare(module)
        if optimized:
            self.partitions_in_force = sum(
                bool(partitions.read_partitions(i)) for i in module.instructions()
            )
            replacement = module.store().SerializeToString()
            self._compiled = _compile(harness.shell(module), lambda _: replacement)
        elif is_stock:
            self._compiled = _compile(module.store(), lambda same: same, assigns_tasks=True)
        else:
            for instruction in module.instructions():
                if counts := partitions.read_partitions(instruction):
                    marker = json.dumps([partitions.outer_sizes(instruction.shape), counts])
                    instruction.proto.frontend_attributes.map[_PARTITIONS_ATTRIBUTE] = marker
                    instruction.proto.ClearField("backend_config")
            self._compiled = _compile(module.store(), self._restore_partitions)

    def run(self, arguments: Sequence[Array]) -> list[Array]:
        with _xla_errors(), jax.enable_x64(True):
            results = self._compiled.execute([jax.device_put(value) for value in arguments])
            return [np.array(result) for result in results]

    def ready(self, arguments: Sequence[Array]) -> Callable[[], object]:
        """A run that can be repeated, with nothing copied in or out."""
        with _xla_errors(), jax.enable_x64(True):
            placed = [jax.device_put(value) for value in arguments]
        return lambda: [result.block_until_ready() for result in self._compiled.execute(placed)]

    def _restore_partitions(self, serialized: bytes) -> bytes:
        module = Module(HloModuleProto.FromString(serialized))
        for instruction in module.instructions():
            is_loop = instruction.proto.fusion_kind == "kLoop"
            members = list(instruction.callees[0]) if is_loop else []
            if any(member.opcode in ("dynamic-update-slice", "scatter") for member in members):
                continue
            for member in members:
                marker = member.proto.frontend_attributes.map.get(_PARTITIONS_ATTRIBUTE)
                sizes, counts = json.loads(marker) if marker else (None, [])
                if sizes == partitions.outer_sizes(instruction.shape):
                    partitions.write_partitions(instruction, counts)
                    self.partitions_in_force += 1
                    break
        return bytes(module.store().SerializeToString())


def numpy_dtype(shape: ShapeProto) -> np.dtype[Any]:
    """The dtype of an array's elements. A `TypeError` if there is none."""
    with contextlib.suppress(RuntimeError, ValueError):
        element_type = _hlo.PrimitiveType(shape.element_type)
        dtype: np.dtype[Any] = _hlo.Shape.array_shape(element_type, ()).numpy_dtype()
        return dtype
    raise TypeError(shapes.type_name(shape))


def _compile(
    module: HloModuleProto, hook: Callable[[bytes], bytes], *, assigns_tasks: bool = False
) -> Any:
    [device] = jax.devices("cpu")[:1]
    options = _jax.CompileOptions()
    if not assigns_tasks:
        options.env_option_overrides = [("xla_disable_hlo_passes", "cpu-parallel-task-assigner")]
    jax.extend.xla.register_hlo_module_transformation(hook, name=_HOOK, platforms="cpu")
    try:
        with _xla_errors():
            program = _jax.mlir.hlo_to_stablehlo(module.SerializeToString())
            return device.client.compile_and_load(program, [device], options)
    finally:
        jax.extend.xla.clear_hlo_module_transformation(_HOOK, platforms="cpu")


@contextlib.contextmanager
def _xla_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise RunError(error) from None
