"""A rewrite at the command line, from the files that it reads to those that it writes."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from graphwright._cli import check_flags
from graphwright._cli.output import conclude, report_file, show
from graphwright._cli.parameters import backend_for, joined
from graphwright._client.options import name_list
from graphwright._display.explanations import show_explanations
from graphwright._display.progress import progress_bar
from graphwright._display.report import show_report
from graphwright._display.text import plain
from graphwright._files.model_files import gather, unread_beside
from graphwright._files.outputs import Outputs
from graphwright._files.urls import Place
from graphwright_protos.errors import VerificationError
from graphwright_protos.v1.rewriter_pb2 import VERIFY_MODE_OFF, RewriteOptions


class Destinations(NamedTuple):
    output: Place
    report: Place | None
    difference: Place | None


def rewrite_to_files(
    model: Place,
    checkpoint: Place | None,
    options: RewriteOptions,
    places: Destinations,
    server: str | None,
    samples: list[str] | None,
    explain: list[str] | None,
    plugins: list[Path] | None,
    verbose: bool,
) -> None:
    output, report, difference = places
    options.check.keep_difference = difference is not None
    asked = name_list(joined(explain))
    # A page can be searched for any node, so it needs them all.
    is_page = report is not None and report.suffix.lower() == ".html"
    options.explain.extend([*asked, *["*"] * is_page])
    also_read = [*check_flags.sample_paths(samples), *(plugins or ())]
    outputs = Outputs(places, [model], checkpoint, also_read)
    will_verify = options.verify != VERIFY_MODE_OFF
    with backend_for(server, will_verify=will_verify, plugins=plugins) as backend:
        try:
            with progress_bar() as progress:
                files = gather(model, checkpoint, backend.plugins)
                result, account = backend.rewrite(files, options, progress)
        except VerificationError as error:
            unwritten = plain(f"Did not write {output}")
            conclude(error.verification, outputs, report, difference, unwritten)
    account.warnings.extend(unread_beside(model, checkpoint, account))
    outputs.write_model(output, result, report_file(report, model.name, account))
    show(
        [
            *show_report(account, verbose=verbose),
            *show_explanations(account, asked),
            plain(f"Wrote {output}"),
        ]
    )
