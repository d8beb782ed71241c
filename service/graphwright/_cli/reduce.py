"""The `reduce` command."""

from __future__ import annotations

import shlex
from typing import Annotated, Any

import typer

from graphwright._cli import parameters
from graphwright._cli.flags import read_flags, takes_flags
from graphwright._cli.output import show
from graphwright._client.options import REDUCE, resolve
from graphwright._client.reduction import reduce_to_files, sample_beside
from graphwright._client.spelling import as_flag
from graphwright._display.progress import progress_bar
from graphwright._display.text import plain
from graphwright_rewriters.support.phrases import counted

_BUDGETS = ["max_error", "min_agreement", "verify_seconds", "verify_memory"]


@takes_flags(*REDUCE, without=_BUDGETS)
def reduce(
    model: parameters.Model,
    output: Annotated[
        parameters.PathOrUrl,
        parameters.place_option(
            "--output", "-o", help="The small graph. Its input goes beside it."
        ),
    ],
    *,
    anonymize: Annotated[
        bool,
        typer.Option("--anonymize", help="Replace names, weights and input, to make them public."),
    ] = False,
    **flags: Any,
) -> None:
    """Shrink a model on which a pipeline differs or fails, to a few nodes that still show it."""
    given = resolve(read_flags({**flags, "output": output}))
    with progress_bar() as progress:
        found = reduce_to_files(model, given, anonymize, as_flag, progress)
    beside, check = sample_beside(output) if found.sample else None, given.options.check
    again: list[tuple[str, object]] = [("-p", found.pipeline), ("--sample", beside)]
    again += [("--plugin", path) for path in given.plugins]
    again += [("--rtol", check.rtol), ("--atol", check.atol), ("--seed", check.seed or None)]
    again += [("--target", flags["target"] and given.options.target)]
    words = [str(word) for flag in again if flag[1] is not None for word in flag]
    result = "result.mlir" if "lower_to_corert" in (flags["pipeline"] or "") else "result.pb"
    command = shlex.join(["graphwright", "rewrite", str(output), "-o", result, *words])
    before = counted(found.nodes_before, "node")
    show(
        [
            plain(f"From {before} down to {found.nodes_after:,}, on which:"),
            *(plain(f"  {line}") for line in found.problem.splitlines()),
            *(plain(f"Warning: {warning}", "yellow") for warning in found.warnings),
            plain(f"Wrote {output}" + (f" and {beside}" if beside else "")),
            plain(f"To see it again: {command}"),
        ]
    )
