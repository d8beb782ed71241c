"""The `transform_graph` command, which takes the Graph Transform Tool's own flags."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from graphwright._cli import parameters
from graphwright._cli.flags import takes_flags
from graphwright._cli.rewrite import rewrite_to_files
from graphwright._client.options import REWRITE
from graphwright._files.forms import form_for
from graphwright._files.keras import SUFFIXES
from graphwright._files.model_files import is_saved_model
from graphwright._files.urls import Place, with_home
from graphwright_protos.v1.rewriter_pb2 import Form
from graphwright_rewriters.options import Options

_AS_TEXT = "--output_as_text"
_TEXT_FORMS = {Form.FORM_BINARY_GZIP: Form.FORM_TEXT_GZIP, Form.FORM_TEXT_GZIP: Form.FORM_TEXT_GZIP}


def with_flag_values(arguments: list[str]) -> list[str]:
    """The tool takes a boolean flag alone or with a value, and the parser only one of those."""
    return [f"{_AS_TEXT}=true" if argument == _AS_TEXT else argument for argument in arguments]


@takes_flags(*REWRITE, "report", "server", without=["pipeline"])
def transform_graph(
    in_graph: Annotated[
        parameters.PathOrUrl,
        parameters.place_option("--in_graph", help="A GraphDef, or any other graph."),
    ],
    out_graph: Annotated[
        parameters.PathOrUrl, parameters.place_option("--out_graph", help="Where to write.")
    ],
    transforms: Annotated[
        str, typer.Option(help="The tool's transforms, and any of `graphwright passes`.")
    ],
    as_text: Annotated[
        str | None, typer.Option(_AS_TEXT, metavar="[true|false]", help="Write a text GraphDef.")
    ] = None,
    *,
    verbose: parameters.Verbose = False,
    **flags: Any,
) -> None:
    """Run a recipe of TensorFlow 1's Graph Transform Tool, check it, and show what changed."""
    # A shell leaves the tilde in `--in_graph=~/m.pb`, and the tool expanded it.
    in_graph, out_graph = with_home(in_graph), with_home(out_graph)
    base = Options(
        pipeline=transforms, as_transforms=True, form=_form(in_graph, out_graph, as_text)
    )
    rewrite_to_files(in_graph, out_graph, flags, base, verbose)


def _form(model: Place, output: Place, as_text: str | None) -> Form.ValueType:
    """As with the tool, a graph comes out in binary unless something asks for text."""
    if as_text is not None and as_text.lower() not in ("true", "false", "1", "0"):
        raise typer.BadParameter(f"{as_text!r} is neither true nor false", param_hint=_AS_TEXT)
    named = form_for(output)
    if as_text is not None and as_text.lower() in ("true", "1"):
        return _TEXT_FORMS.get(named, Form.FORM_TEXT)
    if named == Form.FORM_TEXT and as_text is not None:
        return Form.FORM_BINARY
    is_bundle = is_saved_model(model) or model.suffix.lower() in (".meta", *SUFFIXES)
    return named or (Form.FORM_UNSPECIFIED if is_bundle else Form.FORM_BINARY)
