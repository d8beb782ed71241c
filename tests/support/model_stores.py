"""Stores of models, and what a test needs to know of a batch's output."""

import json
import re

import tensorflow as tf

from tests.support import saved_models
from tests.support.graphs import of_x
from tests.support.samples import written

MANIFEST = "graphwright-manifest.jsonl"
RECORD = ".graphwright-written.json"
COPIES = ".graphwright-copied.json"
VERSIONS = ("ranker/1", "ranker/2", "towers/7")


def save(path, function):
    written(path, of_x(function).SerializeToString())


def write(folder, files):
    for name, content in files.items():
        written(folder / name, content)


def serving_repository(folder):
    """As TensorFlow Serving takes it. `towers/8` is cut short."""
    for seed, name in enumerate(VERSIONS):
        saved_models.save(
            folder / name,
            lambda x, w, b: tf.nn.relu((x @ w + b) * 2),
            w=saved_models.matrix(4, 3, seed=seed),
            b=saved_models.matrix(3, seed=seed),
        )
    config = b'model_config_list { config { name: "ranker" base_path: "/models/ranker" } }\n'
    broken = {f"towers/8/{name}": part for name, part in files_in(folder / "towers/7").items()}
    broken["towers/8/saved_model.pb"] = broken["towers/8/saved_model.pb"][:-100]
    write(folder, {"models.config": config, "ranker/2/labels.txt": b"cat\n", **broken})
    return folder


def manifest_of(folder):
    entries = map(json.loads, (folder / MANIFEST).read_text().splitlines())
    return {entry["model"]: entry for entry in entries}


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    found = (path for path in found if not path.name.endswith((MANIFEST, RECORD, COPIES)))
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


def counts(printed):
    """The models that are done, unverified and failed, and how many of them were skipped."""
    rows = dict(re.findall(r"^\s*(\w+) +(\d+)", printed, re.MULTILINE))
    return [int(rows.get(name, 0)) for name in ("Done", "Unverified", "Failed", "Skipped")]
