"""The `transform_graph` command, which takes the Graph Transform Tool's own flags."""

from __future__ import annotations

from typing import Annotated

import typer

from graphwright._cli import check_flags, parameters
from graphwright._cli.parameters import joined
from graphwright._cli.rewrite import Destinations, rewrite_to_files
from graphwright._client.options import choice_of, rewrite_options
from graphwright._files.forms import form_for
from graphwright._files.keras import SUFFIXES
from graphwright._files.model_files import is_saved_model
from graphwright._files.urls import Place, with_home
from graphwright_protos.v1.rewriter_pb2 import Form

_AS_TEXT = "--output_as_text"
_TEXT_FORMS = {Form.FORM_BINARY_GZIP: Form.FORM_TEXT_GZIP, Form.FORM_TEXT_GZIP: Form.FORM_TEXT_GZIP}


def with_flag_values(arguments: list[str]) -> list[str]:
    """The tool takes a boolean flag alone or with a value, and the parser only one of those."""
    return [f"{_AS_TEXT}=true" if argument == _AS_TEXT else argument for argument in arguments]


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
    inputs: parameters.Inputs = None,
    outputs: parameters.Outputs = None,
    as_text: Annotated[
        str | None, typer.Option(_AS_TEXT, metavar="[true|false]", help="Write a text GraphDef.")
    ] = None,
    tags: parameters.Tags = "",
    signature: parameters.Signatures = None,
    checkpoint: parameters.Checkpoint = None,
    verify: parameters.Verify = "auto",
    report: parameters.ReportFile = None,
    server: parameters.Server = None,
    sample: check_flags.Samples = None,
    shape: check_flags.Shapes = None,
    hold: check_flags.Holds = None,
    rtol: check_flags.Rtol = None,
    atol: check_flags.Atol = None,
    max_error: check_flags.MaxError = None,
    min_agreement: check_flags.MinAgreement = None,
    seconds: check_flags.Seconds = None,
    memory: check_flags.Memory = None,
    difference: check_flags.SaveDifference = None,
    explain: parameters.Explain = None,
    plugin: parameters.Plugins = None,
    verbose: parameters.Verbose = False,
) -> None:
    """Run a recipe of TensorFlow 1's Graph Transform Tool, check it, and show what changed."""
    # A shell leaves the tilde in `--in_graph=~/m.pb`, and the tool expanded it.
    in_graph, out_graph = with_home(in_graph), with_home(out_graph)
    check = check_flags.from_flags(
        sample, shape, hold, rtol, atol, 0, seconds, memory, max_error, min_agreement
    )
    choice = choice_of(tags, joined(signature))
    options = rewrite_options(transforms, joined(inputs), joined(outputs), verify, check, choice)
    options.as_transforms = True
    options.form = _form(in_graph, out_graph, as_text)
    places = Destinations(out_graph, report, difference)
    rewrite_to_files(
        in_graph, checkpoint, options, places, server, sample, explain, plugin, verbose
    )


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
