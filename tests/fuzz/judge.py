"""Plain TensorFlow, in a process that outlives a kernel's crash. It imports nothing of ours."""

import os
import signal
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from typing import NamedTuple

CRASH = "the process died"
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

    def run(self, content, steps, *, optimize):
        """For each step in one session, its values or the error's text. A crash ends the list."""
        self._line.send((content, [tuple(step) for step in steps], optimize))
        answers = []
        while len(answers) < len(steps) and CRASH not in answers[-1:]:
            answers.append(self._line.recv())
        return answers


def _answers(tf, content, steps, optimize):
    config = tf.compat.v1.ConfigProto()
    if not optimize:
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        try:
            tf.import_graph_def(tf.compat.v1.GraphDef.FromString(content), name="")
        except Exception as error:
            yield from [f"{error!r:.300}"] * len(steps)
            return
        for fetches, feeds in steps:
            try:
                yield session.run(fetches, feeds)
            except Exception as error:
                yield f"{getattr(error, 'message', error)!r:.300}"


def _serve(tf, line):
    while True:
        request = line.recv()
        signal.alarm(_SECONDS)  # A damaged loop may never end.
        for answer in _answers(tf, *request):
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
