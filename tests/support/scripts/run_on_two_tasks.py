"""Run a program against two TensorFlow servers on loopback.

It is a script because it needs a network namespace of its own, which starts with loopback down.
"""

import fcntl
import json
import os
import socket
import struct
import sys
from pathlib import Path

import tensorflow as tf

from graphwright_rewriters.corert.executor import Execution
from tests.support.mlir import read_program
from tests.support.servers import closed_port

SET_INTERFACE_FLAGS, UP = 0x8914, 1
assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en"))] == []
with socket.socket() as control:
    fcntl.ioctl(control, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
with closed_port() as first, closed_port() as second, closed_port() as own:
    cluster = tf.train.ClusterSpec({"worker": [first, second], "localhost": [own]})
servers = [tf.distribute.Server(cluster, "worker", task, protocol="grpc") for task in range(2)]
tf.config.experimental_connect_to_cluster(
    cluster, job_name="localhost", make_master_device_default=False
)
program = read_program(Path(sys.argv[1]).read_bytes())
results, tasks = [], set()
for seed in range(5):
    execution = Execution(program, seed, {}, use_remote_tasks=True)
    results.append(execution.run([tf.constant([1.0, 2.0])])[0].numpy().tolist())
    tasks.update(
        handle.device.split("/")[3] for handle in execution._made if "worker" in handle.device
    )
    execution.close()
print(json.dumps({"results": results, "tasks": sorted(tasks)}), flush=True)
os._exit(0)  # TensorFlow's servers cannot be stopped.
