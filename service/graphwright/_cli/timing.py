"""The commands that time a model: `profile` and `tune`."""

from __future__ import annotations

import sys
from typing import Annotated, Any

import typer

from graphwright._cli import parameters
from graphwright._cli.flags import call_for, takes_flags
from graphwright._cli.output import conclude, report_file, show
from graphwright._client.options import PROFILE, TUNE
from graphwright._display.progress import progress_bar
from graphwright._display.text import plain
from graphwright._display.timing import show_profile, show_tuning
from graphwright._files.disk import display_name
from graphwright_protos._messages.reports import new_report
from graphwright_protos.errors import VerificationError

# Here `--shape` is the flag of the shapes to time.
_UNTIMED = ["shape"]
_BUDGET = ["max_error", "min_agreement"]
_ONLY_FOR_VERIFYING = ["rtol", "atol", "seed", "verify_seconds", "verify_memory"]


@takes_flags(*PROFILE, "report", "server", without=[*_UNTIMED, *_BUDGET, *_ONLY_FOR_VERIFYING])
def profile(
    model: Annotated[
        parameters.PathOrUrl,
        parameters.place_argument("Any model that `rewrite` takes, or a .tflite."),
    ],
    other: Annotated[
        parameters.PathOrUrl | None,
        parameters.place_argument("A second model, to time beside the first.", "[OTHER]"),
    ] = None,
    **flags: Any,
) -> None:
    """Time a model as its user runs it, or two side by side, and show where the time goes."""
    call = call_for(flags, model, other)
    with progress_bar() as progress:
        found = call.profile(progress)
    models = [model, *filter(None, [other])]
    is_apart = other is None or other.name != model.name
    for timed, path in zip(found.models, models, strict=False):
        timed.name = display_name(path.name if is_apart else path) or timed.name
    title = " and ".join(path.name for path in models)
    call.outputs.write(report_file(call, title, new_report(profile=found, target=found.target)))
    show(show_profile(found))


@takes_flags(*TUNE, "report", "server", without=_UNTIMED)
def tune(model: parameters.Model, output: parameters.Output, **flags: Any) -> None:
    """Build, time and verify candidates, and write the best. Ctrl-C offers the best so far.

    With --max-error or --min-agreement, lossy candidates are tried too. They are calibrated and
    measured on each --sample, and any --shape is timed in its place.
    """
    call = call_for({**flags, "output": output}, model)
    try:
        with progress_bar(logs=True) as progress:
            result, account = call.tune(progress)
    except VerificationError as error:
        conclude(error.verification, call)
    stored = report_file(call, model.name, account)
    is_offer = account.tuning.interrupted and sys.stdin.isatty()
    if not is_offer:
        call.outputs.write_model(output, result, stored)
    show(show_tuning(account))
    if is_offer:
        typer.confirm("Write the best so far?", default=True, abort=True)
        call.outputs.write_model(output, result, stored)
    show([plain(f"Wrote {output}")])
