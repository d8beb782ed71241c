"""The sanitized files of both models, written when a runtime first needs them."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Hashable, Sequence
from pathlib import Path

from graphwright_protos.errors import GraphwrightError
from graphwright_rewriters.formats import Files
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.formats.safe_files import write_files
from graphwright_rewriters.formats.state.embed import ASSET_READERS
from graphwright_rewriters.isolation.sanitize import empty_unused_functions
from graphwright_rewriters.runtimes.base import BindingError, FileRuntime
from graphwright_rewriters.runtimes.session import DefaultSession
from graphwright_rewriters.verify.deployed.jobs import StagedModel
from graphwright_rewriters.verify.pair import Pair
from graphwright_rewriters.verify.state.randomness import with_seeds_of

# Each signature loads the whole model again, so one with many could take all the time there is.
_SHARE_FOR_LOADING = 0.15


class Staging(contextlib.ExitStack):
    """All the signatures of a check share it. Make it before the check edits either graph."""

    def __init__(
        self, models: Sequence[GraphModel], runtimes: Sequence[FileRuntime], seconds: float
    ) -> None:
        super().__init__()
        has_loader = not all(isinstance(runtime, DefaultSession) for runtime in runtimes)
        self._models = [model.copy() for model in models] if has_loader else []
        self._folders: dict[Hashable, Path | None] = {}
        self.seconds_left = _SHARE_FOR_LOADING * seconds
        """For loading the second model. Past that, sessions stand in."""
        self.given_up: set[tuple[int, str]] = set()
        """Each model, by its number, with the title of a runtime that could not load it."""

    def staged(self, pair: Pair, index: int, runtime: FileRuntime) -> StagedModel | None:
        """The first or the second model, if this runtime can be asked what the pair is."""
        if isinstance(runtime, DefaultSession) or (index, runtime.title) in self.given_up:
            return None
        model, side, entry = self._models[index], pair.sides[index], pair.entry
        if not (runtime.serves(model) and _needs_only_its_files(pair, index)):
            return None
        keys = {label: key for key, label in entry.aliases.items()}
        inputs = {label: (keys.get(label, ""), t.name) for label, t in side.fed.items()}
        outputs = {
            label: (label if entry.key else "", side.results[label].name)
            for label in pair.plan.outputs
        }
        try:
            binding = runtime.bind(model, entry.key, inputs, outputs)
        except BindingError:
            return None
        if binding.signature != entry.key or len(binding.outputs) < len(outputs):
            return None
        key = index, type(runtime).package
        if key not in self._folders:
            self._folders[key] = self._write(runtime, with_seeds_of(side.graph, model))
        return StagedModel(folder, binding) if (folder := self._folders[key]) else None

    def _write(self, runtime: FileRuntime, model: GraphModel) -> Path | None:
        try:
            files = _packaged(runtime, model)
            write_files(files, folder := Path(self.enter_context(tempfile.TemporaryDirectory())))
        except (GraphwrightError, OSError):  # It has an op that may not run, or the disk is full.
            return None
        return folder


def _packaged(runtime: FileRuntime, model: GraphModel) -> Files:
    try:
        return runtime.package(model)
    except GraphwrightError:  # The forbidden op may be in a function that no signature runs.
        with (model := model.copy()).open() as graph:
            empty_unused_functions(graph, ASSET_READERS)
        return runtime.package(model)


def _needs_only_its_files(pair: Pair, index: int) -> bool:
    """Whether a loader would leave the model as the check has set it up, and run all of it."""
    side, executable = pair.sides[index], pair.runners[index].executable
    is_made_up = any(
        variable.value is not None and variable.value is not side.graph.variables.get(node.name)
        for node, variable in side.variables.items()
    )
    if is_made_up or executable.targets or pair.entry.may_fail_elsewhere:
        return False
    # Loading the largest constants as they are would take over ten times their size.
    return not (executable.assigned_constants and pair.as_deployed(index).assigned_constants)
