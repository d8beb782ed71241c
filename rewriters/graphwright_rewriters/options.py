"""The options of a request, each declared once. They are frozen: `replace` makes other ones.

A field travels as the field of the same name in the contract's messages. One that is declared by
`option` is also a flag, a Python keyword and a batch's key, of each call whose message has it.
Messages name it by its field, in backquotes, as in "Raise `check.max_seconds`."
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Literal, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from graphwright_protos.errors import LimitError, invalid_option
from graphwright_protos.v1.rewriter_pb2 import Dimensions, ErrorReason, Form, InputShapes
from graphwright_rewriters.support.data_sets import with_data_sets_read
from graphwright_rewriters.support.limits import MAX_PATTERN_CHARACTERS, MAX_PATTERNS
from graphwright_rewriters.targets import DEFAULT_TARGET, HOST, PLATFORMS, Target

Shapes = Mapping[str, Sequence[int | None]]
Holds = Mapping[str, Any]
"""A caller gives any values, and the engine gets each as JSON or as plain text."""
Samples = Any
"""A caller gives files, arrays or data sets, and the engine gets a sequence of `Sample`s."""
SHARE, MIB = "SHARE", "MiB"
"""As a `metavar`, these say that a flag may be a percentage, and that flags and keys are in MiB."""

_M = TypeVar("_M", bound=Message)


def option(
    default: Any, help: str, metavar: str | None = None, *, key: str = "", flag: str = ""
) -> Any:
    """A field that callers may set. Its key is by default its name, and its flag that key.

    A class as the default stands for a new instance of it.
    """
    described = {"help": help, "metavar": metavar, "key": key, "flag": flag}
    if isinstance(default, type):
        return field(default_factory=default, metadata=described)
    return field(default=default, metadata=described)


def _require(options: object, name: str, what: str, holds: Callable[[Any], bool]) -> None:
    """The client checks types, as the contract does on a server."""
    if isinstance(value := getattr(options, name), Real) and not holds(value):
        raise invalid_option(
            f"`{'check.' * isinstance(options, Check)}{name}` must be {what}, not {value}."
        )


@dataclass(frozen=True, kw_only=True)
class Check:
    """How to compare two models by running them. The defaults suit most models.

    Besides files, `samples` may be a `tf.data.Dataset` or another iterable of batches, or a list in
    which each maps input names to arrays, strings or `Path`s.
    """

    samples: Samples = option(
        (),
        "Real inputs: an .npz or .npy, CSV, lines of text, a folder of images, a TFRecord, a REST "
        "request, or raw bytes. The files of different NAMEs are fed together.",
        "[NAME=]FILE",
        flag="sample",
    )
    shapes: Shapes = option(
        dict,
        "The shape in which to make up an input. A .tflite output starts at it, and takes from it "
        "any size that cannot stay open.",
        "NAME=1,?,3",
        key="shape",
    )
    hold: Holds = option(dict, "Hold an input at a value, which fills all of it.", "NAME=VALUE")
    rtol: float | None = option(
        None, "The error allowed, as a share of each value. By default it follows the dtype.", "X"
    )
    atol: float | None = option(
        None, "The error allowed besides that. By default it follows each output's scale.", "X"
    )
    max_error: float | None = option(
        None,
        "For a lossy model: the largest error, as a share of an output's scale: 0.02 or 2%.",
        SHARE,
    )
    min_agreement: float | None = option(
        None, "For a lossy model: how often the top choice must stay the same.", SHARE
    )
    seed: int = option(0, "Picks the made-up inputs.", "N")
    max_seconds: float | None = option(
        None, "The check's budget of time. By default, 120.", "S", key="verify_seconds"
    )
    max_memory_bytes: int | None = option(
        None,
        "The check's budget of memory. By default 4 GiB, or 24 times the model if that is more, "
        "and at most half of what the machine has.",
        MIB,
        key="verify_memory",
    )
    keep_difference: bool = False
    """Whether a verdict of different carries the input that shows it."""
    as_step: bool = False
    """Whether the graph is one step of a job, all of whose outputs run together."""
    finite_only: bool = False
    """Whether to leave out made-up inputs that are huge or not finite."""
    always_fed: Sequence[str] = ()
    """Inputs that have a default, and that are not to be tried without a value."""
    held_back: Samples = ()
    """The part of the samples that calibration did not see. It is also measured by itself."""

    def __post_init__(self) -> None:
        # An iterator gives its batches once, and a check may serve several calls.
        object.__setattr__(self, "samples", with_data_sets_read(self.samples))

    def _refuse_bad_values(self) -> None:
        """`Options` asks, so that it is a call that fails, and names them in its own way."""
        for name in ("rtol", "atol", "max_seconds"):
            _require(self, name, "a number of at least 0", lambda value: 0 <= value < math.inf)
        # A boundless budget asks only for the error to be measured.
        _require(self, "max_error", "a number of at least 0", lambda value: value >= 0)
        _require(self, "min_agreement", "a share from 0 to 1, such as 0.99", lambda v: 0 <= v <= 1)
        _require(self, "seed", f"from 0 to {2**32 - 1}", lambda value: 0 <= value < 2**32)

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

    pipeline: str | None = option(
        None, "Passes and presets. See `graphwright passes`. An empty one runs no pass."
    )
    inputs: Sequence[str] = option(
        (), "Tensors or signature keys that callers feed, besides the placeholders.", "A,B"
    )
    outputs: Sequence[str] = option(
        (),
        "Tensors or signature keys that callers fetch, and ops that they run. By default, those "
        "of the signatures, or else the nodes that nothing consumes.",
        "C,D",
    )
    target: Target = option(
        DEFAULT_TARGET,
        f"Where the model will run: {', '.join(PLATFORMS)}, or {HOST} for this machine, each with "
        "or without +xla. By default, portable.",
        "TARGET",
    )
    tags: Sequence[str] = option((), "Which MetaGraph of a SavedModel to take.", "A,B")
    signatures: Sequence[str] = option(
        (), "Which signatures to take. By default, all.", "NAME", flag="signature"
    )
    verify: Literal["auto", "require", "off"] = option(
        "auto",
        "auto returns a result that cannot be checked, require refuses it, and off skips it.",
    )
    check: Check = option(Check, "Samples, shapes, tolerances and a budget for the check.")
    warm_up: bool = option(
        False, "Give a SavedModel TensorFlow Serving's warm-up file, made from `check.samples`."
    )
    explain: Sequence[str] = option(
        (), "Tell what happened to these nodes. A name may have * and ?.", "NODE"
    )
    shapes: Sequence[Shapes] = option(
        (),
        "Shapes to time on made-up values. An input may have several.",
        "NAME=1,?,3",
        flag="shape",
    )
    max_seconds: float | None = option(
        None,
        "The budget of time for one model. By default, 60 to profile, and 300 to tune or reduce.",
        "N",
        key="seconds",
    )
    aim: Literal["latency", "start", "memory"] = option(
        "latency", "What tuning makes small: a call's time, that of the first result, or memory."
    )
    form: Form.ValueType = Form.FORM_UNSPECIFIED
    """The form in which to return the result."""
    as_transforms: bool = False
    """Whether the pipeline is a recipe of the Graph Transform Tool."""
    client_cores: int = 0
    """The caller's number of cores, for passes that are not told the number to plan for."""
    onednn: bool | None = None
    """The caller's `TF_ENABLE_ONEDNN_OPTS`, for the processes that are timed."""

    def __post_init__(self) -> None:
        self.check._refuse_bad_values()
        _require(self, "max_seconds", "a number above 0", lambda value: 0 < value < math.inf)
        longest = max(map(len, self.explain), default=0)
        if len(self.explain) > MAX_PATTERNS or longest > MAX_PATTERN_CHARACTERS:
            raise LimitError(
                ErrorReason.LIMIT_EXCEEDED,
                f"`explain` takes {MAX_PATTERNS} names of {MAX_PATTERN_CHARACTERS:,} characters at "
                "most. Use * in a name to ask for many nodes.",
            )

    @classmethod
    def from_message(cls, message: Message) -> Options:
        return cls(**_fields_of(message))

    def to_message(self, kind: type[_M]) -> _M:
        """Such as `RewriteOptions`, with those of the options that it has fields for."""
        try:
            return _message_of(self, kind)
        except ValueError as error:
            raise invalid_option(f"An option's value cannot be sent: {error}.") from None

    def with_check(self, **changes: Any) -> Options:
        return replace(self, check=replace(self.check, **changes))


