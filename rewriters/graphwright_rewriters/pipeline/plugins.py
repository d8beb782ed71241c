"""Loading plug-ins into this process's catalogue."""

from __future__ import annotations

import traceback
import types
from collections.abc import Iterable
from importlib.metadata import EntryPoint
from pathlib import Path

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.pipeline.catalog import add_pass, passes_among
from graphwright_rewriters.support.plugins import GROUP, Plugin, keras_objects, package_digest

PLUGIN_FAILURES: list[str] = []
"""Why each installed plug-in that is not in the catalogue is not."""


def load_plugins(plugins: Iterable[Plugin]) -> None:
    """A file that does not load is an error. An installed package costs only its own passes."""
    for plugin in dict.fromkeys(plugins):
        try:
            _load(plugin)
        except (Exception, SystemExit) as error:  # It is a user's code, and may raise anything.
            message = load_failure(plugin, error)
            if plugin.source is not None:
                raise InvalidInputError(ErrorReason.INVALID_PLUGIN, message) from None
            PLUGIN_FAILURES.append(message)


def load_failure(plugin: Plugin, error: BaseException) -> str:
    return f"The plug-in {plugin.origin} does not load: {describe_fault(error)}"


def describe_fault(error: BaseException) -> str:
    """An exception, with the line of a plug-in that it came through."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if frame.name in ("rewrite", "<module>")]
    places = (f" ({Path(frame.filename).name}, line {frame.lineno})" for frame in theirs[:1])
    place = "".join(places)
    return f"{type(error).__name__}: {error}{place}" if place else str(error)


def _load(plugin: Plugin) -> None:
    if plugin.is_only_for_keras:
        return
    if plugin.source is not None:
        found = plugin.run()
    elif package_digest(plugin.target) == plugin.digest:
        found = EntryPoint("", plugin.target, GROUP).load()
    else:
        # Answers that are remembered under its old digest would be mixed with new ones.
        raise ValueError("It has changed since Graphwright started. Start that again.")
    values = vars(found).values() if isinstance(found, types.ModuleType) else [found]
    kinds = [
        k for k in passes_among(values) if not k.__module__.startswith("graphwright_rewriters.")
    ]
    if not kinds and not (plugin.source and keras_objects(found)):
        raise ValueError("It has no pass. Give it a subclass of PatternPass that has a `name`.")
    for kind in kinds:
        kind.plugin = plugin
        add_pass(kind)
