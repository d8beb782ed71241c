"""The commands. Each makes a call, and shows the answer."""

from __future__ import annotations

from importlib.metadata import version
from typing import Annotated, Any

import typer

from graphwright._cli import parameters
from graphwright._cli.batch import batch
from graphwright._cli.flags import call_for, takes_flags
from graphwright._cli.output import ExitStatus, conclude, report_file, show
from graphwright._cli.reduce import reduce
from graphwright._cli.rewrite import rewrite
from graphwright._cli.serve import serve
from graphwright._cli.timing import profile, tune
from graphwright._cli.transform import transform_graph
from graphwright._client import options
from graphwright._client.calls import backend_for
from graphwright._client.spelling import as_flag, respell
from graphwright._display.diff import show_diff
from graphwright._display.inspection import show_inspection
from graphwright._display.passes import show_pass, show_passes
from graphwright._display.text import plain
from graphwright._files.checkpoints import unused_checkpoint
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


app.command()(rewrite)


@app.command()
@takes_flags(*options.INSPECT, "server")
def inspect(model: parameters.Model, **flags: Any) -> None:
    """Show a model's inputs, likely outputs, ops, weights, functions and devices."""
    inspection = call_for(flags, model).inspect()
    show(show_inspection(inspection))
    warnings = unused_checkpoint(model, inspection.totals)
    show(plain(respell(warning, as_flag), "yellow") for warning in warnings)


@app.command()
@takes_flags(*options.DIFF, "report", "server")
def diff(
    a: parameters.FirstModel,
    b: parameters.SecondModel,
    *,
    verbose: parameters.Verbose = False,
    **flags: Any,
) -> None:
    """Show what differs in structure between two models. Exits with 1 if anything does."""
    call = call_for(flags, a, b)
    difference = call.diff()
    call.outputs.write(report_file(call, f"{a.name} and {b.name}", new_report(diff=difference)))
    show(show_diff(difference, verbose=verbose))
    if not difference.identical:
        raise typer.Exit(ExitStatus.DIFFERENT)


@app.command()
@takes_flags(*options.VERIFY, "report", "server")
def verify(a: parameters.FirstModel, b: parameters.SecondModel, **flags: Any) -> None:
    """Run two models on the same inputs. Exits with 1 if they differ, and 3 if not verified."""
    call = call_for(flags, a, b)
    conclude(call.verify(), call)


@app.command()
@takes_flags("server")
def passes(
    name: Annotated[str, typer.Argument(help="Explain this pass or preset.")] = "", **flags: Any
) -> None:
    """List the passes and presets, or explain one."""
    with backend_for(flags["server"], flags["plugins"] or ()) as backend:
        listing = backend.list_passes(name)
    show(show_pass(listing.passes[0]) if name and listing.passes else show_passes(listing))
    show(plain(f"Warning: {warning}", "yellow") for warning in listing.warnings)


app.command("transform_graph")(transform_graph)
app.command()(reduce)
app.command()(tune)
app.command()(profile)
app.command()(batch)
app.command()(serve)
