import numpy as np
import pytest
import tensorflow as tf

from graphwright_protos._messages.serializing import serialize_in_pieces
from tests.support.graphs import of_x, v1

UNKNOWN_FIELD = b"\xf8\x07\x01"


@pytest.mark.parametrize("extra", [b"", UNKNOWN_FIELD])
def test_a_graph_written_node_by_node_has_the_bytes_of_the_whole_message(extra):
    graph_def = of_x(lambda x: tf.function(tf.tanh)(x) @ np.ones((4, 5_000), np.float32))
    graph_def.node.add()
    graph_def.debug_info.files.append("model.py")
    graph_def.MergeFromString(extra)
    whole = graph_def.SerializeToString(deterministic=True)
    assert b"".join(serialize_in_pieces(graph_def)) == whole


@pytest.mark.parametrize(("each", "is_in_pieces"), [(100, False), (100_000, True)])
def test_only_a_heavy_graph_of_many_nodes_goes_in_pieces(each, is_in_pieces):
    graph_def = v1.GraphDef(node=[{"attr": {"a": {"s": bytes(each)}}}] * 200)
    pieces = list(serialize_in_pieces(graph_def))
    assert (len(pieces) > 1) == is_in_pieces
    assert b"".join(pieces) == graph_def.SerializeToString(deterministic=True)