DEFAULT_OPTIONS = Options()


def _fields_of(message: Message) -> dict[str, Any]:
    """Those that are set. A message that only groups options, such as `Choice`, is flattened."""
    found: dict[str, Any] = {}
    for described, value in message.ListFields():
        if described.name == "check":
            found["check"] = Check(**_fields_of(value))
        elif isinstance(value, Message):
            found |= _fields_of(value)
        else:
            found[described.name] = _decoded(described, value)
    return found


def _message_of(options: Options | Check, kind: type[_M]) -> _M:
    values = {}
    for described in kind.DESCRIPTOR.fields:
        if (name := described.name) == "check" or not hasattr(options, name):
            values[name] = _message_of(getattr(options, name, options), type(getattr(kind(), name)))
        else:
            values[name] = _encoded(described, getattr(options, name))
    return kind(**values)


def _decoded(described: FieldDescriptor, value: Any) -> Any:
    if described.enum_type:
        if not (known := described.enum_type.values_by_number.get(value)):
            raise invalid_option(f"The request's `{described.name}` is not a known value.")
        name = known.name.removeprefix(_prefix(described)).lower()
        return value if described.name == "form" else name
    match described.name, value:
        case "target", _ if HOST in value.lower():
            raise invalid_option(
                f"Only the caller knows what {HOST} is. Send its target, such as x86."
            )
        case "target", _:
            return Target.parse(value)
        case "shapes", Mapping():
            return _shapes(value)
        case "shapes", _:
            return tuple(_shapes(sizes.by_input) for sizes in value)
        case _, Mapping():
            return dict(value)
    return value if isinstance(value, str | int | float) else tuple(value)


def _encoded(described: Any, value: Any) -> Any:
    match described.name, value:
        case _, str() if described.enum_type:
            return _prefix(described) + value.upper()
        case "target", _:
            # A server that is older than targets takes a request in which this is empty.
            return "" if value.is_default else str(value)
        case "shapes", Mapping():
            return _dimensions(value)
        case "shapes", _:
            return [InputShapes(by_input=_dimensions(sizes)) for sizes in value]
    return value


def _prefix(described: Any) -> str:
    """That of the names of an enum's values."""
    return str(described.enum_type.values[0].name.removesuffix("UNSPECIFIED"))


def _shapes(dimensions: Mapping[str, Dimensions]) -> Shapes:
    return {
        name: tuple(None if size == -1 else size for size in shape.sizes)
        for name, shape in sorted(dimensions.items())
    }


def _dimensions(shapes: Shapes) -> dict[str, Dimensions]:
    return {
        name: Dimensions(sizes=[-1 if size is None else size for size in shape])
        for name, shape in shapes.items()
    }
