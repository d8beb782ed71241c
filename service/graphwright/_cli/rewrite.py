"""The `rewrite` command."""

from typing import Any

from graphwright._cli import parameters
from graphwright._cli.flags import call_for, takes_flags
from graphwright._cli.output import conclude, is_page, report_file, show
from graphwright._client.options import REWRITE, name_list
from graphwright._display.explanations import show_explanations
from graphwright._display.progress import progress_bar
from graphwright._display.report import show_report
from graphwright._display.text import plain
from graphwright._files.urls import Place
from graphwright_protos.errors import VerificationError
from graphwright_rewriters.options import DEFAULT_OPTIONS, Options


@takes_flags(*REWRITE, "report", "server")
def rewrite(
    model: parameters.Model,
    output: parameters.Output,
    *,
    verbose: parameters.Verbose = False,
    **flags: Any,
) -> None:
    """Run a pipeline over a model, check the result, and show what changed."""
    rewrite_to_files(model, output, flags, DEFAULT_OPTIONS, verbose)


def rewrite_to_files(
    model: Place, output: Place, flags: dict[str, Any], base: Options, verbose: bool
) -> None:
    asked = list(name_list(",".join(flags["explain"] or ())))
    # A page can be searched for any node, so it needs them all.
    explained = [*asked, *["*"] * is_page(flags["report"])]
    call = call_for({**flags, "output": output, "explain": explained}, model, base=base)
    try:
        with progress_bar() as progress:
            result, account = call.rewrite(progress)
    except VerificationError as error:
        conclude(error.verification, call)
    call.outputs.write_model(output, result, report_file(call, model.name, account))
    show(
        [
            *show_report(account, verbose=verbose),
            *show_explanations(account, asked),
            plain(f"Wrote {output}"),
        ]
    )
