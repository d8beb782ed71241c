"""A client and a server of different releases, each played by what it puts on the wire."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import tensorflow as tf

from graphwright._client.remote import RemoteBackend
from graphwright._transport.envelope import Envelope
from graphwright._transport.releases import RELEASE_KEY
from graphwright._workers.worker import Caller
from graphwright_protos.v1 import rewriter_pb2 as messages
from graphwright_protos.v1 import rewriter_pb2_grpc
from tests.support.graphs import of_x, refused

FILES = {"m.pb": of_x(tf.tanh).SerializeToString()}
FIELD_12, FIELD_1000 = b"\x60\x01", b"\xc0\x3e\x01"

streamed_or_not = pytest.mark.parametrize("progress", [None, len])


def rewrite(address, options, progress=None):
    options.verify = options.verify or messages.VERIFY_MODE_OFF
    with contextlib.closing(RemoteBackend(address)) as backend:
        request = Envelope.of(messages.RewriteRequest(options=options), FILES)
        head, [files] = backend._call(request, Caller(progress))
    return files, head.report


@contextlib.contextmanager
def other_release(verdict, release):
    """It answers any rewrite with this verdict, and has no other call."""
    response = messages.RewriteResponse(report={"verification": {"verdict": verdict}})
    trailers = [(RELEASE_KEY, release)] if release else []

    class Servicer(rewriter_pb2_grpc.RewriterServicer):
        def Rewrite(self, request, context):  # noqa: N802
            context.set_trailing_metadata(trailers)
            return response

        def Stream(self, requests, context):  # noqa: N802
            context.set_trailing_metadata(trailers)
            yield messages.StreamResponse(rewrite=response)

    server = grpc.server(ThreadPoolExecutor(1))
    rewriter_pb2_grpc.add_RewriterServicer_to_server(Servicer(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(0).wait()


@streamed_or_not
@pytest.mark.parametrize(
    "place", [lambda o: o, lambda o: o.check.samples.add(), lambda o: o.check.shapes["x"]]
)
def test_a_server_skips_no_option(server, place, progress):
    part = place(options := messages.RewriteOptions())
    part.MergeFromString(FIELD_1000)
    with refused("RELEASE_MISMATCH", f"the field 1000 of {part.DESCRIPTOR.name}. Upgrade"):
        rewrite(server, options, progress)


def test_a_server_takes_no_value_for_another(server):
    with refused("RELEASE_MISMATCH", "the value 99 of RewriteOptions.verify"):
        rewrite(server, messages.RewriteOptions(verify=99))


def test_a_retired_field_is_no_obstacle(server):
    assert rewrite(server, messages.RewriteOptions.FromString(FIELD_12))[0]


@streamed_or_not
def test_a_client_takes_only_an_answer_that_it_can_rely_on_and_read(progress):
    options = messages.RewriteOptions()
    with other_release(1, "9.0") as address:
        assert rewrite(address, options, progress)[1].verification.verdict == 1
    with other_release(1, None) as address, refused("RELEASE_MISMATCH", "skips options"):
        rewrite(address, options, progress)
    with other_release(99, "9.0") as address, refused("RELEASE_MISMATCH", "9.0.*the value 99"):
        rewrite(address, options, progress)


def test_a_call_that_the_server_lacks_gives_the_same_error(cli):
    with other_release(1, "9.0") as address:
        status, printed = cli("passes", "--server", address)
    assert (status, "different releases" in printed) == (2, True)
