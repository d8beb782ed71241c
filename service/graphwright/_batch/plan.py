"""Which models a batch rewrites, and what else it carries over."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from graphwright._batch.config import Config, matches
from graphwright._batch.placement import SUFFIXES
from graphwright._batch.store import Inventory, take_inventory
from graphwright._files.urls import Place, is_within, real_place
from graphwright_protos.errors import invalid_option


def make_plan(
    source: Place, target: Place, config: Config, include: Sequence[str], exclude: Sequence[str]
) -> Inventory:
    """What lies behind one of its links is not in it a second time."""

    def is_chosen(name: str) -> bool:
        is_included = any(matches(name, pattern) for pattern in include or ["*"])
        return is_included and not any(matches(name, pattern) for pattern in exclude)

    first, second = real_place(source), real_place(target)
    if is_within(first, second) or is_within(second, first):
        raise invalid_option(
            "One of the two folders is inside the other. Choose another output folder."
        )
    found = take_inventory(source)
    for pattern in config.tables:
        if not any(matches(model.name, pattern) for model in found.models):
            raise invalid_option(f"The config's pattern {pattern!r} matches no model in {source}.")
    models = [model for model in found.models if is_chosen(model.name)]
    if not models:
        count = len(found.models)
        raise invalid_option(
            f"No model was found in {source}, among {count:,} before the patterns."
        )
    files = list(filter(is_chosen, found.files))
    work: dict[str, object] = {model.name: config.settings_for(model.name) for model in models}
    links = {name: to for name, to in found.links.items() if is_chosen(name)}
    links = _links_to_keep(links, work | dict.fromkeys(files, "copy"), target)
    return Inventory(
        [model for model in models if not _link_to(model.name, links)],
        [name for name in files if not _link_to(name, links)],
        list(filter(is_chosen, found.empty_folders)),
        links,
    )


def places_like(report: Place | None, source: Place, target: Place, plan: Inventory) -> list[Place]:
    """The files that the batch reads or writes, and that a report might take the place of."""
    if report is None:
        return []
    parts = (posixpath.join(model.folder, name) for model in plan.models for name in model.files)
    names = {real_place(report).name, report.name}
    alike = [name for name in (*plan.files, *parts) if posixpath.basename(name) in names]
    return [root / name for name in alike for root in (source, target)]


def links_in_the_way(target: Path, plan: Inventory) -> Iterator[Path]:
    """Those where a file or a folder is to be. An earlier run may have made them."""
    names = [*(model.name for model in plan.models), *plan.files, *plan.empty_folders]
    names += map(posixpath.dirname, plan.links)
    for place in sorted({place for name in names for place in _with_parents(name)}):
        if (path := target / place).is_symlink():
            yield path


def _links_to_keep(links: dict[str, str], work: dict[str, object], target: Place) -> dict[str, str]:
    """A link stays one if the same is done at both of its ends. Any other is followed."""
    if not isinstance(target, Path):
        return {}
    # A real folder there may hold what is not ours to remove.
    kept = {
        name: to
        for name, to in links.items()
        if not any(_is_real_folder(target / (name + suffix)) for suffix in SUFFIXES)
    }
    for name, what in work.items():
        if link := _link_to(name, links):
            twin = posixpath.normpath(links[link] + name.removeprefix(link))
            if work.get(twin) != what:
                kept.pop(link, None)
    return kept


def _is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _link_to(name: str, links: dict[str, str]) -> str | None:
    return next((place for place in _with_parents(name) if place in links), None) if links else None


def _with_parents(name: str) -> list[str]:
    return [name, *map(str, PurePosixPath(name).parents[:-1])]
