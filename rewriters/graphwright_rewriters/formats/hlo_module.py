"""An XLA HLO module: as `HloModuleProto`, `HloProto` or `HloSnapshot`, or as HLO text."""

from __future__ import annotations

import importlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from tensorflow.compiler.xla.service.hlo_pb2 import HloModuleProto, HloProto, HloSnapshot

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.report_pb2 import Diff, Inspection, Report
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Form
from graphwright_rewriters.diff.modules import diff_modules, inspect_module
from graphwright_rewriters.formats.files.encoding import (
    Source,
    describe_form,
    encode,
    is_misread,
    is_text_form,
    pack,
)
from graphwright_rewriters.formats.files.folder import Files
from graphwright_rewriters.formats.model import Draft, IRKind, Model, Purpose
from graphwright_rewriters.graph.weights import Weights
from graphwright_rewriters.hlo import Module
from graphwright_rewriters.hlo.check import check_module
from graphwright_rewriters.options import Options

INSTALL_JAX = "Install it by running `pip install '.[jax]'` in Graphwright's folder."

_KINDS = (HloModuleProto, HloProto, HloSnapshot)
_HLO_TEXT = re.compile(rb"^(\xef\xbb\xbf)?[ \t]*(HloModule|ENTRY|ROOT)\s", re.MULTILINE)
_TEXT_FIELDS = {b"computations": HloModuleProto, b"hlo_module": HloProto, b"hlo": HloSnapshot}
_TEXT_PROTO = re.compile(rb"^(?:\xef\xbb\xbf)?(computations|hlo_module|hlo):? *[{<]", re.MULTILINE)
_MAX_DETAIL_CHARACTERS = 300
# Strings and comments are matched only so that they are passed over.
_ELISION = re.compile(
    r'"(?:\\.|[^"\\])*+"?|//[^\n]*|/\*.*?(?:\*/|\Z)'
    r"|(?P<constant>\bconstant\s*\(\s*\{\s*\.\.\.\s*\}\s*\))|(?P<other>\.\.\.)",
    re.DOTALL,
)
_STAND_IN = "graphwright.elided"
_CUSTOM_CALL_FIELDS = (
    *("custom_call_target", "custom_call_api_version", "precision_config"),
    *("feature_group_count", "batch_group_count"),
)


