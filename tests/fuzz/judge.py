"""Plain TensorFlow and LiteRT, in a process that outlives a crash. It imports nothing of ours."""

import os
import signal
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from typing import NamedTuple

CRASH = "the process died"
OTHER_SHAPE = "the file is for another shape"
_SECONDS = 30


class Step(NamedTuple):
    """One `Session.run`."""

    fetches: list
    feeds: dict


class Judge:
    def __init__(self, *, onednn):
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=os.environ | {"TF_ENABLE_ONEDNN_OPTS": str(int(onednn))},
                stderr=subprocess.DEVNULL,
            )
        self._line = Connection(ours.detach())

    def close(self):
        self._line.close()
        self._process.wait()

    def run(self, content, steps, *, job, optimize):
        """For each step in one session, its values or the error's text. A crash ends the list.

        The graph `job` is in the same session, under that name.
        """
        return self._ask("session", content, steps, job, optimize)

    def run_lite(self, content, steps):
        """The same for a `.tflite` file."""
        return self._ask("litert", content, steps)

    def _ask(self, runtime, content, steps, *settings):
        self._line.send((runtime, content, [tuple(step) for step in steps], *settings))
        answers = []
        while len(answers) < len(steps) and CRASH not in answers[-1:]:
            answers.append(self._line.recv())
        return answers


def _in_session(tf, content, steps, job, optimize):
    config = tf.compat.v1.ConfigProto()
    if not optimize:
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        try:
            tf.import_graph_def(tf.compat.v1.GraphDef.FromString(content), name="")
            tf.import_graph_def(tf.compat.v1.GraphDef.FromString(job), name="job")
        except Exception as error:
            yield from [f"{error!r:.300}"] * len(steps)
            return
        for fetches, feeds in steps:
            try:
                yield session.run(fetches, feeds)
            except Exception as error:
                yield f"{getattr(error, 'message', error)!r:.300}"


def _under_litert(tf, content, steps):
    from ai_edge_litert.interpreter import Interpreter

    for fetches, feeds in steps:
        try:
            runner = Interpreter(model_content=content).get_signature_runner()
            ports = runner.get_input_details()
            inputs = {key: tf.constant(feeds[f"{key}:0"]).numpy() for key in ports}
            sizes = (
                zip(ports["x"]["shape_signature"], inputs["x"].shape, strict=True)
                if "x" in ports
                else ()
            )
            if any(taken not in (-1, given) for taken, given in sizes):
                yield OTHER_SHAPE
                continue
            answer = runner(**inputs)
            yield [answer[name.removesuffix(":0")] for name in fetches]
        except Exception as error:
            yield f"{error!r:.300}"


def _serve(tf, line):
    while True:
        runtime, *request = line.recv()
        signal.alarm(_SECONDS)  # A damaged loop may never end.
        for answer in (_under_litert if runtime == "litert" else _in_session)(tf, *request):
            line.send(answer)
        signal.alarm(0)


def _main(line):
    sys.modules.update(keras=None, jax=None)  # They are a third of TensorFlow's start.
    import tensorflow as tf

    # This process runs nothing, so a fork of it is a sound new TensorFlow, and costs no import.
    while child := os.fork():
        if not os.WIFSIGNALED(os.waitpid(child, 0)[1]):
            return
        line.send(CRASH)
    _serve(tf, line)


if __name__ == "__main__":
    _main(Connection(int(sys.argv[1])))
