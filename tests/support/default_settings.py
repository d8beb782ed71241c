"""Runs graphs as their users do: with TensorFlow's optimizers on, and oneDNN on and off.

oneDNN is chosen when TensorFlow is imported, so each setting takes a process. Give it every graph
at once.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import tensorflow as tf

v1 = tf.compat.v1


class Answer(NamedTuple):
    value: object
    """The tensor `y`, or the message of the error that running gave."""
    kernels: set
    """The ops that a session ran, with the steps of the fused ones, as in `_FusedMatMul+Relu`."""


def deployed_answers(jobs):
    """For `{key: (graph_def, x)}`, `{key: {(way, onednn): Answer}}`."""
    requests = {key: (graph.SerializeToString(), x) for key, (graph, x) in jobs.items()}
    answers = {key: {} for key in jobs}
    with tempfile.TemporaryDirectory() as folder:
        request, reply = Path(folder, "request"), Path(folder, "reply")
        request.write_bytes(pickle.dumps(requests))
        for onednn in (False, True):
            environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": str(int(onednn))}
            command = [sys.executable, __file__, request, reply]
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            assert done.returncode == 0, f"at {done.stdout.splitlines()[-1:]}: {done.stderr[-800:]}"
            for (key, way), answer in pickle.loads(reply.read_bytes()).items():
                answers[key][way, onednn] = Answer(*answer)
    return answers


def _in_session(graph_def, x):
    options, metadata = v1.RunOptions(output_partition_graphs=True), v1.RunMetadata()
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(graph_def, name="")
        value = session.run("y:0", {"x:0": x}, options=options, run_metadata=metadata)
    nodes = (node for part in metadata.partition_graphs for node in part.node)
    return value, {"+".join([n.op, *map(bytes.decode, n.attr["fused_ops"].list.s)]) for n in nodes}


def _as_function(graph_def, x):
    """This is how `tf.saved_model.load` offers a signature of a frozen model."""
    imported = v1.wrap_function(lambda: tf.import_graph_def(graph_def, name=""), [])
    return imported.prune("x:0", "y:0")(tf.constant(x)).numpy(), set()


def _with_own_function_names(graph_def, suffix):
    """A process has one function of each name."""
    functions = graph_def.library.function
    for node in [*graph_def.node, *(node for f in functions for node in f.node_def)]:
        for value in node.attr.values():
            if value.HasField("func"):
                value.func.name += suffix
    for function in functions:
        function.signature.name += suffix
    return graph_def


def _answer_all(request, reply):
    answers = {}
    for number, (key, (content, x)) in enumerate(pickle.loads(request.read_bytes()).items()):
        print(key, flush=True)  # Some faults abort the process.
        graph_def = _with_own_function_names(v1.GraphDef.FromString(content), f"_job{number}")
        for way, run in (("session", _in_session), ("function", _as_function)):
            try:
                answers[key, way] = run(graph_def, x)
            except tf.errors.OpError as error:
                answers[key, way] = error.message[-400:], set()
    reply.write_bytes(pickle.dumps(answers))


if __name__ == "__main__":
    _answer_all(*map(Path, sys.argv[1:]))
