"""What users stored with a released Graphwright opens whole."""

import json
import shutil
from pathlib import Path

from google.protobuf import json_format

from graphwright._batch import manifest
from graphwright._display.report import to_json
from graphwright_protos.v1.report_pb2 import Report

STORED = Path(__file__).with_name("stored")


def holds(whole, part):
    """A newer report has more fields."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_report_of_format_1():
    text = (STORED / "report-1.json").read_text(encoding="utf-8")
    assert holds(json.loads(to_json(json_format.Parse(text, Report()))), json.loads(text))


def test_manifest_of_format_1(tmp_path):
    stored = shutil.copy(STORED / "manifest-1.jsonl", tmp_path / manifest.NAME)
    [entry] = manifest.entries(tmp_path)
    written = json_format.MessageToDict(entry, preserving_proto_field_name=True)
    assert written == json.loads(stored.read_text(encoding="utf-8"))
