"""The check that a model's checkpoint and assets hold every value that its outputs need."""

from __future__ import annotations

from collections.abc import Collection

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.analysis.effects import SCRATCH_ATTR, resource_made_by
from graphwright_rewriters.formats.bundle import Bundle
from graphwright_rewriters.formats.files.folder import MAIN_FILES
from graphwright_rewriters.formats.interface import references
from graphwright_rewriters.formats.state.checkpoint import RestoredState
from graphwright_rewriters.graph import Graph, Node
from graphwright_rewriters.graph.interface import needed_nodes
from graphwright_rewriters.graph.traits import VARIABLE_OPS
from graphwright_rewriters.graph.walk import ancestors, update_ranks
from graphwright_rewriters.isolation.allowlist import is_listed
from graphwright_rewriters.support.phrases import quoted


def require_values(model: Bundle, graph: Graph, restored: RestoredState, setup: list[Node]) -> None:
    """Raise if a graph that is cut down to its outputs needs a value that did not come with it."""
    if model.saved_model is None and not model.checkpoint_files:
        return
    needed = needed_nodes([*(tensor.node for tensor in graph.outputs), *setup], graph.named_inputs)
    nodes = [node for node in graph.main if node in needed]
    restored.require_readable(node.name for node in nodes)
    if lacking := _without_values(graph, nodes, restored, setup):
        names = quoted(lacking)
        problem = f"the checkpoint {model.checkpoint_title} has no value for {names}"
        advice = "Give the checkpoint that was saved from this graph, or choose other `outputs`."
        if not model.checkpoint_files and model.name not in MAIN_FILES:
            problem, advice = f"there is no value for {names}", "Give one with `checkpoint`."
        elif not model.checkpoint_files:
            problem = f"there is no variables/variables.index, and so no value for {names}"
            advice = "Name the SavedModel's folder, and copy it again with its variables folder."
        raise _incomplete(f"{model.name}: {problem}, which the outputs need. {advice}")
    may_read_files = any(
        not is_listed(node.op) and node.op not in graph.functions
        for node in graph.with_bodies(nodes)
    )
    for name, path in absent_assets(model).items() if may_read_files else ():
        if (tensor := graph.main.find_tensor(name)) and tensor.node in needed:
            raise _incomplete(
                f"{model.name}: the model needs {path}, which did not come with it. Copy the "
                "SavedModel again with its assets folder."
            )


def absent_files(model: Bundle, graph: Graph) -> list[str]:
    """Warnings for a SavedModel that comes back as incomplete as it came."""
    absent = sorted(set(absent_assets(model).values()))
    has_saver = model.saved_model is not None and model.meta.saver_def.restore_op_name
    if has_saver and any(graph.main.with_op(*VARIABLE_OPS)) and not model.checkpoint_files:
        absent.insert(0, "variables/variables.index")
    return [f"The model came without {path}, so the result lacks it too." for path in absent]


def absent_assets(model: Bundle) -> dict[str, str]:
    assets = references.assets(model.meta) if model.saved_model is not None else {}
    paths = {name: f"assets/{file_name}" for name, file_name in sorted(assets.items())}
    return {name: path for name, path in paths.items() if path not in model.other_files}


def _without_values(
    graph: Graph, nodes: list[Node], restored: RestoredState, setup: list[Node]
) -> list[str]:
    variables = [node for node in nodes if node.op in VARIABLE_OPS]
    valued = {resource_made_by(node) for node in variables if node.name in graph.variables}
    asked, set_up, needed = set(restored.missing.values()), ancestors(setup), set(nodes)
    update_ranks(graph.main)
    return [
        node.name
        for node in nodes
        if (node.op in VARIABLE_OPS or "HashTable" in node.op)
        and resource_made_by(node) not in valued
        and (
            node.name in asked
            or (node.op in VARIABLE_OPS and node not in set_up and _is_read_first(node, needed))
        )
    ]


def _is_read_first(variable: Node, needed: Collection[Node]) -> bool:
    """False for one that each run assigns before it reads."""
    users = [user for user, _ in variable.uses if user in needed]
    first = min(users, key=lambda user: user.rank, default=variable)
    is_assigned = first.op in ("Assign", "AssignVariableOp")
    return not is_assigned and SCRATCH_ATTR not in variable.proto.attr


def _incomplete(message: str) -> InvalidInputError:
    return InvalidInputError(ErrorReason.MALFORMED_MODEL, message)
