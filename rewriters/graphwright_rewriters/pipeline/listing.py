"""The listing of passes and presets, made from their definitions."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping

from graphwright_protos.v1.rewriter_pb2 import ListPassesResponse, OptionInfo, PassInfo, PresetInfo
from graphwright_rewriters.pipeline.catalog import all_passes
from graphwright_rewriters.pipeline.options import Option, options_of
from graphwright_rewriters.pipeline.parse import preset_options, unknown_pass
from graphwright_rewriters.pipeline.plugins import PLUGIN_FAILURES
from graphwright_rewriters.pipeline.presets import PRESETS
from graphwright_rewriters.pipeline.transform_tool import RENAMED
from graphwright_rewriters.rewriting import Pass


def list_passes(only: str = "") -> ListPassesResponse:
    """Every pass and preset, or only the one of this name."""
    only = RENAMED.get(only, only).partition("(")[0]
    if only and only not in all_passes() and only not in PRESETS:
        raise unknown_pass(only)
    return ListPassesResponse(
        passes=[_describe(kind) for name, kind in all_passes().items() if only in ("", name)],
        presets=[
            PresetInfo(
                name=name,
                summary=preset.summary,
                pipeline=preset.pipeline,
                options=_listed(preset_options(name)),
            )
            for name, preset in PRESETS.items()
            if only in ("", name)
        ],
        warnings=PLUGIN_FAILURES,
    )


def _describe(pass_type: type[Pass]) -> PassInfo:
    summary, _, description = (inspect.getdoc(pass_type) or "").partition("\n\n")
    options = _listed(options_of(pass_type))
    info = PassInfo(name=pass_type.name, summary=summary, description=description, options=options)
    if plugin := pass_type.plugin:
        info.plugin, info.plugin_digest = plugin.origin, plugin.digest
        info.group = "Plug-ins: passes that this installation adds."
    else:  # Its folder's docstring.
        info.group = sys.modules[".".join(pass_type.__module__.split(".")[:3])].__doc__ or ""
    return info


def _listed(options: Mapping[str, Option]) -> list[OptionInfo]:
    return [
        OptionInfo(
            name=option.name,
            type=option.type,
            default_value=", ".join(option.spell(option.default)),
            description=option.description,
        )
        for option in options.values()
    ]
