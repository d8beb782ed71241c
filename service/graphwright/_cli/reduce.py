"""The `reduce` command."""

from __future__ import annotations

import shlex
from typing import Annotated

import typer

from graphwright._cli import check_flags, parameters
from graphwright._cli.output import show
from graphwright._cli.parameters import joined
from graphwright._client.options import choice_of, rewrite_options
from graphwright._client.reduction import reduce_to_files, sample_beside
from graphwright._display.progress import progress_bar
from graphwright._display.text import plain


def reduce(
    model: parameters.Model,
    output: Annotated[
        parameters.PathOrUrl,
        parameters.place_option(
            "--output", "-o", help="The small graph. Its input goes beside it."
        ),
    ],
    pipeline: parameters.Pipeline = None,
    anonymize: Annotated[
        bool,
        typer.Option("--anonymize", help="Replace names, weights and input, to make them public."),
    ] = False,
    seconds: Annotated[
        float | None, typer.Option(metavar="N", help="When to stop shrinking. By default, 300.")
    ] = None,
    inputs: parameters.Inputs = None,
    outputs: parameters.Outputs = None,
    tags: parameters.Tags = "",
    signature: parameters.Signatures = None,
    checkpoint: parameters.Checkpoint = None,
    plugin: parameters.Plugins = None,
    sample: check_flags.Samples = None,
    shape: check_flags.Shapes = None,
    hold: check_flags.Holds = None,
    rtol: check_flags.Rtol = None,
    atol: check_flags.Atol = None,
    seed: check_flags.Seed = 0,
) -> None:
    """Shrink a model on which a pipeline differs or fails, to a few nodes that still show it."""
    check = check_flags.from_flags(sample, shape, hold, rtol, atol, seed, None, None)
    choice = choice_of(tags, joined(signature))
    options = rewrite_options(pipeline, joined(inputs), joined(outputs), "auto", check, choice)
    plugins, samples = plugin or [], check_flags.sample_paths(sample)
    with progress_bar() as progress:
        found = reduce_to_files(
            model, checkpoint, options, anonymize, seconds, plugins, output, samples, progress
        )
    beside = sample_beside(output) if found.sample else None
    flags: list[tuple[str, object]] = [("-p", found.pipeline), ("--sample", beside)]
    flags += [("--plugin", path) for path in plugins]
    flags += [("--rtol", rtol), ("--atol", atol), ("--seed", seed or None)]
    given = [str(word) for flag in flags if flag[1] is not None for word in flag]
    result = "result.mlir" if "lower_to_corert" in (pipeline or "") else "result.pb"
    command = shlex.join(["graphwright", "rewrite", str(output), "-o", result, *given])
    show(
        [
            plain(f"From {found.nodes_before:,} nodes down to {found.nodes_after:,}, on which:"),
            *(plain(f"  {line}") for line in found.problem.splitlines()),
            *(plain(f"Warning: {warning}", "yellow") for warning in found.warnings),
            plain(f"Wrote {output}" + (f" and {beside}" if beside else "")),
            plain(f"To see it again: {command}"),
        ]
    )
