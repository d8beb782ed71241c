"""Parse a pipeline, run it, and record what each pass did."""

from graphwright_rewriters.pipeline.catalog import list_passes
from graphwright_rewriters.pipeline.parse import format_pipeline, parse_pipeline
from graphwright_rewriters.pipeline.run import run_passes

__all__ = ["format_pipeline", "list_passes", "parse_pipeline", "run_passes"]
