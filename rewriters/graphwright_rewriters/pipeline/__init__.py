"""Parse a pipeline, run it, and record what each pass did."""

from graphwright_rewriters.pipeline.listing import list_passes
from graphwright_rewriters.pipeline.parse import format_pipeline, parse_pipeline
from graphwright_rewriters.pipeline.repeat import Step, filter_passes, map_passes, passes_in
from graphwright_rewriters.pipeline.run import Progress, no_progress, run_passes

__all__ = [
    "Progress",
    "Step",
    "filter_passes",
    "format_pipeline",
    "list_passes",
    "map_passes",
    "no_progress",
    "parse_pipeline",
    "passes_in",
    "run_passes",
]
