"""The `batch` command."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from graphwright._cli import checking, parameters
from graphwright._cli.output import ExitStatus, show
from graphwright._display.batch import show_batch
from graphwright._display.html import batch_page
from graphwright._display.progress import counting_bar
from graphwright._display.text import plain
from graphwright._files.writing import check_outputs, write_all
from graphwright_rewriters.support.wording import counted

_Patterns = list[str] | None


def batch(
    folder: Annotated[str, typer.Argument(help="A folder or fsspec URL that holds models.")],
    output: Annotated[
        str, typer.Option("--output", "-o", help="The folder or URL to mirror it in.")
    ],
    pipeline: parameters.Pipeline = None,
    verify: parameters.Verify = "auto",
    max_error: checking.MaxError = None,
    min_agreement: checking.MinAgreement = None,
    tflite: Annotated[
        bool, typer.Option("--tflite", help="Write each model as NAME.tflite.")
    ] = False,
    tune: Annotated[
        bool, typer.Option("--tune", help="Tune each model, in place of a pipeline.")
    ] = False,
    aim: parameters.Aim = "latency",
    seconds: parameters.TuningSeconds = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Time each result beside its model.")
    ] = False,
    config: Annotated[
        Path | None, typer.Option(help="A TOML file of options for each model.")
    ] = None,
    include: Annotated[
        _Patterns, typer.Option(help="Take only the paths that match a pattern.")
    ] = None,
    exclude: Annotated[
        _Patterns, typer.Option(help="Leave out the paths that match a pattern.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the models, and stop.")] = False,
    workers: Annotated[int, typer.Option(min=1, help="Models to work on at once.")] = 2,
    timeout: Annotated[
        float, typer.Option(min=0.001, help="The most seconds for one model.")
    ] = 1800,
    server: parameters.Server = None,
    dask: Annotated[
        str | None, typer.Option(metavar="ADDRESS|local", help="Run on a Dask cluster.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Also write a page.")
    ] = None,
    plugin: parameters.Plugins = None,
) -> None:
    """Rewrite every model under a folder. A second run redoes only what changed or failed."""
    from graphwright._batch import job, manifest, runners
    from graphwright._batch.config import Config
    from graphwright._batch.store import Store

    if server and dask:
        raise typer.BadParameter("choose one of --server and --dask")
    if report and report.suffix.lower() != ".html":
        raise typer.BadParameter(
            "it must end in .html; the manifest has the JSON", param_hint="--report"
        )
    if tune and (pipeline is not None or verify == "off"):
        raise typer.BadParameter("--tune chooses the pipeline and verifies. Give neither flag")
    defaults = {"pipeline": pipeline, "tflite": tflite, "profile": profile}
    budget = {"max_error": max_error, "min_agreement": min_agreement}
    settings = Config(
        config, defaults | budget | {"tune": tune, "aim": aim, "seconds": seconds}, verify
    )
    source, target = Store(folder), Store(output)
    workers = 1 if settings.is_timed else workers  # Timing needs quiet cores.
    models = job.choose_models(source, target, settings, include or (), exclude or ())
    check_outputs(filter(None, [report]), filter(None, [config]))
    if dry_run:
        show([*(plain(model.name) for model in models), plain(f"{counted(len(models), 'model')}.")])
        return
    plugins = parameters.plugins_for(server, plugin)
    run: Callable[..., Iterator[Any]] = functools.partial(runners.run_locally, plugins=plugins)
    if server:
        run = functools.partial(runners.run_on_server, address=server)
    elif dask:
        run = functools.partial(runners.run_on_dask, address=dask, plugins=plugins)
    runner = functools.partial(run, workers=workers, seconds=timeout)
    with contextlib.closing(job.run_batch(source, target, models, settings, runner)) as running:
        outcomes = sorted(counting_bar(running, len(models)))
    if report:
        write_all({report: batch_page(source.url, outcomes)})
    show([*show_batch(outcomes), plain(f"Manifest: {target.url}/{manifest.NAME}")])
    if any(outcome.status == "failed" for outcome in outcomes):
        raise typer.Exit(ExitStatus.DIFFERENT)
