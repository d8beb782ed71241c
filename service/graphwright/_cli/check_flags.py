"""The flags that say how to check a model, which several commands share."""

from __future__ import annotations

import re
from typing import Annotated, Any

import typer

from graphwright._cli.parameters import PathOrUrl
from graphwright._client import samples as sampling
from graphwright._files.urls import Place, place_of
from graphwright_protos.v1.rewriter_pb2 import CheckOptions, Dimensions, InputShapes

_SIZE = re.compile(r"[0-9]{1,18}|\?|-1|None")


def _flag(name: str, metavar: str, text: str, **settings: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel="Checking", **settings)


def _share(text: str) -> float:
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


Samples = Annotated[
    list[str] | None,
    _flag(
        "--sample",
        "[NAME=]FILE",
        "Real inputs: an .npz or .npy, CSV, lines of text, a folder of images, a TFRecord, a REST "
        "request, or raw bytes. "
        "The files of different NAMEs are fed together.",
    ),
]
Shapes = Annotated[
    list[str] | None,
    _flag(
        "--shape",
        "NAME=1,?,3",
        "The shape in which to make up an input. A .tflite output starts at it, and "
        "takes from it any size that cannot stay open.",
    ),
]
Holds = Annotated[
    list[str] | None, _flag("--hold", "NAME=VALUE", "Hold an input at a value, such as false.")
]
Rtol = Annotated[float | None, _flag("--rtol", "X", "The error allowed, as a share of each value.")]
Atol = Annotated[float | None, _flag("--atol", "X", "The error allowed besides that.")]
MaxError = Annotated[
    float | None,
    _flag(
        "--max-error",
        "SHARE",
        "For a lossy model: the largest error, as a share of an output's scale: 0.02 or 2%.",
        parser=_share,
    ),
]
MinAgreement = Annotated[
    float | None,
    _flag(
        "--min-agreement",
        "SHARE",
        "For a lossy model: how often the top choice must stay the same.",
        parser=_share,
    ),
]
Seed = Annotated[int, _flag("--seed", "N", "Picks the made-up inputs.", min=0, max=2**32 - 1)]
Seconds = Annotated[
    float | None, _flag("--verify-seconds", "S", "The budget of time. By default, 120.")
]
Memory = Annotated[
    int | None,
    _flag(
        "--verify-memory",
        "MiB",
        "The budget of memory. By default, 4096 or more.",
        min=1,
        max=2**30,
    ),
]
SaveDifference = Annotated[
    PathOrUrl | None,
    _flag(
        "--save-difference",
        "FILE.npz",
        "Write the input on which they differ, for --sample.",
        parser=place_of,
    ),
]


def from_flags(
    samples: list[str] | None,
    shapes: list[str] | None,
    holds: list[str] | None,
    rtol: float | None,
    atol: float | None,
    seed: int,
    seconds: float | None,
    memory: int | None,
    max_error: float | None = None,
    min_agreement: float | None = None,
) -> CheckOptions:
    return CheckOptions(
        samples=sampling.read_samples(samples or ()),
        shapes={name: _dimensions(text) for name, text in _assignments(shapes, "--shape")},
        hold=dict(_assignments(holds, "--hold")),
        rtol=rtol,
        atol=atol,
        seed=seed,
        max_seconds=seconds or 0,
        max_memory_bytes=(memory or 0) << 20,
        max_error=max_error,
        min_agreement=min_agreement,
    )


def shape_sets(shapes: list[str] | None) -> list[InputShapes]:
    """An input's second shape goes into the second set. One with fewer keeps its last."""
    given: dict[str, list[Dimensions]] = {}
    for name, text in _assignments(shapes, "--shape"):
        given.setdefault(name, []).append(_dimensions(text))
    return [
        InputShapes(by_input={name: sizes[: number + 1][-1] for name, sizes in given.items()})
        for number in range(max(map(len, given.values()), default=0))
    ]


def sample_paths(samples: list[str] | None) -> list[Place]:
    return sampling.sample_paths(samples or ())


def _assignments(texts: list[str] | None, flag: str) -> list[tuple[str, str]]:
    pairs = [text.partition("=") for text in texts or ()]
    for name, equals, _ in pairs:
        if not equals:
            raise typer.BadParameter(f"{name!r} is not of the form NAME=VALUE", param_hint=flag)
    return [(name.strip(), value) for name, _, value in pairs]


def _dimensions(text: str) -> Dimensions:
    sizes = [size for size in re.split(r"[\s,x]+", text.strip("[]() ")) if size]
    if not all(map(_SIZE.fullmatch, sizes)):
        raise typer.BadParameter(f"{text!r} is not a shape such as 1,224,?,3", param_hint="--shape")
    return Dimensions(sizes=[int(size) if size.isdigit() else -1 for size in sizes])
