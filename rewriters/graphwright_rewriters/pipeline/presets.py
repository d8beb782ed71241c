"""Names that stand for a pipeline."""

from typing import NamedTuple


class Preset(NamedTuple):
    summary: str
    pipeline: str


PRESETS = {
    "training": Preset(
        "The default for graphs. Keeps every effect, and every node that can be fed or fetched.",
        "forward_variable_writes hoist_replicated_writes clone_constants",
    ),
}
