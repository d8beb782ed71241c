"""The passes that keep the answers, and running in this process those in no catalogue."""

from collections import Counter

import graphwright
from graphwright_protos.v1.report_pb2 import Report
from graphwright_rewriters.graph.check import check_scope
from graphwright_rewriters.graph.exporter import store_graph
from graphwright_rewriters.graph.importer import load_graph
from graphwright_rewriters.graph.interface import set_interface
from graphwright_rewriters.pipeline import parse_pipeline, run_passes
from graphwright_rewriters.pipeline.catalog import all_passes
from graphwright_rewriters.rewriting import GraphPass

# These change what is computed, or what comes out, on purpose. XLA rounds in ways of its own, which
# some graphs amplify until the result is rightly refused.
_LEFT_OUT = ("pin_inputs", "lower_to_corert", "set_device", "compile_with_xla", "rename_attribute")
_ARGUMENTS = {
    "insert_logging": "(first_n=0)",
    "remove_attribute": "(attribute_name=data_format)",
    "remove_nodes": "(op=Identity, op=CheckNumerics)",
    "rename_op": "(old_op_name=AddV2, new_op_name=Add)",
}
EXACT_PASSES = [
    name + _ARGUMENTS.get(name, "")
    for name, kind in all_passes().items()
    if issubclass(kind, GraphPass) and not (kind.is_lossy or kind.plugin or name in _LEFT_OUT)
]
"""For random pipelines."""


def opened(graph_def, inputs=(), outputs=()):
    """A copy of the graph, as a pass is given it."""
    graph = load_graph(type(graph_def).FromString(graph_def.SerializeToString()))
    for scope in graph.all_scopes():
        check_scope(scope)
    set_interface(graph, inputs, outputs)
    return graph


def run_passes_on(graph_def, *steps, inputs=(), outputs=(), progress=lambda stage: None):
    """Each step is a pass or a pipeline."""
    graph = opened(graph_def, inputs, outputs)
    parsed = [p for s in steps for p in (parse_pipeline(s) if isinstance(s, str) else [s])]
    reports, _ = run_passes(graph, parsed, progress)
    return graphwright.Result(store_graph(graph), Report(passes=reports))


def changes(result):
    """How many changes of each kind the passes made."""
    found = Counter()
    for report in result.report.passes:
        found.update({change.name: change.count for change in report.changes})
    return found