@dataclass(frozen=True)
class HloModel(Model):
    """A module, and what is needed to return it in the form that it came in."""

    ir_kind = IRKind.HLO
    default_pipeline = "prepare_cpu_parallelism"
    precedence = 30

    message: Any
    """An `HloModuleProto`, or one of the two messages that wrap one."""
    name: str
    form: Form.ValueType
    is_hlo_text: bool = False

    @classmethod
    def read(cls, source: Source, others: Files, options: Options) -> Model | None:
        if others:
            return None
        return _read_text(source) if source.is_text else _read_binary(source)

    def __reduce__(self) -> tuple[Any, ...]:
        # XLA's messages name a module that does not exist, so they cannot be pickled themselves.
        kind = _KINDS.index(type(self.message))
        content = self.message.SerializeToString()
        return _unpickle, (kind, content, self.name, self.form, self.is_hlo_text)

    @property
    def module(self) -> HloModuleProto:
        return _module_of(self.message)

    @property
    def description(self) -> str:
        if self.is_hlo_text:
            return "HLO text"
        return f"{describe_form(self.form)} {self.message.DESCRIPTOR.name}"

    @property
    def _has_buffer_assignment(self) -> bool:
        wrapper = _wrapper_of(self.message)
        return wrapper is not None and bool(wrapper.HasField("buffer_assignment"))

    def check(self, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> None:
        self._open(inputs, outputs)

    def inspect(self, size: int) -> Inspection:
        return inspect_module(self._open(), self.description, size)

    def draft(self, purpose: Purpose, report: Report) -> Draft:
        return _ModuleDraft(self, purpose, report)

    def _open(self, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> Module:
        with self._opening(sum(len(body.instructions) for body in self.module.computations)):
            if inputs or outputs:
                raise InvalidInputError(
                    ErrorReason.INVALID_OPTION,
                    "An HLO module has its own parameters and root. Name no inputs or outputs.",
                )
            module = Module(self.module)
            check_module(module)
        return module

    def _copy(self) -> Self:
        message = type(self.message)()
        message.CopyFrom(self.message)
        return replace(self, message=message)

    def _with_module(self, module: HloModuleProto) -> Self:
        """The model around an edited module. A buffer assignment no longer holds, so it goes."""
        model = self._copy()
        model.module.CopyFrom(module)
        if self._has_buffer_assignment:
            _wrapper_of(model.message).ClearField("buffer_assignment")
        return model

    def save(self, form: Form.ValueType) -> Files:
        form = form or self.form
        was_text_proto = is_text_form(self.form) and not self.is_hlo_text
        if is_text_form(form) and not was_text_proto:
            return {self.name: pack([_to_text(self.module)], form)}
        if self.is_hlo_text and (elided := Module(self.module).elided_constants()):
            raise InvalidInputError(
                ErrorReason.INVALID_OPTION,
                f"{self.name} leaves out the values of {elided[0].label!r}, as "
                "`constant({...})`, and a binary module needs them. Give the output a name that "
                "ends in .hlo, or dump the module again with --xla_dump_large_constants or "
                "--xla_dump_hlo_as_proto.",
            )
        return {self.name: encode(self.message, form, Weights())}

    def diff_from(self, before: Model, sizes: tuple[int, int]) -> Diff:
        assert isinstance(before, HloModel)
        return diff_modules(Module(before.module), Module(self.module), sizes)


class _ModuleDraft(Draft):
    program: Module

    def __init__(self, model: HloModel, purpose: Purpose, report: Report) -> None:
        super().__init__(purpose, report)
        self._model = model
        self.program = model._copy()._open(purpose.options.inputs, purpose.options.outputs)
        entry = self.program.entry
        self.report_interface([parameter.name for parameter in entry.parameters], [entry.root.name])

    def finish(self) -> Model:
        if (edited := self.program.store()) == self._model.module:
            return self._model
        if self._model._has_buffer_assignment:
            self.report.warnings.append(
                "The buffer assignment was for the old module, and is dropped."
            )
        return self._model._with_module(edited)


def _read_text(source: Source) -> HloModel | None:
    """The module in a text file, or None if the text is not HLO."""
    if match := _TEXT_PROTO.search(source.content):
        return HloModel(source.parse(_TEXT_FIELDS[match[1]]), source.name, source.form)
    if not _HLO_TEXT.search(source.content):
        return None
    try:
        module = _xla().hlo_module_from_text(_with_stand_ins(source))
    except RuntimeError as error:
        # The parser lists each way in which it tried to read the line.
        found = re.findall(r"(\d+):\d+: error: (.*)", str(error))
        problems = "; ".join(dict.fromkeys(problem.rstrip(":") for _, problem in found[:3]))
        detail = f"line {found[0][0]}: {problems}" if found else str(error).partition("\n")[0]
        raise source.malformed(f"not valid HLO text: {detail[:_MAX_DETAIL_CHARACTERS]}") from None
    proto = HloModuleProto.FromString(module.as_serialized_hlo_module_proto())
    proto.id = 0  # The parser numbers modules as it goes, and the same request must repeat.
    for instruction in (i for computation in proto.computations for i in computation.instructions):
        if instruction.custom_call_target == _STAND_IN:
            instruction.opcode = "constant"
            for name in _CUSTOM_CALL_FIELDS:
                instruction.ClearField(name)
    return HloModel(proto, source.name, source.form, is_hlo_text=True)


def _with_stand_ins(source: Source) -> str:
    """The text, with a custom call for each elided constant, whose values XLA would make up."""
    text = source.text().replace("\r\n", "\n")

    def replacement(match: re.Match[str]) -> str:
        if match["other"]:
            line = text.count("\n", 0, match.start()) + 1
            raise source.malformed(
                f"line {line} leaves something out as `...`. Only a whole constant may be, as "
                "`constant({...})`."
            )
        if not match["constant"]:
            return match[0]
        return f'custom-call(), custom_call_target="{_STAND_IN}"' + "\n" * match[0].count("\n")

    return _ELISION.sub(replacement, text) if "..." in text else text


def _read_binary(source: Source) -> HloModel | None:
    """The module in a binary file, or None if the file is not HLO."""
    for kind in _KINDS:
        try:
            message = source.parse(kind)
        except InvalidInputError:
            continue
        module = _module_of(message)
        named = module.name.isprintable() and module.entry_computation_name.isprintable()
        if (
            named
            and (module.computations or module.entry_computation_name)
            and not is_misread(module)
        ):
            return HloModel(message, source.name, source.form)
    return None


def _unpickle(kind: int, content: bytes, *fields: Any) -> HloModel:
    return HloModel(_KINDS[kind].FromString(content), *fields)


def _wrapper_of(message: Any) -> Any:
    wrapper = message.hlo if isinstance(message, HloSnapshot) else message
    return wrapper if isinstance(wrapper, HloProto) else None


def _module_of(message: Any) -> HloModuleProto:
    wrapper = _wrapper_of(message)
    return message if wrapper is None else wrapper.hlo_module


def _to_text(module: HloModuleProto) -> bytes:
    xla = _xla()
    options = xla.HloPrintOptions()
    options.print_large_constants = options.print_backend_config = options.print_metadata = True
    try:
        parsed = xla.HloModule.from_serialized_hlo_module_proto(module.SerializeToString())
    except RuntimeError as error:
        raise InvalidInputError(
            ErrorReason.INVALID_NODE,
            f"XLA does not accept the module, so it cannot be written as text: {error!s:.300}",
        ) from None
    return str(parsed.to_string(options)).encode()


def _xla() -> Any:
    try:
        return importlib.import_module("jaxlib._hlo")
    except ImportError:
        raise InvalidInputError(
            ErrorReason.UNSUPPORTED_FORMAT, f"HLO text needs the jax extra. {INSTALL_JAX}"
        ) from None
