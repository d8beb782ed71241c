"""From the arguments of a Python call or a command to the messages of a request."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from graphwright._client.samples import Given, listed, read_samples
from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.report_pb2 import Aim
from graphwright_protos.v1.rewriter_pb2 import (
    CheckOptions,
    Choice,
    Dimensions,
    ErrorReason,
    InputShapes,
    ProfileOptions,
    RewriteOptions,
    TimingOptions,
    VerifyMode,
    VerifyOptions,
)
from graphwright_rewriters.support.container import usable_cores
from graphwright_rewriters.support.data_sets import with_data_sets_read

Names = str | Iterable[str]
"""Tensor names: a list, or one string with commas between them."""
Shapes = Mapping[str, Sequence[int | None]]

_VERIFY_MODES = {
    "auto": VerifyMode.VERIFY_MODE_AUTO,
    "require": VerifyMode.VERIFY_MODE_REQUIRE,
    "off": VerifyMode.VERIFY_MODE_OFF,
}
_AIMS = {"latency": Aim.AIM_LATENCY, "start": Aim.AIM_START, "memory": Aim.AIM_MEMORY}
_SWITCHES = {"0": False, "false": False, "1": True, "true": True}


@dataclass(frozen=True, kw_only=True)
class Check:
    """How to compare two models by running them. The defaults suit most models."""

    samples: Iterable[Any] = ()
    """Real inputs, which are used first: a `tf.data.Dataset` or another iterable of batches, or a
    list, in which each maps input names to arrays, strings or `Path`s, or is as for `--sample`."""
    shapes: Mapping[str, Sequence[int | None]] = field(default_factory=dict)
    """The shape in which to make up an input. None leaves a size to be chosen."""
    hold: Mapping[str, Any] = field(default_factory=dict)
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

    def __post_init__(self) -> None:
        # The samples are gone through more than once, as when outputs are kept off their files.
        object.__setattr__(self, "samples", with_data_sets_read(self.samples))


def samples_of(check: Check | None) -> list[Given]:
    return listed(check.samples) if check else []


def check_options(check: Check | None) -> CheckOptions:
    check = check or Check()
    try:
        return CheckOptions(
            samples=read_samples(samples_of(check)),
            shapes=_dimensions(check.shapes),
            hold={
                name: json.dumps(np.asarray(value).tolist(), default=bytes.decode)
                for name, value in check.hold.items()
            },
            rtol=check.rtol,
            atol=check.atol,
            seed=check.seed,
            max_seconds=check.max_seconds or 0,
            max_memory_bytes=check.max_memory_bytes or 0,
            max_error=check.max_error,
            min_agreement=check.min_agreement,
        )
    except (TypeError, ValueError, AttributeError) as error:
        raise InvalidInputError(
            ErrorReason.INVALID_OPTION, f"A setting of the check is not valid: {error}."
        ) from None


def verify_options(
    inputs: Names, outputs: Names, check: CheckOptions, choice: Choice
) -> VerifyOptions:
    return VerifyOptions(
        inputs=name_list(inputs), outputs=name_list(outputs), check=check, choice=choice
    )


def rewrite_options(
    pipeline: str | None,
    inputs: Names,
    outputs: Names,
    verify: str,
    check: CheckOptions,
    choice: Choice | None = None,
    *,
    warm_up: bool = False,
    explain: Names = (),
) -> RewriteOptions:
    if verify not in _VERIFY_MODES:
        raise InvalidInputError(
            ErrorReason.INVALID_OPTION, f"verify must be auto, require or off, not {verify!r}."
        )
    return RewriteOptions(
        pipeline=pipeline,
        inputs=name_list(inputs),
        outputs=name_list(outputs),
        verify=_VERIFY_MODES[verify],
        check=check,
        choice=choice,
        warm_up=warm_up,
        explain=name_list(explain),
        client_cores=usable_cores(),
    )


def check_seconds(seconds: float | None) -> None:
    is_number = isinstance(seconds, Real) and not isinstance(seconds, bool)
    if seconds is not None and not (is_number and 0 < seconds < math.inf):
        message = f"The seconds must be a number above 0, not {seconds!r}."
        raise InvalidInputError(ErrorReason.INVALID_OPTION, message)


def timing_options(shapes: Iterable[InputShapes], seconds: float | None) -> TimingOptions:
    """A timed process has oneDNN as the caller's own would."""
    check_seconds(seconds)
    onednn = _SWITCHES.get(os.environ.get("TF_ENABLE_ONEDNN_OPTS", "").lower())
    return TimingOptions(shapes=shapes, max_seconds=seconds or 0, onednn=onednn)


def input_shapes(shapes: Shapes | Sequence[Shapes]) -> list[InputShapes]:
    try:
        listed = [shapes] if isinstance(shapes, Mapping) else shapes
        return [InputShapes(by_input=_dimensions(sizes)) for sizes in listed]
    except (TypeError, ValueError, AttributeError):
        message = 'The shapes must be a list such as [{"x": [1, 32]}], or in TOML [{x = [1, 32]}].'
        raise InvalidInputError(ErrorReason.INVALID_OPTION, message) from None


def profile_options(
    inputs: Names, outputs: Names, check: CheckOptions, choice: Choice, timing: TimingOptions
) -> ProfileOptions:
    return ProfileOptions(
        inputs=name_list(inputs),
        outputs=name_list(outputs),
        check=check,
        choice=choice,
        timing=timing,
    )


def aim_of(name: str) -> Aim.ValueType:
    if name not in _AIMS:
        message = f"aim must be latency, start or memory, not {name!r}."
        raise InvalidInputError(ErrorReason.INVALID_OPTION, message)
    return _AIMS[name]


def choice_of(tags: Names, signatures: Names) -> Choice:
    return Choice(tags=name_list(tags), signatures=name_list(signatures))


def name_list(names: Names) -> list[str]:
    if isinstance(names, str):
        return [name.strip() for name in names.split(",") if name.strip()]
    return list(names or ())


def _dimensions(shapes: Shapes) -> dict[str, Dimensions]:
    return {
        name: Dimensions(sizes=[-1 if size is None else size for size in shape])
        for name, shape in shapes.items()
    }
