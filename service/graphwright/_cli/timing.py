"""The commands that time a model: `profile` and `tune`."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from graphwright._cli import check_flags, parameters
from graphwright._cli.output import conclude, report_file, show
from graphwright._cli.parameters import backend_for, joined
from graphwright._client.interrupts import finishing_on_interrupt
from graphwright._client.options import aim_of, choice_of, profile_options, timing_options
from graphwright._display.progress import progress_bar
from graphwright._display.text import plain
from graphwright._display.timing import show_profile, show_tuning
from graphwright._files.disk import display_name
from graphwright._files.forms import form_for
from graphwright._files.model_files import gather, unread_beside
from graphwright._files.outputs import Outputs
from graphwright_protos._messages.reports import new_report
from graphwright_protos.errors import VerificationError
from graphwright_protos.v1.rewriter_pb2 import TuneOptions

_Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="NAME=1,?,3",
        help="Time made-up inputs of this shape. Repeat a name for several shapes.",
    ),
]


def profile(
    model: Annotated[
        parameters.PathOrUrl,
        parameters.place_argument("Any model that `rewrite` takes, or a .tflite."),
    ],
    other: Annotated[
        parameters.PathOrUrl | None,
        parameters.place_argument("A second model, to time beside the first.", "[OTHER]"),
    ] = None,
    sample: check_flags.Samples = None,
    shape: _Shapes = None,
    seconds: Annotated[
        float | None, typer.Option(metavar="N", help="The budget of time. By default, 60.")
    ] = None,
    inputs: parameters.Inputs = None,
    outputs: parameters.Outputs = None,
    tags: parameters.Tags = "",
    signature: parameters.Signatures = None,
    checkpoint: parameters.Checkpoint = None,
    report: parameters.ReportFile = None,
    server: parameters.Server = None,
    hold: check_flags.Holds = None,
    plugin: parameters.Plugins = None,
) -> None:
    """Time a model as its user runs it, or two side by side, and show where the time goes."""
    check = check_flags.from_flags(sample, None, hold, None, None, 0, None, None)
    timing = timing_options(check_flags.shape_sets(shape), seconds)
    choice = choice_of(tags, joined(signature))
    options = profile_options(joined(inputs), joined(outputs), check, choice, timing)
    models = [model, *filter(None, [other])]
    also_read = [*check_flags.sample_paths(sample), *(plugin or ())]
    places = Outputs([report], models, checkpoint, also_read)
    with backend_for(server, plugins=plugin) as backend, progress_bar() as progress:
        first = gather(model, checkpoint, backend.plugins)
        second = gather(other, None, backend.plugins) if other else {}
        found = backend.profile(first, second, options, progress)
    is_apart = other is None or other.name != model.name
    for timed, path in zip(found.models, models, strict=True):
        timed.name = display_name(path.name if is_apart else path) or timed.name
    title = " and ".join(path.name for path in models)
    places.write(report_file(report, title, new_report(profile=found)))
    show(show_profile(found))


def tune(
    model: parameters.Model,
    output: parameters.Output,
    sample: check_flags.Samples = None,
    shape: _Shapes = None,
    seconds: parameters.TuningSeconds = None,
    aim: parameters.Aim = "latency",
    inputs: parameters.Inputs = None,
    outputs: parameters.Outputs = None,
    tags: parameters.Tags = "",
    signature: parameters.Signatures = None,
    checkpoint: parameters.Checkpoint = None,
    report: parameters.ReportFile = None,
    server: parameters.Server = None,
    hold: check_flags.Holds = None,
    rtol: check_flags.Rtol = None,
    atol: check_flags.Atol = None,
    seed: check_flags.Seed = 0,
    verify_seconds: check_flags.Seconds = None,
    memory: check_flags.Memory = None,
    plugin: parameters.Plugins = None,
) -> None:
    """Build, time and verify candidates, and write the best. Ctrl-C offers the best so far."""
    check = check_flags.from_flags(sample, None, hold, rtol, atol, seed, verify_seconds, memory)
    timing = timing_options(check_flags.shape_sets(shape), seconds)
    choice = choice_of(tags, joined(signature))
    measure = profile_options(joined(inputs), joined(outputs), check, choice, timing)
    options = TuneOptions(measure=measure, form=form_for(output), aim=aim_of(aim))
    also_read = [*check_flags.sample_paths(sample), *(plugin or ())]
    places = Outputs([output, report], [model], checkpoint, also_read)
    with backend_for(server, will_verify=True, plugins=plugin) as backend:
        files = gather(model, checkpoint, backend.plugins)
        places.foresee(output, files)
        try:
            with finishing_on_interrupt() as finishing, progress_bar(logs=True) as progress:
                result, account = backend.tune(files, options, progress, finishing)
        except VerificationError as error:
            conclude(error.verification, places, report, None, plain(f"Did not write {output}"))
    account.warnings.extend(unread_beside(model, checkpoint, account))
    stored = report_file(report, model.name, account)
    is_offer = account.tuning.interrupted and sys.stdin.isatty()
    if not is_offer:
        places.write_model(output, result, stored)
    show(show_tuning(account))
    if is_offer:
        typer.confirm("Write the best so far?", default=True, abort=True)
        places.write_model(output, result, stored)
    show([plain(f"Wrote {output}")])
