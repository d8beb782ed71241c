"""Whatever TensorFlow does with a model, the process that called us goes on."""

import os
import subprocess
import sys

import tensorflow as tf

from tests.support.graphs import nodes, of_x, ops, refused, rewrite, v1, weights, write_checkpoint

SOUND = of_x(lambda x: x @ (weights(4, 300) @ weights(300, 300)))


def test_a_graph_that_aborts_tensorflow_is_an_error(cli, tmp_path):
    graph = of_x(lambda x: x + tf.split(weights(4, 6), [4, 2], axis=1)[0])
    sizes = nodes(graph)[nodes(graph)["split"].input[1]]
    sizes.attr["value"].tensor.CopyFrom(tf.make_tensor_proto([[4, 2]]))
    (tmp_path / "m.pb").write_bytes(graph.SerializeToString())
    status, printed = cli("rewrite", tmp_path / "m.pb", "-p", "inference", "-o", tmp_path / "o.pb")
    assert status not in (0, 1)
    assert "crashed on m.pb in the stage fold_constants" in " ".join(printed.split())
    assert ops(rewrite(SOUND, "inference").model) == {"MatMul": 1}


def test_a_forked_child_can_rewrite_and_nothing_is_printed(tmp_path):
    (tmp_path / "m.pb").write_bytes(SOUND.SerializeToString())
    script = """
import multiprocessing, graphwright
def job():
    report = graphwright.rewrite("m.pb", "inference", verify="off").report
    print(report.diff.removed_count, flush=True)
job()
child = multiprocessing.get_context("fork").Process(target=job, daemon=True)
child.start()
child.join(90)
job()
"""
    environment = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_ENABLE_ONEDNN_OPTS": "1"}
    ran = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert (ran.stdout.split(), ran.stderr) == (["2"] * 3, "")


def test_a_malformed_node_that_trips_a_pass_is_named(tmp_path):
    graph = of_x(lambda x: x * v1.Variable(2.0, name="gain", use_resource=False))
    nodes(graph)["gain/read"].attr["T"].list.i.append(0)
    write_checkpoint(tmp_path / "m", {"gain": 2.0})
    with refused("INVALID_NODE", "TensorFlow does not accept this graph.*gain/read"):
        rewrite(graph, "inference", outputs="y", checkpoint=tmp_path / "m")
