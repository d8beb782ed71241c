"""Respells the private copy of a Keras 2 file, where a later Keras 2 cannot read an earlier one."""

from __future__ import annotations

import json
import re
import shutil
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import h5py

_WEIGHTS = "model.weights.h5"
_OLD_LAYERS = "_layer_checkpoint_dependencies"
_NUMBERED = re.compile(r"(.+?)(?:_(\d+))?")

Parts = tuple[str, ...]


def modernize(path: Path, config: Any) -> None:
    if path.suffix == ".h5":
        _store_functions_by_name(path, config)
    else:
        _move_weights(path)


def _store_functions_by_name(path: Path, config: Any) -> None:
    """From 2.13, a user's activation is written in a form that only a `.keras` file may have."""

    def by_name(entry: dict[str, Any]) -> Any:
        return entry.get("config") if entry.get("class_name") == "function" else entry

    with h5py.File(path, "r+") as file:
        file.attrs["model_config"] = json.dumps(json.loads(json.dumps(config), object_hook=by_name))


def _move_weights(path: Path) -> None:
    """Before 2.15 the layers had another place, and Windows parts a path with backslashes."""
    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(path) as archive:
        weights, repacked = Path(scratch, "new.h5"), Path(scratch, "new.zip")
        with h5py.File(archive.extract(_WEIGHTS, scratch)) as old:
            names: list[str] = []
            old.visit(names.append)
            groups = [name for name in names if name.endswith("/vars") or name == "vars"]
            renames = _renames(map(_parts, groups))
            if all(_moved(name, renames) == name for name in groups):
                return
            with h5py.File(weights, "w") as new:
                for name in groups:
                    old.copy(name, new, _moved(name, renames))
        with zipfile.ZipFile(repacked, "w") as target:
            target.write(weights, _WEIGHTS)
            for name in archive.namelist():
                if name.startswith("assets/") and not name.endswith("/"):
                    place = _moved(name.removeprefix("assets/"), renames)
                    target.writestr(f"assets/{place}", archive.read(name))
                elif name.endswith(".json"):
                    target.writestr(name, archive.read(name))
        shutil.move(repacked, path)


def _parts(name: str) -> Parts:
    return tuple(re.split(r"[/\\]", name))


def _renames(paths: Iterable[Parts]) -> dict[Parts, str]:
    """The layers of one class are numbered, and each with weights used to take two numbers."""
    renames: dict[Parts, str] = {}
    alike: defaultdict[tuple[Parts, str], dict[int, str]] = defaultdict(dict)
    for path in paths:
        for end, part in enumerate(path[:-1], start=1):
            if part == _OLD_LAYERS and (match := _NUMBERED.fullmatch(path[end])):
                renames[path[:end]] = "layers"
                alike[path[:end], match[1]][int(match[2] or 0)] = path[end]
    for (folder, stem), names in alike.items():
        for place, number in enumerate(sorted(names)):
            renames[(*folder, names[number])] = f"{stem}_{place}" if place else stem
    return renames


def _moved(name: str, renames: dict[Parts, str]) -> str:
    parts = _parts(name)
    return "/".join(renames.get(parts[:end], part) for end, part in enumerate(parts, start=1))
