from __future__ import annotations

import itertools
import string
from collections.abc import Iterator

from graphwright_rewriters.graph import Node, Scope
from graphwright_rewriters.graph.traits import ENTER_OPS, VARIABLE_OPS
from graphwright_rewriters.rewriting import GraphPass, Rewriter

_NAMED_STATE = (*VARIABLE_OPS, "TemporaryVariable")


class ObfuscateNames(GraphPass):
    """Give nodes short names that say nothing, in functions too, and drop their debug info.

    Inputs, outputs and whatever a signature, a collection or a function's caller names keep their
    names, and so do functions. So do variables, which a checkpoint may know by name: run `freeze`
    first to hide those.
    """

    name = "obfuscate_names"

    def apply(self, rewriter: Rewriter) -> None:
        frames: dict[bytes, bytes] = {}
        for scope in rewriter.scopes:
            for node in scope.with_op(*ENTER_OPS):
                name = node.attr("frame_name", b"")
                node.edit_attrs()["frame_name"].s = frames.setdefault(name, b"%d" % len(frames))
            renamed = [node for node in scope if _may_rename(node, rewriter)]
            rewriter.rename(scope, dict(zip(renamed, _short_names(scope), strict=False)))
            rewriter.changed("nodes renamed", len(renamed))
            for node in scope.nodes():
                node.proto.ClearField("experimental_debug_info")
        rewriter.graph.proto.ClearField("debug_info")


def _may_rename(node: Node, rewriter: Rewriter) -> bool:
    if node in node.scope.pinned:
        return False
    if node.op in _NAMED_STATE or node.attr("use_node_name_sharing"):
        rewriter.declined(node, "its state is known by its name")
        return False
    return True


def _short_names(scope: Scope) -> Iterator[str]:
    """Python's loaders rename one of two nodes whose names differ in case alone."""
    taken = {name.lower() for name in scope.names()}
    for length in itertools.count(1):
        for letters in itertools.product(string.ascii_lowercase + string.digits, repeat=length):
            if scope.is_fresh(name := "".join(letters)) and name not in taken:
                yield name
