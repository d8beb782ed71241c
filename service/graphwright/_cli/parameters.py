"""The arguments and flags that several commands share, and that stand for no option."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from graphwright._files.urls import Place, place_of

if TYPE_CHECKING:
    PathOrUrl = Place
else:
    # Typer refuses a union, even where it is given a parser. Help shows the name.
    PathOrUrl = type("path or URL", (), {})


def place_argument(text: str, metavar: str = "MODEL") -> Any:
    return typer.Argument(help=text, metavar=metavar, parser=place_of, show_default=False)


def place_option(*names: str, help: str, metavar: str = "PATH|URL", **settings: Any) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, parser=place_of, **settings)


Model = Annotated[
    PathOrUrl,
    place_argument("A GraphDef, SavedModel, Keras or .meta file, or HLO module, by path or URL."),
]
Output = Annotated[
    PathOrUrl,
    place_option(
        "--output",
        "-o",
        help="Where to write. A .pb or .pbtxt is one frozen graph, and a .tflite is converted.",
    ),
]
FirstModel = Annotated[PathOrUrl, place_argument("The first model.", "A")]
SecondModel = Annotated[PathOrUrl, place_argument("The second model.", "B")]
Verbose = Annotated[
    bool,
    typer.Option("--verbose", "-v", help="Also show idle passes, removed functions and every op."),
]
