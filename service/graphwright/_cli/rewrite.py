"""The `rewrite` command."""

from typing import Any

from graphwright._cli import parameters
from graphwright._cli.flags import read_flags, takes_flags
from graphwright._cli.output import conclude, report_file, show
from graphwright._client.calls import Call
from graphwright._client.options import REWRITE, resolve
from graphwright._client.spelling import as_flag
from graphwright._display.explanations import show_explanations
from graphwright._display.progress import progress_bar
from graphwright._display.report import show_report
from graphwright._display.text import plain
from graphwright._files.urls import Place
from graphwright_protos.errors import VerificationError
from graphwright_rewriters.options import DEFAULT_OPTIONS, Options


@takes_flags(*REWRITE, "plugins")
def rewrite(
    model: parameters.Model,
    output: parameters.Output,
    *,
    report: parameters.ReportFile = None,
    server: parameters.Server = None,
    verbose: parameters.Verbose = False,
    **flags: Any,
) -> None:
    """Run a pipeline over a model, check the result, and show what changed."""
    rewrite_to_files(model, output, flags, DEFAULT_OPTIONS, report, server, verbose)


def rewrite_to_files(
    model: Place,
    output: Place,
    flags: dict[str, Any],
    base: Options,
    report: Place | None,
    server: str | None,
    verbose: bool,
) -> None:
    values = read_flags({**flags, "output": output})
    asked = list(values.get("explain", ()))
    # A page can be searched for any node, so it needs them all.
    is_page = report is not None and report.suffix.lower() == ".html"
    given = resolve({**values, "explain": [*asked, *["*"] * is_page]}, base)
    call = Call(given, model, server=server, report=report, spelling=as_flag)
    try:
        with progress_bar() as progress:
            result, account = call.rewrite(progress)
    except VerificationError as error:
        conclude(error.verification, call, report)
    call.outputs.write_model(output, result, report_file(report, model.name, account))
    show(
        [
            *show_report(account, verbose=verbose),
            *show_explanations(account, asked),
            plain(f"Wrote {output}"),
        ]
    )
