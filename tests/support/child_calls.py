"""What the tests of the supervisor have other processes do."""

import os
import time

import tensorflow as tf
from tensorflow.python.util import _pywrap_util_port

from graphwright_rewriters.isolation import sandbox
from graphwright_rewriters.isolation.supervisor import child
from graphwright_rewriters.support import buffers

BUDGET = sandbox.Budget(60, 1 << 30)
_kept = []


def crash_in(stage):
    child.mark("a longer name than the last one")
    child.mark(stage)
    os.abort()


def crash_and_leave_a_fork():
    if not os.fork():
        try:
            child._channel.receive()  # Until the caller closes its end.
        finally:
            os._exit(0)
    os.abort()


def keep(size):
    _kept.append(b"x" * size)


def spool_and_wait(size):
    _kept.append(buffers.spool(bytes(1 << 20) for _ in range(size >> 20)))
    time.sleep(60)


def chatter():
    for _ in range(10_000):
        child.tell("still here")


def crash_once():
    try:
        with sandbox.survivable("step"):
            os.abort()
    except sandbox.CrashedError:
        return "went round it"


def die_of(number):
    with sandbox.decisive("crashed", "hung"):
        os.kill(os.getpid(), number)
        time.sleep(60)


def kernels():
    """Whether oneDNN is on, and the ops that ran a convolution under default settings."""
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [1, 4, 4, 1])
        y = tf.nn.conv2d(x, [[[[2.0]]]], 1, "SAME")
        options, found = v1.RunOptions(output_partition_graphs=True), v1.RunMetadata()
        session.run(y, {x: [[[[1.0]] * 4] * 4]}, options, found)
    ops = [node.op for node in found.partition_graphs[0].node if "Conv" in node.op]
    return _pywrap_util_port.IsMklEnabled(), ops


def here_and_in_partner(function):
    return function(), sandbox.CheckerCall(BUDGET, function).result()


def in_checker(function, *arguments):
    return sandbox.CheckerCall(BUDGET, function, *arguments).result()
