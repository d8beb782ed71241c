"""Past some sizes, constants are assigned to variables and sessions take turns."""

from collections import Counter

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.grappler import tf_optimizer

from graphwright_rewriters import engine, formats
from graphwright_rewriters.formats.interface.annotate import declare_interface
from graphwright_rewriters.graph.importer import load_graph
from graphwright_rewriters.inputs.usage import UsageAnalysis
from graphwright_rewriters.options import Check, Options
from graphwright_rewriters.runtimes.base import Request
from graphwright_rewriters.runtimes.reference import SessionRunner
from graphwright_rewriters.verify.interface.signatures import entries_of
from graphwright_rewriters.verify.pair import Pair
from graphwright_rewriters.verify.runs import large_constants
from graphwright_rewriters.verify.state.loaded_graph import LoadedModel
from tests.support.graphs import DIFFERENT, EQUIVALENT, build, nodes, placeholder, run, v1

RNG = np.random.default_rng(0)
WIDTH = 128


def weight(name, value=None):
    value = RNG.normal(size=(WIDTH, WIDTH)) / 8 if value is None else value
    return tf.constant(value, tf.float32, name=name)


def mixed_model():
    ids = placeholder("ids", [WIDTH], tf.int32)
    x = tf.gather(weight("table"), ids)
    x = tf.nn.relu(tf.nn.bias_add(x @ tf.identity(weight("kernel")), np.ones(WIDTH, np.float32)))
    x = x * weight("factor") + x @ weight("zeros", np.zeros((WIDTH, WIDTH)))
    tf.add(x, weight("left") @ weight("right"), name="y")


def as_deployed(graph_def):
    model, options = (
        formats.load({"m": graph_def.SerializeToString()}),
        Options(outputs=["y"]),
    )
    graph = load_graph(model.graph_def, model.weights)
    declare_interface(graph, model.signatures_for([], ["y"]))
    loaded = LoadedModel(model, graph, "it", is_written=True, files_nearby={})
    [entry] = entries_of(model, model, graph, options)
    return Pair((loaded, loaded), None, entry, UsageAnalysis(graph), Check(), 60, []).as_deployed(1)


def optimized_ops(executable):
    graph_def = executable.weights.resolved(executable.graph_def)
    meta = v1.MetaGraphDef(graph_def=v1.graph_util.extract_sub_graph(graph_def, ["y"]))
    for node in meta.graph_def.node:
        node.device = "/device:CPU:0"  # Nothing is fused before it is placed.
    meta.collection_def["train_op"].node_list.value.append("y")
    ops = (node.op for node in tf_optimizer.OptimizeGraph(v1.ConfigProto(), meta).node)
    return Counter(op for op in ops if op not in ("Const", "VarHandleOp", "ReadVariableOp"))


def test_only_constants_that_the_optimizers_never_look_into_become_variables(monkeypatch):
    graph_def = build(mixed_model)
    whole = as_deployed(graph_def)
    monkeypatch.setattr(large_constants, "_MAX_DEPLOYED_BYTES", 0)
    monkeypatch.setattr(large_constants, "_KEPT_BYTES", 0)
    lean = as_deployed(graph_def)
    reads = {name for name, node in nodes(lean.graph_def).items() if node.op == "ReadVariableOp"}
    assert (whole.assigned_constants, reads) == (0, {"table", "kernel"})
    assert optimized_ops(lean) == optimized_ops(whole)
    assert any("FusedMatMul" in op for op in optimized_ops(lean))
    ids = np.arange(WIDTH, dtype=np.int32)
    runner = SessionRunner(lean, v1.ConfigProto())
    answer = runner.run(Request({"ids": ids}, ["y"]), 60)
    runner.restart()
    np.testing.assert_allclose(answer["y"], run(graph_def, "y:0", ids=ids), atol=1e-5)


@pytest.mark.very_slow
@pytest.mark.parametrize(("factor", "verdict"), [(1, EQUIVALENT), (1.01, DIFFERENT)])
def test_a_model_past_every_threshold_is_still_compared(factor, verdict):
    table = np.random.default_rng(0).random((520 << 10, 256), np.float32)

    def files(value):
        def model():
            tf.gather(tf.constant(value), placeholder("ids", [None], tf.int32), name="y")

        return {"m": build(model).SerializeToString()}

    found = engine.verify(files(table), files(table * np.float32(factor)), Options())
    assert found.verdict == verdict
    if verdict == EQUIVALENT:
        assert len(found.runtimes) == 3
        assert any("as variables" in note for note in found.notes)
