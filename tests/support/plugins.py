"""Plug-in files, as a user would write them."""

from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples/plugin"
_FILE = '''\
from __future__ import annotations

from dataclasses import dataclass

from graphwright.rewriting import Declined, PatternPass, constant, op, option


@dataclass(frozen=True)
class Mine(PatternPass):
    """A rule of my own."""

    name = "{name}"
    pattern = {pattern}

    def rewrite(self, match, build):
        {body}
'''


def write_plugin(folder, body, pattern='op("Neg", op("Neg", "x"))', name="mine"):
    path = folder / f"{name} é.py"
    path.write_text(_FILE.format(name=name, pattern=pattern, body=body), encoding="utf-8")
    return path
