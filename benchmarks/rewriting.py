"""The time that `inference` takes, beside Grappler and `optimize_for_inference`."""

import functools
import statistics

import graphwright
from benchmarks import models
from benchmarks.timing import interleaved, show_header, show_row, speedup, spread
from tests.support.keras_models import node_count
from tests.support.servers import server_process

ROUNDS = 7


def compare(model, client):
    """Print the model's row, and give how many times faster than Grappler each of ours is."""
    request = {"model": model.graph_def, "pipeline": "inference", "outputs": model.outputs}
    runs = {
        "Grappler": models.grappler(model),
        "script": models.optimize_for_inference(model),
        "here": functools.partial(graphwright.rewrite, **request, verify="off"),
        "server": functools.partial(client.rewrite, **request, verify="off"),
    }
    seconds = interleaved(runs, ROUNDS)
    ratios = [speedup(seconds["Grappler"], seconds[name]) for name in ("here", "server")]
    graphs = model.graph_def, runs["Grappler"](), runs["here"]().model
    show_row(
        model.name,
        ", ".join(f"{node_count(graph_def):,}" for graph_def in graphs),
        *map(spread, seconds.values()),
        *ratios,
    )
    return ratios


def main():
    show_header(
        "Model",
        "Nodes: before, Grappler, ours",
        "Grappler, ms",
        "`optimize_for_inference`, ms",
        "By a local call, ms",
        "By server, ms",
        "Times faster locally",
        "Times faster by server",
    )
    with (
        server_process("--workers", "1", "--cache", "0") as server,
        graphwright.Client(server.address) as client,
    ):
        ratios = [compare(model, client) for model in models.all_models()]
    means = map(statistics.geometric_mean, zip(*ratios, strict=True))
    show_row("Geometric mean", *[""] * 5, *means)


if __name__ == "__main__":
    main()
