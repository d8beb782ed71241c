"""The `batch` command."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from graphwright._batch.config import OPTION_KEYS, Config
from graphwright._cli import parameters
from graphwright._cli.flags import read_flags, takes_flags
from graphwright._cli.output import ExitStatus, is_page, show
from graphwright._client.calls import plugins_for
from graphwright._display.batch import show_batch, show_plan
from graphwright._display.progress import counting_bar
from graphwright._display.text import plain
from graphwright._files.outputs import Outputs
from graphwright_rewriters.support import container

_Patterns = list[str] | None


# `--shape` is the flag of the shape to check, as for `rewrite`.
@takes_flags(*OPTION_KEYS, "server", without=["shapes"])
def batch(
    folder: Annotated[str, typer.Argument(help="A folder or fsspec URL that holds models.")],
    output: Annotated[
        str, typer.Option("--output", "-o", help="The folder or URL to mirror it in.")
    ],
    *,
    checkpoint: Annotated[
        str | None,
        typer.Option(metavar="PREFIX|FOLDER", help="Each graph's checkpoint, from its own folder."),
    ] = None,
    tflite: Annotated[
        bool, typer.Option("--tflite", help="Write each model as NAME.tflite.")
    ] = False,
    tune: Annotated[
        bool, typer.Option("--tune", help="Tune each model, in place of a pipeline.")
    ] = False,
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
    copy_failed: Annotated[
        bool, typer.Option("--copy-failed", help="Copy a model that fails, in place of its result.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the models, and stop.")] = False,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Models to work on at once. By default, 2.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(min=0.001, help="The most seconds for one model.")
    ] = 1800,
    dask: Annotated[
        str | None, typer.Option(metavar="ADDRESS|local", help="Run on a Dask cluster.")
    ] = None,
    report: Annotated[
        parameters.PathOrUrl | None,
        parameters.place_option(metavar="FILE.html", help="Also write a page."),
    ] = None,
    **flags: Any,
) -> None:
    """Rewrite every model under a folder, and copy the rest. A second run redoes what changed."""
    from graphwright._batch import job, manifest, runners
    from graphwright._batch.other_files import carry_over
    from graphwright._batch.plan import make_plan, places_like
    from graphwright._batch.store import open_store
    from graphwright._batch.task import Stores
    from graphwright._display.html import batch_page

    server = flags.pop("server")
    if server and dask:
        raise typer.BadParameter("choose one of --server and --dask")
    if report and not is_page(report):
        raise typer.BadParameter(
            "it must end in .html; the manifest has the JSON", param_hint="--report"
        )
    if tune and (flags["pipeline"] is not None or flags["verify"] == "off"):
        raise typer.BadParameter("--tune chooses the pipeline and verifies. Give neither flag")
    defaults = read_flags(flags)
    plugin = defaults.pop("plugins", [])
    own = {"checkpoint": checkpoint, "tflite": tflite, "tune": tune, "profile": profile}
    settings = Config(config, defaults | own)
    source, target = open_store(folder), open_store(output)
    workers = workers or (2 if server else min(2, container.usable_cores()))
    workers = 1 if settings.is_timed else workers  # Timing needs quiet cores.
    plan = make_plan(source, target, settings, include or (), exclude or ())
    also_read = [*filter(None, [config]), *settings.sample_paths, *plugin]
    outputs = Outputs([report], others=[*also_read, *places_like(report, source, target, plan)])
    if dry_run:
        show(show_plan(plan))
        return
    plugins = plugins_for(server, plugin)
    run: Callable[..., Iterator[Any]] = functools.partial(runners.run_locally, plugins=plugins)
    if server:
        run = functools.partial(runners.run_on_server, address=server)
    elif dask:
        run = functools.partial(runners.run_on_dask, address=dask, plugins=plugins)
    runner = functools.partial(run, workers=workers, seconds=timeout)
    # A Dask worker has another working folder, and a URL is shown without its password.
    stores = Stores(
        *(
            str(p) if isinstance(p, Path) else text
            for p, text in ((source, folder), (target, output))
        )
    )
    running = job.run_batch(stores, plan, settings, runner, copies_failed=copy_failed)
    with contextlib.closing(running):
        outcomes = sorted(counting_bar(running, len(plan.models)), key=lambda o: o.model)
    carried = sorted(carry_over(source, target, plan))
    if report:
        outputs.write({report: batch_page(str(source), outcomes, carried)})
    show([*show_batch(outcomes, carried), plain(f"Manifest: {target / manifest.NAME}")])
    if "failed" in {*(o.status for o in outcomes), *(c.status for c in carried)}:
        raise typer.Exit(ExitStatus.DIFFERENT)
