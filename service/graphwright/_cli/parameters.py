"""The arguments and flags that several commands share, and what they stand for."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from graphwright._client.backend import Backend
from graphwright._client.local import LocalBackend
from graphwright._client.remote import RemoteBackend
from graphwright._files.disk import read_plugins
from graphwright._files.urls import Place, place_of
from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.support.plugins import Plugin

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
Inputs = Annotated[
    list[str] | None,
    typer.Option(metavar="A,B", help="Tensors or signature keys to feed, besides placeholders."),
]
Outputs = Annotated[
    list[str] | None,
    typer.Option(
        metavar="C,D",
        help="Tensors or signature keys to fetch. By default, the signatures' or the unconsumed.",
    ),
]
Checkpoint = Annotated[
    PathOrUrl | None,
    place_option(
        metavar="PREFIX|FOLDER", help="The values of the variables of a GraphDef or a .meta file."
    ),
]
Tags = Annotated[
    str,
    typer.Option(
        metavar="A,B", help="Which MetaGraph of a SavedModel to take.", show_default=False
    ),
]
Signatures = Annotated[
    list[str] | None,
    typer.Option(
        "--signature", metavar="NAME", help="Take only this signature. It may be repeated."
    ),
]
ReportFile = Annotated[
    PathOrUrl | None,
    place_option(
        metavar="FILE.json|FILE.html", callback=_json_or_html, help="Also write the full report."
    ),
]
Pipeline = Annotated[
    str | None,
    typer.Option("--pipeline", "-p", help="Passes and presets. See `graphwright passes`."),
]
Explain = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NODE", help="Tell what happened to a node. It may be repeated, and have * and ?."
    ),
]
Plugins = Annotated[
    list[Path] | None,
    typer.Option(
        "--plugin", metavar="FILE.py", help="Load the passes or Keras layers in this Python file."
    ),
]
Verbose = Annotated[
    bool,
    typer.Option("--verbose", "-v", help="Also show idle passes, removed functions and every op."),
]
Verify = Annotated[
    Literal["auto", "require", "off"],
    typer.Option(help="auto returns a result that cannot be checked; require refuses it."),
]
Aim = Annotated[
    Literal["latency", "start", "memory"],
    typer.Option(
        help="What tuning makes small: a call's time, that of the first result, or memory."
    ),
]
TuningSeconds = Annotated[
    float | None,
    typer.Option("--seconds", metavar="N", help="The time for tuning one model. By default, 300."),
]


def joined(names: list[str] | None) -> str:
    return ",".join(names or ())


def plugins_for(server: str | None, paths: list[Path] | None) -> list[Plugin]:
    if server is not None and paths:
        raise InvalidInputError(
            ErrorReason.INVALID_OPTION,
            "A request cannot load a plug-in. Leave out --plugin here, and start the server with "
            "`graphwright serve --plugin FILE.py`. For Keras layers, leave out --server.",
        )
    return read_plugins(paths or ())


@contextlib.contextmanager
def backend_for(
    server: str | None, *, will_verify: bool = False, plugins: list[Path] | None = None
) -> Iterator[Backend]:
    loaded = plugins_for(server, plugins)
    if server is None:
        yield LocalBackend(will_verify=will_verify, plugins=loaded)
    else:
        with contextlib.closing(RemoteBackend(server)) as backend:
            yield backend
