"""An HLO module, compiled by jaxlib's XLA for the CPU. JAX is optional, so it is imported late."""

from __future__ import annotations

import importlib.metadata
import importlib.util
from pathlib import Path

from tensorflow.compiler.xla.service.hlo_pb2 import HloModuleProto

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.formats import Files, Model
from graphwright_rewriters.formats.hlo_module import INSTALL_JAX, HloModel
from graphwright_rewriters.hlo import Module
from graphwright_rewriters.isolation.allowlist import forbidden_instruction
from graphwright_rewriters.runtimes import traces
from graphwright_rewriters.runtimes.base import (
    Binding,
    FileRuntime,
    Repeat,
    Request,
    Runner,
    Values,
    Wanted,
)

_MODULE_FILE = "module.pb"


class XlaRuntime(FileRuntime):
    name = "XLA"
    title = "XLA's compiler"
    precedence = 50

    def serves(self, model: Model) -> bool:
        return isinstance(model, HloModel)

    @classmethod
    def check_installed(cls) -> None:
        if not has_jax():
            message = f"Timing HLO needs the jax extra. {INSTALL_JAX}"
            raise InvalidInputError(ErrorReason.CANNOT_RUN, message)

    def package(self, model: HloModel) -> Files:
        model.check()
        if reason := refusal(Module(model.module)):
            message = f"{reason} Only a module that is wholly on the allowlist is timed."
            raise InvalidInputError(ErrorReason.FORBIDDEN_OP, message)
        return {_MODULE_FILE: model.module.SerializeToString()}

    def bind(self, model: HloModel, signature: str, inputs: Wanted, outputs: Wanted) -> Binding:
        """Arguments and results go by their order."""
        fed, fetched = ({k: tensor for k, (_, tensor) in w.items()} for w in (inputs, outputs))
        return Binding("", fed, fetched)

    def start(self) -> str:
        import jax

        jax.jit(lambda x: x + 1)(1)
        return f"XLA of jaxlib {importlib.metadata.version('jaxlib')}"

    def load(self, program: Path) -> Runner:
        proto = HloModuleProto.FromString((program / _MODULE_FILE).read_bytes())
        return ModuleRunner(proto, is_stock=True)


def has_jax() -> bool:
    return importlib.util.find_spec("jax") is not None


def refusal(module: Module) -> str:
    """Why it may not run, if it may not."""
    if not (culprit := forbidden_instruction(module)):
        return ""
    what = culprit.proto.custom_call_target or culprit.opcode
    return f"{what!r} is never run, and {culprit.label!r} is one."


class ModuleRunner(Runner):
    def __init__(self, proto: HloModuleProto, *, is_stock: bool = False) -> None:
        """With `is_stock`, a module that XLA has yet to optimize gets XLA's own partitions."""
        from graphwright_rewriters.isolation.xla import CompiledModule

        self.compiled = CompiledModule(proto, is_stock=is_stock)

    def run(self, request: Request, seconds: float) -> Values:
        results = self.compiled.run(list(request.inputs.values()))
        return dict(zip(request.outputs, results, strict=True))

    def repeat(self, request: Request) -> Repeat:
        return self.compiled.ready(list(request.inputs.values()))

    def trace(self, request: Request, calls: Repeat) -> list[traces.Event]:
        return traces.under_jax(calls)
