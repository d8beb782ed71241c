"""The options of a request, each declared once. They are frozen: `replace` makes other ones.

A field travels as the field of the same name in the contract's messages.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from graphwright_protos.errors import InvalidInputError, LimitError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Form, Sample
from graphwright_rewriters.support.limits import MAX_PATTERN_CHARACTERS, MAX_PATTERNS
from graphwright_rewriters.targets import DEFAULT_TARGET, HOST, Target

Shapes = Mapping[str, tuple[int | None, ...]]


@dataclass(frozen=True, kw_only=True)
class Check:
    """How to compare two models by running them. The defaults suit most models."""

    samples: Sequence[Sample] = ()
    """Real inputs, which are used first."""
    shapes: Shapes = field(default_factory=dict)
    """The shape in which to make up an input. None leaves a size to be chosen."""
    hold: Mapping[str, str] = field(default_factory=dict)
    """Inputs to hold at a fixed value. One value fills the whole input."""
    rtol: float | None = None
    """The error allowed, as a share of each value. By default it follows the dtype."""
    atol: float | None = None
    """The error allowed besides that. By default it follows each output's scale."""
    seed: int = 0
    """Picks the made-up inputs."""
    max_seconds: float | None = None
    """The budget of time. By default, 120."""
    max_memory_bytes: int | None = None
    """The budget of memory. By default 4 GiB, or 24 times the model if that is more, and at
    most half of what the machine has."""
    max_error: float | None = None
    """For a lossy model: the largest error allowed, as a share of an output's scale."""
    min_agreement: float | None = None
    """For a lossy model: the least share of top choices that must stay the same."""
    keep_difference: bool = False
    """Whether a verdict of different carries the input that shows it."""
    as_step: bool = False
    """Whether the graph is one step of a job, all of whose outputs run together."""
    finite_only: bool = False
    """Whether to leave out made-up inputs that are huge or not finite."""
    always_fed: Sequence[str] = ()
    """Inputs that have a default, and that are not to be tried without a value."""

    def __post_init__(self) -> None:
        for name in ("rtol", "atol", "max_seconds", "max_error"):
            value = getattr(self, name) or 0
            # A boundless budget asks only for the error to be measured.
            if not (0 <= value < math.inf or (name, value) == ("max_error", math.inf)):
                raise _invalid(f"{name} must be a number of at least 0, not {value}.")
        if not 0 <= (share := self.min_agreement or 0) <= 1:
            raise _invalid(f"min_agreement must be a share from 0 to 1, such as 0.99, not {share}.")

    @classmethod
    def from_message(cls, message: Message) -> Check:
        return cls(**_fields_of(message))

    @property
    def has_budget(self) -> bool:
        return self.max_error is not None or self.min_agreement is not None

    def without_budget(self) -> Check:
        return replace(self, max_error=None, min_agreement=None)

    def narrowed_by(self, other: Check) -> Check:
        """With what the other says about inputs, which comes first."""
        return replace(
            self,
            shapes={**self.shapes, **other.shapes},
            hold={**self.hold, **other.hold},
            finite_only=self.finite_only or other.finite_only,
            always_fed=(*self.always_fed, *other.always_fed),
        )


@dataclass(frozen=True, kw_only=True)
class Options:
    """Those of `rewrite`, `verify`, `profile` and `tune`. Each reads the ones that it has."""

    pipeline: str | None = None
    """Passes and presets. None is the default preset, and an empty string runs no pass."""
    inputs: Sequence[str] = ()
    """Tensors that callers feed, besides the placeholders, by name or signature key."""
    outputs: Sequence[str] = ()
    """Tensors that callers fetch, in the same way, and ops that they run."""
    target: Target = DEFAULT_TARGET
    """Where the result will run."""
    verify: Literal["auto", "require", "off"] = "auto"
    """Whether to check the result where that can be done, to insist on it, or to skip it."""
    check: Check = field(default_factory=Check)
    """Samples, shapes, tolerances and a budget for the check."""
    tags: Sequence[str] = ()
    """Which MetaGraph of a SavedModel to take."""
    signatures: Sequence[str] = ()
    """Which signatures to take. By default, all."""
    form: Form.ValueType = Form.FORM_UNSPECIFIED
    """The form in which to return the result."""
    warm_up: bool = False
    """Give a SavedModel TensorFlow Serving's warm-up file, made from the samples."""
    explain: Sequence[str] = ()
    """Nodes, or patterns with `*` and `?`, whose history the report is to have."""
    as_transforms: bool = False
    """Whether the pipeline is a recipe of the Graph Transform Tool."""
    client_cores: int = 0
    """The caller's number of cores, for passes that are not told the number to plan for."""
    shapes: Sequence[Shapes] = ()
    """Further shapes to time on made-up values."""
    max_seconds: float | None = None
    """The budget of time for `profile` or `tune`."""
    onednn: bool | None = None
    """The caller's `TF_ENABLE_ONEDNN_OPTS`, for the processes that are timed."""
    aim: Literal["latency", "start", "memory"] = "latency"
    """What `tune` is to make small."""

    def __post_init__(self) -> None:
        if not 0 <= (seconds := self.max_seconds or 0) < math.inf:
            raise _invalid(f"The seconds must be a number above 0, not {seconds}.")
        longest = max(map(len, self.explain), default=0)
        if len(self.explain) > MAX_PATTERNS or longest > MAX_PATTERN_CHARACTERS:
            raise LimitError(
                ErrorReason.LIMIT_EXCEEDED,
                f"--explain takes {MAX_PATTERNS} names of {MAX_PATTERN_CHARACTERS:,} characters at "
                "most. Use * in a name to ask for many nodes.",
            )

    @classmethod
    def from_message(cls, message: Message) -> Options:
        return cls(**_fields_of(message))

    def with_check(self, **changes: Any) -> Options:
        return replace(self, check=replace(self.check, **changes))


DEFAULT_OPTIONS = Options()


def _fields_of(message: Message) -> dict[str, Any]:
    """Those that are set. A message that only groups options, such as `Choice`, is flattened."""
    found: dict[str, Any] = {}
    for described, value in message.ListFields():
        if described.name == "check":
            found["check"] = Check.from_message(value)
        elif isinstance(value, Message):
            found |= _fields_of(value)
        else:
            found[described.name] = _decoded(described, value)
    return found


def _decoded(described: FieldDescriptor, value: Any) -> Any:
    if described.enum_type:
        if not (known := described.enum_type.values_by_number.get(value)):
            raise _invalid(f"The request's `{described.name}` is not a known value.")
        return value if described.name == "form" else known.name.rpartition("_")[2].lower()
    match described.name, value:
        case "target", _ if HOST in value.lower():
            raise _invalid(f"Only the caller knows what {HOST} is. Send its target, such as x86.")
        case "target", _:
            return Target.parse(value)
        case "shapes", Mapping():
            return _shapes(value)
        case "shapes", _:
            return tuple(_shapes(sizes.by_input) for sizes in value)
        case _, Mapping():
            return dict(value)
    return value if isinstance(value, str | int | float) else tuple(value)


def _shapes(dimensions: Mapping[str, Any]) -> Shapes:
    return {
        name: tuple(None if size == -1 else size for size in shape.sizes)
        for name, shape in sorted(dimensions.items())
    }


def _invalid(problem: str) -> InvalidInputError:
    return InvalidInputError(ErrorReason.INVALID_OPTION, problem)
