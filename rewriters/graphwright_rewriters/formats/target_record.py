"""The target that a written graph was made for, as a private attribute of its first node.

A GraphDef has no place for notes, and every loader ignores an attribute that begins with `_`.
A graph for `portable` has none, since it runs wherever its original does.
"""

from __future__ import annotations

from tensorflow.core.framework.graph_pb2 import GraphDef

from graphwright_rewriters.targets import DEFAULT_TARGET, PLATFORMS, Target

_ATTR = "_graphwright_target"


def recorded_target(graph_def: GraphDef) -> str:
    attrs = graph_def.node[0].attr if graph_def.node else {}
    return attrs[_ATTR].s.decode(errors="replace") if _ATTR in attrs else ""


def take_record(graph_def: GraphDef, target: Target) -> str:
    """What the result is to record. The old record is removed, since passes may move its node."""
    if earlier := recorded_target(graph_def):
        del graph_def.node[0].attr[_ATTR]
    if target == DEFAULT_TARGET:
        return earlier if target.is_default else ""
    return str(target) if target.platform in PLATFORMS else ""


def write_record(graph_def: GraphDef, record: str) -> None:
    if record and graph_def.node:
        graph_def.node[0].attr[_ATTR].s = record.encode()
