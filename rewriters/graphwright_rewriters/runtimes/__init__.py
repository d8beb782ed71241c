"""Runtimes: the ways in which a model is loaded, run and traced.

`base` has the protocol. Each runtime is one file here, and `runtimes_for` finds it by itself.
"""

from __future__ import annotations

from graphwright_rewriters.formats import Model
from graphwright_rewriters.runtimes.base import FileRuntime
from graphwright_rewriters.support.discovery import subclasses_in
from graphwright_rewriters.targets import Target


def runtimes_for(model: Model, target: Target) -> list[FileRuntime]:
    """Those in which the model's user may run it. It is verified in all, and timed in the first."""
    kinds = sorted(subclasses_in(__name__, FileRuntime, "precedence"), key=lambda k: k.precedence)
    return [runtime for kind in kinds if (runtime := kind(target)).serves(model)]
