import os
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from graphwright_rewriters.isolation.supervisor.channel import Channel
from graphwright_rewriters.support import buffers


@pytest.fixture
def ends():
    first, second = socket.socketpair()
    with first, second:
        yield Channel(first), Channel(second)


def inode(content):
    [span] = buffers.spans(content)
    return os.fstat(span.file.descriptor).st_ino


@pytest.mark.parametrize("count", [1, 253, 300])
def test_buffers_go_by_descriptor_each_with_its_own_message(ends, count):
    sent = [buffers.spool([b"abc", str(number).encode()])[1:] for number in range(count)]
    ends[0].send("first")
    ends[0].send({"files": sent, "again": sent[0][1:]})
    assert ends[1].receive() == "first"
    got = ends[1].receive()
    assert [(inode(c), bytes(c)) for c in got["files"]] == [(inode(c), bytes(c)) for c in sent]
    [span] = buffers.spans(got["again"])
    assert span.file is buffers.spans(got["files"][0])[0].file
    assert not os.get_inheritable(span.file.descriptor)


def test_a_message_may_be_larger_than_the_socket_holds(ends):
    content, array = os.urandom(5 << 20), np.arange(1e6).reshape(1000, 1000)
    with ThreadPoolExecutor(1) as thread:
        receiving = thread.submit(ends[1].receive)
        ends[0].send([content, array, array.T])
    np.testing.assert_equal(receiving.result(), [content, array, array.T])


def test_a_closed_channel_ends_after_its_last_message(ends):
    ends[0].send(1)
    ends[0].close()
    assert (ends[1].has_ended(), ends[1].receive()) == (True, 1)
    with pytest.raises(EOFError):
        ends[1].receive()
