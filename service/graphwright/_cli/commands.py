"""The commands. Each gathers files, calls a backend and shows the answer."""

from __future__ import annotations

from importlib.metadata import version
from typing import Annotated

import typer

from graphwright._cli import check_flags, parameters
from graphwright._cli.batch import batch
from graphwright._cli.output import ExitStatus, conclude, report_file, show
from graphwright._cli.parameters import backend_for, joined
from graphwright._cli.reduce import reduce
from graphwright._cli.rewrite import Destinations, rewrite_to_files
from graphwright._cli.serve import serve
from graphwright._cli.timing import profile, tune
from graphwright._cli.transform import transform_graph
from graphwright._client.options import choice_of, rewrite_options, verify_options
from graphwright._display.diff import show_diff
from graphwright._display.inspection import show_inspection
from graphwright._display.passes import show_pass, show_passes
from graphwright._display.text import plain
from graphwright._files.checkpoints import unused_checkpoint
from graphwright._files.forms import form_for
from graphwright._files.model_files import gather
from graphwright._files.outputs import Outputs
from graphwright_protos._messages.reports import new_report

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"graphwright {version('graphwright')}")
        raise typer.Exit


@app.callback()
def graphwright(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Rewrite TensorFlow graphs, with an exact diff and a check that the answers held."""


@app.command()
def rewrite(
    model: parameters.Model,
    output: parameters.Output,
    pipeline: parameters.Pipeline = None,
    inputs: parameters.Inputs = None,
    outputs: parameters.Outputs = None,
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
    seed: check_flags.Seed = 0,
    seconds: check_flags.Seconds = None,
    memory: check_flags.Memory = None,
    difference: check_flags.SaveDifference = None,
    warm_up: Annotated[
        bool,
        typer.Option("--warm-up", help="Write TensorFlow Serving's warm-up file from --sample."),
    ] = False,
    explain: parameters.Explain = None,
    plugin: parameters.Plugins = None,
    verbose: parameters.Verbose = False,
) -> None:
    """Run a pipeline over a model, check the result, and show what changed."""
    check = check_flags.from_flags(
        sample, shape, hold, rtol, atol, seed, seconds, memory, max_error, min_agreement
    )
    choice = choice_of(tags, joined(signature))
    options = rewrite_options(
        pipeline, joined(inputs), joined(outputs), verify, check, choice, warm_up=warm_up
    )
    options.form = form_for(output)
    places = Destinations(output, report, difference)
    rewrite_to_files(model, checkpoint, options, places, server, sample, explain, plugin, verbose)


@app.command()
def inspect(
    model: parameters.Model,
    tags: parameters.Tags = "",
    signature: parameters.Signatures = None,
    server: parameters.Server = None,
    plugin: parameters.Plugins = None,
) -> None:
    """Show a model's inputs, likely outputs, ops, weights, functions and devices."""
    with backend_for(server, plugins=plugin) as backend:
        files = gather(model, None, backend.plugins)
        inspection = backend.inspect(files, choice_of(tags, joined(signature)))
    show(show_inspection(inspection))
    show(plain(warning, "yellow") for warning in unused_checkpoint(model, inspection.totals))


@app.command()
def diff(
    a: parameters.FirstModel,
    b: parameters.SecondModel,
    tags: parameters.Tags = "",
    report: parameters.ReportFile = None,
    server: parameters.Server = None,
    plugin: parameters.Plugins = None,
    verbose: parameters.Verbose = False,
) -> None:
    """Show what differs in structure between two models. Exits with 1 if anything does."""
    places = Outputs([report], [a, b], None, plugin or ())
    with backend_for(server, plugins=plugin) as backend:
        first, second = (gather(model, None, backend.plugins) for model in (a, b))
        difference = backend.diff(first, second, choice_of(tags, ()))
    places.write(report_file(report, f"{a.name} and {b.name}", new_report(diff=difference)))
    show(show_diff(difference, verbose=verbose))
    if not difference.identical:
        raise typer.Exit(ExitStatus.DIFFERENT)


@app.command()
def verify(
    a: parameters.FirstModel,
    b: parameters.SecondModel,
    inputs: parameters.Inputs = None,
    outputs: parameters.Outputs = None,
    tags: parameters.Tags = "",
    signature: parameters.Signatures = None,
    checkpoint: parameters.Checkpoint = None,
    report: parameters.ReportFile = None,
    server: parameters.Server = None,
    sample: check_flags.Samples = None,
    shape: check_flags.Shapes = None,
    hold: check_flags.Holds = None,
    rtol: check_flags.Rtol = None,
    atol: check_flags.Atol = None,
    max_error: check_flags.MaxError = None,
    min_agreement: check_flags.MinAgreement = None,
    seed: check_flags.Seed = 0,
    seconds: check_flags.Seconds = None,
    memory: check_flags.Memory = None,
    difference: check_flags.SaveDifference = None,
    plugin: parameters.Plugins = None,
) -> None:
    """Run two models on the same inputs. Exits with 1 if they differ, and 3 if not verified."""
    check = check_flags.from_flags(
        sample, shape, hold, rtol, atol, seed, seconds, memory, max_error, min_agreement
    )
    check.keep_difference = difference is not None
    choice = choice_of(tags, joined(signature))
    options = verify_options(joined(inputs), joined(outputs), check, choice)
    also_read = [*check_flags.sample_paths(sample), *(plugin or ())]
    places = Outputs([report, difference], [a, b], checkpoint, also_read)
    with backend_for(server, will_verify=True, plugins=plugin) as backend:
        files = gather(a, checkpoint, backend.plugins), gather(b, None, backend.plugins)
        verification = backend.verify(*files, options)
    conclude(verification, places, report, difference)


@app.command()
def passes(
    name: Annotated[str, typer.Argument(help="Explain this pass or preset.")] = "",
    server: parameters.Server = None,
    plugin: parameters.Plugins = None,
) -> None:
    """List the passes and presets, or explain one."""
    with backend_for(server, plugins=plugin) as backend:
        listing = backend.list_passes(name)
    show(show_pass(listing.passes[0]) if name and listing.passes else show_passes(listing))
    show(plain(f"Warning: {warning}", "yellow") for warning in listing.warnings)


app.command("transform_graph")(transform_graph)
app.command()(reduce)
app.command()(tune)
app.command()(profile)
app.command()(batch)
app.command()(serve)
