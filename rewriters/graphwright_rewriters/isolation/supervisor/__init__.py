"""Processes that can be lost: their start, time limit, memory cap, kill and replacement.

A kernel cannot be interrupted, and TensorFlow and XLA abort on some graphs, so workers, checkers
and Keras exports each run in a `Process`. Importing TensorFlow takes seconds, so each is forked
from a fork server that has done that and nothing else.

| Whoever asks | The other end |
| --- | --- |
| `pool` keeps processes, and replaces them | |
| `process` is the handle on one | `child` is its main loop |
| `fork_server` is the handle on a fork server | `fork_server_main` is its main loop |
"""
