"""The files in a SavedModel's folder, as both the engine and a client need to know them."""

from __future__ import annotations

import re

GRAPH_FILES = ("saved_model.pb", "saved_model.pbtxt")
FINGERPRINT = "fingerprint.pb"
LOADED_FOLDERS = ("variables", "assets")
"""A loader reads these after the graph, and they must be that graph's."""

_GRAPHS_OWN = re.compile(
    r"saved_model\.(pb|pbtxt|cpb)|fingerprint\.pb|keras_metadata\.pb"
    r"|debug/saved_model_debug_info\.pb"
    r"|variables/variables(\.index|\.data-\d{5}-of-\d{5}|-\d{5}-of-\d{5})?"
)


def belongs_to_graph(name: str) -> bool:
    """Whether a file is a graph, its checkpoint or a description of it, and so fits no other."""
    return _GRAPHS_OWN.fullmatch(name) is not None


def is_loaded(name: str) -> bool:
    return name.partition("/")[0] in LOADED_FOLDERS
