"""The stamp that every stored report carries."""

from importlib.metadata import version
from typing import Any

from graphwright_protos.v1.report_pb2 import Report

_FORMAT_VERSION = 1
_RELEASE = version("graphwright")


def new_report(**fields: Any) -> Report:
    return Report(format_version=_FORMAT_VERSION, graphwright_version=_RELEASE, **fields)
