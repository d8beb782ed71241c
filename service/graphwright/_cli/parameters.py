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


def _json_or_html(path: Place | None) -> Place | None:
    if path and path.suffix.lower() not in (".json", ".html"):
        raise typer.BadParameter("a report's name must end in .json or .html")
    return path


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
Server = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="Do the work on this server. GRAPHWRIGHT_TOKEN, _TLS, _CA and _TIMEOUT apply.",
    ),
]
ReportFile = Annotated[
    PathOrUrl | None,
    place_option(
        metavar="FILE.json|FILE.html", callback=_json_or_html, help="Also write the full report."
    ),
]
Verbose = Annotated[
    bool,
    typer.Option("--verbose", "-v", help="Also show idle passes, removed functions and every op."),
]
