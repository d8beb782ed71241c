"""The public models in the folder that GRAPHWRIGHT_CORPUS names. Without it, their tests skip."""

import csv
import os
from pathlib import Path

import pytest

ROOT = Path(os.environ["GRAPHWRIGHT_CORPUS"]) if os.environ.get("GRAPHWRIGHT_CORPUS") else None
needs_corpus = pytest.mark.skipif(ROOT is None, reason="GRAPHWRIGHT_CORPUS is not set")
_SLOW_MODELS = ("opens2s", "test_cnn", "mtcnn")


def models(*kinds):
    """A test parameter for each model of these kinds."""
    if ROOT is None:
        return [pytest.param(None, marks=needs_corpus)]
    with (ROOT / "MANIFEST.tsv").open(encoding="utf-8") as manifest:
        rows = [row for row in csv.DictReader(manifest, delimiter="\t") if row["kind"] in kinds]
    return [pytest.param(ROOT / row["path"], id=row["path"], marks=_marks(row)) for row in rows]


def _marks(row):
    return [pytest.mark.very_slow] if Path(row["path"]).name.startswith(_SLOW_MODELS) else []
