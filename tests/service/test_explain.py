import pytest
import tensorflow as tf

import graphwright
from graphwright_protos.v1.report_pb2 import Event
from tests.support.graphs import of_x, rewrite, sketch, weights
from tests.support.hlo_programs import CASES, module_proto


def model(x):
    product = tf.matmul(tf.identity(x, name="copy"), weights(4, 4), name="product")
    scaled = tf.multiply(product, tf.sqrt(4.0, name="root"), name="scaled")
    shared = tf.matmul(tf.sin(x, name="first"), weights(4, 4, seed=1), name="shared")
    tf.cos(x, name="unused")
    return tf.add_n(
        [scaled, tf.sin(x, name="twin"), shared, tf.multiply(shared, tf.constant(3.0), name="kept")]
    )


def stories(result):
    return {
        story.node: [(e.pass_name, Event.Kind.Name(e.kind)[5:], e.detail) for e in story.events]
        for story in result.report.explanations
    }


def test_each_fate_is_told():
    told = stories(rewrite(of_x(model), "inference", outputs="y", explain="*"))
    assert told["copy"] == [
        ("remove_identities", "REMOVED", "its readers now read x (Placeholder)")
    ]
    assert told["unused"] == [("prune", "REMOVED", "nothing needs it")]
    assert told["twin"][0][2] == "it was merged with first (Sin), which does the same"
    assert told["root"] == [
        ("fold_constants", "CHANGED", "its op is now Const"),
        ("fold_affine", "REMOVED", "it was folded into scaled (MatMul)"),
    ]
    assert told["kept"] == [
        ("fold_affine", "DECLINED", "something else needs the result of the op before it")
    ]
    assert told["x"] == []
    assert told["product/scaled_weights"] == [("fold_affine", "ADDED", "")]


def test_every_declined_node_is_told_though_the_pass_lists_twenty():
    graph_def = sketch(x="Odd", **{f"n{i}": "Relu x" for i in range(30)})
    told = stories(rewrite(graph_def, "remove_nodes(op=Relu)", explain="n29:0"))
    assert [kind for _, kind, _ in told.pop("n29")] == ["DECLINED"]
    assert not told


def test_a_node_is_followed_out_of_its_function(tmp_path, cli, server):
    inner = tf.function(lambda x: x + tf.sqrt(4.0, name="root"), autograph=False)
    (tmp_path / "m.pb").write_bytes(of_x(inner).SerializeToString())
    flags = ["-p", "inference", "--explain", "ro?t", "--explain", "rooot", "--server", server]
    _, printed = cli("rewrite", tmp_path / "m.pb", "-o", tmp_path / "o.pb", *flags)
    assert "inline_functions copied it: its work is also done by PartitionedCall/root" in printed
    assert "PartitionedCall/root (Sqrt)" in printed
    assert "fold_constants changed it: its op is now Const" in printed
    assert "No node to explain is named 'rooot'." in printed


def test_a_new_name_is_told():
    [(_, _, detail)] = stories(rewrite(of_x(tf.sin), "obfuscate_names", explain="Sin"))["Sin"]
    assert detail == "it is now named a"


def test_instructions_are_explained():
    told = stories(
        rewrite(module_proto(*CASES[0]), "prepare_cpu_parallelism(max_parallelism=4)", explain="*")
    )
    assert {kind for events in told.values() for _, kind, _ in events} >= {"ADDED", "DECLINED"}


def test_too_many_patterns_are_refused():
    with pytest.raises(graphwright.LimitError, match="100 names"):
        rewrite(of_x(tf.sin), "", explain=["x"] * 101)


def test_two_runs_of_one_pass_keep_their_own_reasons():
    pipeline = "remove_nodes(op=Sin) remove_nodes(op=Cos)"
    [(_, kind, _)] = stories(rewrite(of_x(tf.sin), pipeline, explain="Sin"))["Sin"]
    assert kind == "DECLINED"


def test_an_attribute_that_goes_is_told():
    result = rewrite(of_x(model), "remove_attribute(attribute_name=grad_a)", explain="product")
    assert stories(result)["product"][0][2] == "it no longer has grad_a"
